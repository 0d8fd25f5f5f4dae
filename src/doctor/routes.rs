//! The ways into delayed exchanges, and those among them that go around the delay.

use serde::Deserialize;
use serde_json::Value;

use super::inquiry::Inquiry;
use super::report::word;
use super::{Catalog, Check, Level, Vhost};
use crate::amqp::management::{Management, Resource};
use crate::topology::names;

/// Whether the exchanges that the settings name exist.
pub async fn exchanges(vhost: &Vhost<'_>, inquiry: &Inquiry<'_>, mut check: Check<'_>) {
    for delayed in
        vhost.plan.delayed_exchange.iter().filter(|delayed| !delayed.name.is_empty() && delayed.kind.is_none())
    {
        let name = &delayed.name;
        match inquiry.exchange_exists(name).await {
            Ok(true) => {}
            Ok(false) => check.found(
                Level::Fail,
                format!("{name:?} does not exist, so its messages will be parked"),
                format!("declare it, or give its type: --delayed-exchange={}", word(&format!("{name}:topic"))),
            ),
            Err(error) => return check.error(Level::Skip, error),
        }
    }
    let delayed = vhost.delayed_exchanges();
    let listed = delayed.iter().filter_map(|name| vhost.catalog.as_ref()?.exchanges.get(*name));
    for name in listed.filter(|exchange| exchange.internal).map(|exchange| &exchange.name) {
        let text = format!("{name:?} is internal, so Holdover cannot release to it");
        check.found(Level::Fail, text, "declare it again without `internal`");
    }
    check.pass(format!("{} delayed", delayed.len()));
}

/// Something on the broker that publishes to an exchange by name.
struct Sender<'a> {
    description: String,
    target: &'a str,
}

/// A policy or a shovel.
#[derive(Deserialize)]
struct Parameter {
    name: String,
    #[serde(alias = "definition")]
    value: Value,
}

pub async fn bypasses(vhost: &Vhost<'_>, catalog: &Catalog, management: &Management, mut check: Check<'_>) {
    // Reading these takes the policymaker tag.
    let policies = management.get::<Vec<Parameter>>(&["policies", vhost.name]).await;
    let shovels = management.get::<Vec<Parameter>>(&["parameters", "shovel", vhost.name]).await.unwrap_or_default();
    if policies.is_err() && catalog.exchanges.values().any(|exchange| exchange.policy.is_some()) {
        let fix = "put a login with the policymaker tag into --management-url";
        check.found(Level::Skip, "alternate exchanges that policies set were not checked", fix);
    }
    let delayed = vhost.delayed_exchanges();
    let is_open = |name: &str| vhost.plan.delayed_exchange.iter().any(|exchange| exchange.name == name);
    let open = |name| format!("run Holdover with --delayed-exchange={}", word(names::spelling(name)));
    for Sender { description, target } in senders(catalog, &policies.unwrap_or_default(), &shovels) {
        match (names::behind(target), names::front(target)) {
            (Some(behind), _) if !is_open(behind) => {
                let text = format!("{description} {target:?}, a front that these settings do not open");
                check.found(Level::Fail, text, open(behind));
            }
            // Nearly every use of the default exchange is meant to be immediate.
            (None, Ok(front)) if delayed.contains(target) && !target.is_empty() => {
                let opening = if is_open(target) { String::new() } else { format!(", and {}", open(target)) };
                let text = format!("{description} {target:?} directly, so x-delay has no effect on that route");
                check.found(Level::Warn, text, format!("name {front:?} there in its place{opening}"));
            }
            _ => {}
        }
    }
    let inward = catalog.bindings.iter().filter(|binding| binding.destination_type == Resource::Exchange);
    for binding in inward.filter(|binding| delayed.contains(&*binding.destination)) {
        let (source, destination) = (&binding.source, &binding.destination);
        if !source.starts_with(names::PREFIX) && source != destination {
            let text =
                format!("{source:?} is bound to {destination:?} directly, so x-delay has no effect on that route");
            check.found(Level::Warn, text, "remove the binding, and make it again through Holdover's AMQP port");
        }
    }
    check.pass("none that the broker lists goes around the delay");
}

fn senders<'a>(catalog: &'a Catalog, policies: &'a [Parameter], shovels: &'a [Parameter]) -> Vec<Sender<'a>> {
    let sender = |description, target: Option<&'a Value>| Some(Sender { description, target: target?.as_str()? });
    let queues = catalog.queues.iter().filter(|queue| !queue.name.starts_with(names::PREFIX)).filter_map(|queue| {
        let target =
            queue.arguments.get("x-dead-letter-exchange").or(queue.effective_policy.get("dead-letter-exchange"));
        sender(format!("queue {:?} dead-letters to", queue.name), target)
    });
    let exchanges = catalog.exchanges.values().filter_map(|exchange| {
        let policy = policies.iter().find(|policy| exchange.policy.as_ref() == Some(&policy.name));
        let target = exchange.arguments.get("alternate-exchange").or_else(|| policy?.value.get("alternate-exchange"));
        sender(format!("exchange {:?} passes what it cannot route to", exchange.name), target)
    });
    let shovels = shovels.iter().filter_map(|shovel| {
        sender(format!("shovel {:?} publishes to", shovel.name), shovel.value.get("dest-exchange"))
    });
    queues.chain(exchanges).chain(shovels).collect()
}
