//! The TTL queues that are adopted, and those that could be.

use std::time::Duration;

use super::inquiry::Inquiry;
use super::report::word;
use super::{Check, Level, Vhost};
use crate::amqp::BrokerError;
use crate::topology::{DeadLettering, QueueName, Unadoptable, names};

/// Each queue that the settings adopt, with its dead-lettering where that is known.
pub fn adopted<'a>(
    vhost: &'a Vhost<'_>,
) -> impl Iterator<Item = (&'a str, Option<Result<DeadLettering, Unadoptable>>)> {
    vhost.plan.adopt_queue.iter().map(|QueueName(name)| {
        let configured = vhost.plan.dead_lettering(name).cloned();
        let listed = || vhost.catalog.as_ref()?.queues.iter().find(|queue| queue.name == *name).map(DeadLettering::of);
        (name.as_str(), configured.map(Ok).or_else(listed))
    })
}

pub async fn check(vhost: &Vhost<'_>, inquiry: &Inquiry<'_>, mut check: Check<'_>) {
    let checked = async {
        check_adopted(vhost, inquiry, &mut check).await?;
        list_candidates(vhost, inquiry, &mut check).await
    };
    match (checked.await, vhost.plan.adopt_queue.len()) {
        (Err(error), _) => check.error(Level::Skip, error),
        (Ok(()), 0) if vhost.catalog.is_none() => {}
        (Ok(()), 0) => check.pass("no queue looks like a delay queue"),
        (Ok(()), count) => check.pass(format!("{count} queue(s) adopted")),
    }
}

async fn check_adopted(vhost: &Vhost<'_>, inquiry: &Inquiry<'_>, check: &mut Check<'_>) -> Result<(), BrokerError> {
    for (name, dead_lettering) in adopted(vhost) {
        if inquiry.consumers(name).await?.is_none() {
            let fix = "start the application that declares it, or correct --adopt-queue";
            check.found(Level::Warn, format!("{name:?} is to be adopted, but does not exist"), fix);
            continue;
        }
        match dead_lettering {
            Some(Ok(to)) if !to.exchange.is_empty() && !inquiry.exchange_exists(&to.exchange).await? => {
                let text = format!("{name:?} dead-letters to {:?}, which does not exist", to.exchange);
                check.found(Level::Fail, text, "declare that exchange");
            }
            Some(Ok(_)) => {}
            Some(Err(cause)) => {
                check.found(
                    Level::Fail,
                    format!("{name:?} cannot be adopted: {cause}"),
                    "mend that, or drop it from --adopt-queue",
                );
            }
            None => {
                let fix =
                    format!("give --management-url, or dead_letter_exchange under [queue.{name:?}] in the config file");
                check.found(Level::Fail, format!("where {name:?} dead-letters to is not known"), fix);
            }
        }
    }
    Ok(())
}

/// A delay queue dead-letters, and has no consumer.
async fn list_candidates(vhost: &Vhost<'_>, inquiry: &Inquiry<'_>, check: &mut Check<'_>) -> Result<(), BrokerError> {
    for queue in vhost.catalog.iter().flat_map(|catalog| &catalog.queues) {
        let (Ok(name), Ok(to)) = (queue.name.parse::<QueueName>(), DeadLettering::of(queue)) else { continue };
        // The management API's count of consumers lags.
        if vhost.plan.adopt_queue.contains(&name) || inquiry.consumers(&name.0).await? != Some(0) {
            continue;
        }
        let when = match to.message_ttl {
            Some(ttl) => format!("after {}", humantime::format_duration(Duration::from_millis(ttl))),
            None => "when a message's own expiration ends".into(),
        };
        let text =
            format!("{:?} has no consumer, and dead-letters to {:?} {when}", name.0, names::spelling(&to.exchange));
        check.found(Level::Note, text, format!("if it is a delay queue, adopt it: --adopt-queue={}", word(&name.0)));
    }
    Ok(())
}
