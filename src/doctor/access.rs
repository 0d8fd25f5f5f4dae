//! What Holdover's user can reach and do. The broker itself is asked, so any way of authorising counts.

use std::collections::BTreeSet;
use std::time::Duration;

use super::inquiry::{Inquiry, Permission};
use super::report::word;
use super::{Check, Finding, Level, Vhost, adoption};
use crate::amqp::{BrokerError, Closed, Control, Node};
use crate::config::BrokerFlags;
use crate::topology::inlet::Inlet;
use crate::topology::names::{self, EXPIRED, INGRESS, RELAY};

const PUBLISH_TIMEOUT: Duration = Duration::from_secs(10);

/// Logs in to each node. Says whether any of them let Holdover in.
pub async fn nodes(flags: &BrokerFlags, findings: &mut Vec<Finding>) -> bool {
    let mut is_reachable = false;
    for url in &flags.amqp_url {
        let mut check = Check::new(findings, "connection", None);
        let alone = BrokerFlags { amqp_url: vec![url.clone()], ..flags.clone() };
        // The settings as a whole have been checked.
        let (Ok(broker), Ok(node)) = (alone.broker(), url.parse::<Node>()) else { continue };
        match Control::connect(&broker, broker.default_vhost(), "doctor").await {
            Ok(control) => {
                control.close().await;
                check.pass(format!("logged in to {node} as {:?}", broker.user()));
                is_reachable = true;
            }
            Err(error) => check.error(Level::Fail, error),
        }
    }
    is_reachable
}

pub async fn permissions(vhost: &Vhost<'_>, inquiry: &Inquiry<'_>, mut check: Check<'_>) {
    let needs = needs(vhost);
    let mut lacks = Vec::new();
    for (permission, name) in &needs {
        match inquiry.lacks(*permission, name).await {
            Ok(true) => lacks.push(format!("{} on {name:?}", format!("{permission:?}").to_lowercase())),
            Ok(false) => {}
            Err(error) => return check.error(Level::Fail, error),
        }
    }
    if !lacks.is_empty() {
        let patterns = [Permission::Configure, Permission::Write, Permission::Read].map(|wanted| {
            let names = needs.iter().filter(|(permission, _)| *permission == wanted).map(|(_, name)| name.as_str());
            word(&pattern(names)).into_owned()
        });
        let fix =
            format!("rabbitmqctl set_permissions -p {} {} {}", word(vhost.name), word(vhost.user), patterns.join(" "));
        check.found(Level::Fail, format!("user {:?} lacks {}", vhost.user, lacks.join(", ")), fix);
    }
    check.pass(format!("user {:?} has what Holdover needs", vhost.user));
}

fn needs(vhost: &Vhost<'_>) -> BTreeSet<(Permission, String)> {
    use Permission::*;
    let mut needs = BTreeSet::new();
    let delayed = vhost.delayed_exchanges();
    let fronts = delayed.iter().filter_map(|exchange| names::front(exchange).ok());
    for own in [INGRESS, EXPIRED, RELAY].map(String::from).into_iter().chain(fronts) {
        needs.extend([Configure, Write, Read].map(|permission| (permission, own.clone())));
    }
    let bindings = vhost.catalog.iter().flat_map(|catalog| &catalog.bindings);
    let inlets: BTreeSet<_> = delayed.iter().map(|exchange| Inlet::of(exchange).name).collect();
    let inward = bindings.filter(|binding| inlets.contains(&binding.destination) && !binding.source.is_empty());
    needs.extend(inward.map(|binding| (Read, binding.source.clone())));
    needs.extend(delayed.into_iter().map(|exchange| (Write, names::spelling(exchange).into())));
    let declared = vhost.plan.delayed_exchange.iter().filter(|exchange| exchange.kind.is_some());
    let is_listed = |name| vhost.catalog.as_ref().is_some_and(|catalog| catalog.exchanges.contains_key(name));
    needs.extend(
        declared.filter(|exchange| !is_listed(&exchange.name)).map(|exchange| (Configure, exchange.name.clone())),
    );
    for (queue, dead_lettering) in adoption::adopted(vhost) {
        needs.insert((Read, queue.into()));
        needs.extend(dead_lettering.and_then(Result::ok).map(|to| (Write, names::spelling(&to.exchange).into())));
    }
    needs
}

/// A permission on all of Holdover's names, and on exactly these others.
fn pattern<'a>(names: impl Iterator<Item = &'a str>) -> String {
    let escape = |char: char| if r"\.+*?()|[]{}^$".contains(char) { format!("\\{char}") } else { char.into() };
    let others = names.filter(|name| !name.starts_with(names::PREFIX));
    let others = others.map(|name| format!("|^{}$", name.chars().map(escape).collect::<String>()));
    format!(r"^holdover\.{}", others.collect::<String>())
}

pub async fn impersonator(vhost: &Vhost<'_>, inquiry: &Inquiry<'_>, mut check: Check<'_>) {
    let user = vhost.user;
    match tokio::time::timeout(PUBLISH_TIMEOUT, inquiry.impersonate()).await {
        Ok(Ok(())) => {}
        Ok(Err(error)) if error.has_code(Closed::PRECONDITION_FAILED) => check.found(
            Level::Warn,
            format!("user {user:?} lacks the impersonator tag, so it cannot release a message with another user_id"),
            format!("rabbitmqctl set_user_tags {} impersonator  # and the tags that it has now", word(user)),
        ),
        Ok(Err(BrokerError::Refused(_))) => check.found(
            Level::Skip,
            format!("the broker cannot be asked until this user can publish to {RELAY}"),
            "start Holdover, and run the doctor again",
        ),
        Ok(Err(error)) => check.error(Level::Fail, error),
        Err(_) => check.found(
            Level::Fail,
            "the broker does not answer a publish, so nothing can be released",
            "clear its memory or disk alarm, which `rabbitmq-diagnostics alarms` shows",
        ),
    }
    check.pass(format!("user {user:?} may release messages with any user_id"));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pattern_matches_names_literally() {
        assert_eq!(pattern(["holdover.relay", "a.b(c)"].into_iter()), r"^holdover\.|^a\.b\(c\)$");
    }
}
