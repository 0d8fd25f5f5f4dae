//! Takes messages from the last queue, and makes sure that each one came exactly once.

use std::time::{Duration, Instant};

use futures_util::future::try_join_all;
use holdover::amqp::method::Method;
use holdover::amqp::{Event, Link};

use crate::Result;
use crate::client::{self, PATIENCE};
use crate::ledger::Ledger;
use crate::load::Load;
use crate::template::stamp_of;

/// Consumes while `publishing` runs, and then until everything in the ledger has arrived.
pub async fn consume_during<T>(
    mut links: Vec<Link>,
    ledger: &Ledger,
    load: &Load,
    publishing: impl Future<Output = Result<T>>,
) -> Result<T> {
    let complete = async {
        let published = publishing.await?;
        await_arrivals(ledger).await?;
        Ok(published)
    };
    let outcome = tokio::select! {
        Err(error) = try_join_all(links.iter_mut().map(|link| consume(link, ledger, load))) => Err(error),
        outcome = complete => outcome,
    };
    client::close_all(links).await;
    outcome
}

/// Ends only by failing.
async fn consume(link: &mut Link, ledger: &Ledger, load: &Load) -> Result {
    loop {
        let (mut next, mut last_tag) = (client::flush(link).await?, None);
        if next.is_none() {
            // Waking for each delivery costs more than all the rest. Only a paced load needs exact arrival times.
            if load.rate.is_none() {
                tokio::time::sleep(Duration::from_millis(1)).await;
            }
            next = Some(link.next().await?);
        }
        while let Some(event) = next {
            client::check(&event)?;
            if let Event::Content(content) = event
                && let Method::Deliver(deliver) = content.method.method()?
            {
                let stamp = stamp_of(&content).filter(|stamp| content.body().len() == load.body_size(stamp.serial));
                ledger.receive(stamp.ok_or("a message arrived damaged")?);
                last_tag = Some(deliver.tag);
            }
            next = link.try_next()?;
        }
        if let Some(tag) = last_tag {
            client::acknowledge_through(link, tag);
        }
    }
}

async fn await_arrivals(ledger: &Ledger) -> Result {
    let (mut missing, mut deadline) = (ledger.outstanding(), Instant::now() + PATIENCE);
    // What was cancelled is not missing, but could still come.
    while missing > 0 || !ledger.is_all_due() {
        tokio::time::sleep(Duration::from_millis(20)).await;
        if ledger.outstanding() < missing || !ledger.is_all_due() {
            (missing, deadline) = (ledger.outstanding(), Instant::now() + PATIENCE);
        } else if Instant::now() > deadline {
            return Err(format!("{missing} of {} messages never arrived", ledger.sent()).into());
        }
    }
    match ledger.repeats() {
        0 => Ok(()),
        repeats => {
            Err(format!("{repeats} messages arrived again or after a cancel, with no fault to excuse it").into())
        }
    }
}
