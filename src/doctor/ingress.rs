//! Holdover's own queues: whether they are served, and whether a policy could drop from them.

use std::collections::HashSet;

use serde_json::Value;

use super::inquiry::Inquiry;
use super::report::word;
use super::{Catalog, Check, Level, Vhost};
use crate::amqp::{BrokerError, Control};
use crate::topology::claims;
use crate::topology::inlet::Inlet;
use crate::topology::names::{INGRESS, PREFIX};

pub async fn queue(control: &Control, mut check: Check<'_>) {
    let fix = "start `holdover run` with these settings, and see its log and /readyz";
    match control.queue(INGRESS).await {
        Ok(Some(queue)) if queue.consumer_count() > 0 => {
            check.pass(format!("{INGRESS} is being consumed, with {} message(s) waiting", queue.message_count()));
        }
        Ok(Some(queue)) => {
            let waiting = queue.message_count();
            let level = if waiting > 0 { Level::Fail } else { Level::Warn };
            check.found(level, format!("nothing consumes {INGRESS}, which has {waiting} message(s) waiting"), fix);
        }
        Ok(None) => check.found(Level::Warn, format!("{INGRESS} does not exist: Holdover has not run here yet"), fix),
        Err(error) => check.error(Level::Fail, error),
    }
}

/// A sidecar finds the inlets of each vhost that it serves, but it cannot list vhosts.
pub async fn inlets(vhost: &Vhost<'_>, inquiry: &Inquiry<'_>, mut check: Check<'_>) {
    let queues: HashSet<_> =
        vhost.catalog.iter().flat_map(|catalog| &catalog.queues).map(|queue| &queue.name).collect();
    for exchange in vhost.delayed_exchanges() {
        let inlet = Inlet::of(exchange).name;
        if queues.contains(&inlet) && inquiry.consumers(&inlet).await.is_ok_and(|consumers| consumers == Some(0)) {
            let text = format!("nothing consumes {inlet:?}, so what is bound to {exchange:?} waits there");
            let fix =
                "start `holdover run`, and name this vhost in --amqp-url or in a [vhost] table of its config file";
            check.found(Level::Fail, text, fix);
        }
    }
}

pub async fn owner(control: &Control, mut check: Check<'_>) {
    let owner = async {
        Ok::<_, BrokerError>(match claims::latest_term(control).await? {
            0 => None,
            term => Some((claims::owner_name(control, term).await?, claims::is_owner_present(control).await?)),
        })
    };
    match owner.await {
        Ok(None) => check.pass("no key has been stored, so any sidecar may take messages"),
        Ok(Some((owner, true))) => check.pass(format!("sidecar {owner:?} owns the keys, and is present")),
        Ok(Some((owner, false))) => check.found(
            Level::Fail,
            format!("sidecar {owner:?} owns the keys and is absent, so no other takes messages from the queues"),
            "bring it back; if it is gone for good, run `holdover handover --force`, which gives up its keyed messages",
        ),
        Err(error) => check.error(Level::Fail, error),
    }
}

pub fn policies(vhost: &Vhost<'_>, catalog: &Catalog, mut check: Check<'_>) {
    let own: Vec<_> =
        catalog.queues.iter().filter(|queue| queue.name.starts_with(PREFIX) && !queue.exclusive).collect();
    if own.is_empty() {
        return check.found(Level::Skip, "Holdover has no queues here yet", "start Holdover, and run the doctor again");
    }
    if let Some(queue) = own.iter().find(|queue| catalog.unknown_policy.contains(&queue.name)) {
        let text = format!("the broker's statistics do not show the policy of {:?}", queue.name);
        check.found(Level::Skip, text, "try again in a few seconds, or turn the management statistics on");
    }
    for queue in own {
        let harms = queue.effective_policy.iter().filter(|(key, value)| is_harmful(key, value));
        let harms: Vec<_> = harms.map(|(key, value)| format!("{key} = {value}")).collect();
        if harms.is_empty() {
            continue;
        }
        // Only the policy with the highest priority applies, so a harmless one shuts out the rest.
        let kinds = [
            (&queue.policy, "policy", "set_policy", r#"{"overflow":"reject-publish"}"#),
            (&queue.operator_policy, "operator policy", "set_operator_policy", r#"{"delivery-limit":2147483647}"#),
        ];
        let (sources, fixes): (Vec<_>, Vec<_>) = kinds
            .into_iter()
            .filter_map(|(name, kind, command, harmless)| {
                let name = name.as_ref().filter(|name| !name.is_empty())?;
                let options = format!("-p {} --priority 1000 --apply-to queues", word(vhost.name));
                Some((
                    format!("{kind} {name:?}"),
                    format!(r"rabbitmqctl {command} {options} holdover '^holdover\.' '{harmless}'"),
                ))
            })
            .unzip();
        let (name, sources, harms) = (&queue.name, sources.join(" and "), harms.join(", "));
        check.found(
            Level::Fail,
            format!("{name:?} can drop or refuse messages under {sources}: {harms}"),
            fixes.join("; "),
        );
    }
    check.pass("none can drop messages from Holdover's queues");
}

/// A dead-letter setting is not among these, since the queue's own argument beats it.
fn is_harmful(key: &str, value: &Value) -> bool {
    match key {
        "message-ttl" | "expires" | "max-length" | "max-length-bytes" => true,
        "delivery-limit" => value.as_i64().is_some_and(|limit| limit < i32::MAX.into()),
        "overflow" => value != "reject-publish",
        _ => false,
    }
}
