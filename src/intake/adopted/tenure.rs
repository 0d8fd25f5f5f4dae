//! One sidecar's life with one adopted queue: take the seat, inspect the queue, consume it, follow its changes.

use std::convert::Infallible;
use std::time::Duration;

use lapin::types::FieldTable;
use prometheus::IntGauge;
use tokio::sync::watch;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::inspection::{Inspection, Obstacle};
use super::rule::{AdoptedRule, Facts};
use super::seat::{Claim, Seat};
use super::{Adoption, Requests};
use crate::amqp::Link;
use crate::context::Retry;
use crate::intake::consumer::{self, CHANNEL, PREFETCH};
use crate::intake::ingress::BrokerClock;
use crate::status::{Check, Health};
use crate::topology::{DeadLettering, Ownership, Role, declare, names};

/// The broker announces neither new policies nor new consumers.
const POLL: Duration = Duration::from_secs(1);
/// How often a queue that is left to the broker is looked at. A look can be an error in the broker's log.
const SECOND_LOOK: Duration = Duration::from_secs(2);
/// The consumer of the seat's last holder may take a moment longer to go than its seat.
const HANDOVER: Duration = Duration::from_millis(500);
/// A probe costs a connection, and until the next one a refused release is only parked.
const POLLS_PER_PROBE: u32 = 30;

pub struct Tenure<'a> {
    inspection: Inspection<'a>,
    requests: Requests,
    check: Check,
    adopted: IntGauge,
}

impl<'a> Tenure<'a> {
    pub fn new(inspection: Inspection<'a>, requests: Requests, check: Check) -> Self {
        let adopted = inspection.context.metrics.queue_adopted(&inspection.topology.vhost, inspection.queue);
        Self { inspection, requests, check, adopted }
    }

    pub async fn run(mut self, adoption: &Adoption, stop: &CancellationToken) {
        let mut retry = Retry::default();
        while !stop.is_cancelled() {
            if let Err(obstacle) = self.attempt(adoption, stop).await {
                retry.after(obstacle, &mut self.check, stop).await;
            }
        }
    }

    /// A queue that is refused from the start keeps the sidecar unready. Later trouble is only logged: the broker
    /// stands in, so it is no reason to take the other ways in out of service.
    fn become_ready(&mut self) {
        self.check.pass();
        self.check.detach();
    }

    async fn attempt(&mut self, adoption: &Adoption, stop: &CancellationToken) -> Result<(), Obstacle> {
        let Some(mut seat) = stop.run_until_cancelled(self.take_seat()).await.transpose()? else { return Ok(()) };
        let held = beside(stop, seat.occupy(adoption), async |leave| self.hold(leave).await).await;
        seat.leave().await;
        held
    }

    async fn take_seat(&mut self) -> Result<Seat, Obstacle> {
        let Inspection { context, topology, queue } = self.inspection;
        loop {
            let turn = async {
                consumer::wait_for_room(context, &mut self.check).await?;
                consumer::wait_for_turn(context, topology, &mut self.check).await
            };
            tokio::select! {
                turn = turn => turn?,
                () = wave_through_as_bystander(Ownership::new(context, topology), &mut self.requests) => {}
            }
            match Seat::claim(context, &topology.vhost, queue).await? {
                Claim::Won(seat) => return Ok(seat),
                Claim::Lost(mut seat) => {
                    self.become_ready();
                    tracing::info!(vhost = topology.vhost, queue, "another sidecar has adopted the queue; standing by");
                    seat.stand_by(&mut self.requests).await?;
                    seat.leave().await;
                }
            }
        }
    }

    /// Ends when the seat is to be given up.
    async fn hold(&mut self, stop: &CancellationToken) -> Result<(), Obstacle> {
        let ownership = Ownership::new(self.inspection.context, self.inspection.topology);
        while !stop.is_cancelled() && ownership.role().takes_from_queues() {
            match self.consume(stop).await {
                Err(obstacle) if obstacle.is_final() => {
                    // The application may need a ready sidecar to declare its queue through.
                    if matches!(obstacle, Obstacle::Missing) {
                        self.check.detach();
                    }
                    self.check.fail(obstacle);
                    stop.run_until_cancelled(tokio::time::timeout(SECOND_LOOK, wave_through(&mut self.requests))).await;
                }
                ended => return ended,
            }
        }
        Ok(())
    }

    async fn consume(&mut self, stop: &CancellationToken) -> Result<(), Obstacle> {
        let inspection @ Inspection { context, topology, queue } = self.inspection;
        let Some(subscribed) = stop.run_until_cancelled(subscribe(inspection)).await else { return Ok(()) };
        let (link, dead_lettering, reading) = subscribed?;
        self.become_ready();
        announce(inspection, &dead_lettering, "adopted the queue");
        let _series_from_zero = context.metrics.exchange(&topology.vhost, &dead_lettering.exchange);
        let facts = Facts {
            vhost: &topology.vhost,
            queue,
            key_from: topology.plan.queue.get(queue).and_then(|settings| settings.key_from),
            dead_lettering: watch::Sender::new(dead_lettering),
            broker_clock: watch::Sender::new(reading),
        };
        let follow = async {
            tokio::select! {
                ended = follow_consumers(inspection) => ended,
                ended = follow_settings(inspection, &facts.dead_lettering) => ended,
                never = BrokerClock::follow(&context.broker, facts.vhost, &facts.broker_clock) => Ok(never),
            }
        };
        let mut rule = AdoptedRule::new(context, &facts, &mut self.requests);
        self.adopted.set(1);
        let drain =
            async |leave: &_| Ok(consumer::drain(context, topology, link, queue, &mut rule, leave).await.map(drop)?);
        let ended = beside(stop, follow, drain).await;
        self.adopted.set(0);
        ended
    }
}

/// Runs `work`, which is told to wind up on `stop` and also when `watch` fails.
async fn beside<E: Into<Obstacle>>(
    stop: &CancellationToken,
    watch: impl Future<Output = Result<Infallible, E>>,
    work: impl AsyncFnOnce(&CancellationToken) -> Result<(), Obstacle>,
) -> Result<(), Obstacle> {
    let leave = stop.child_token();
    let mut work = std::pin::pin!(work(&leave));
    let Err(failure) = tokio::select! {
        ended = &mut work => return ended,
        failed = watch => failed,
    };
    leave.cancel();
    let _ = work.await;
    Err(failure.into())
}

async fn subscribe(inspection: Inspection<'_>) -> Result<(Link, DeadLettering, BrokerClock), Obstacle> {
    let Inspection { context, topology, queue } = inspection;
    loop {
        let dead_lettering = inspection.dead_lettering().await?;
        if let Err(obstacle) = inspection.check_consumers(0).await {
            let Obstacle::Consumed = obstacle else { return Err(obstacle) };
            sleep(HANDOVER).await;
            inspection.check_consumers(0).await?;
        }
        inspection.check_exchange(&dead_lettering).await?;
        let reading = BrokerClock::read(&context.broker, &topology.vhost).await;
        let mut link = Link::connect(&context.broker, &topology.vhost, "adopted queue").await?;
        link.open_channel(CHANNEL).await?;
        link.consume(CHANNEL, queue, PREFETCH, yielding()).await.map_err(Obstacle::of_queue)?;
        // The queue may have been declared anew since the first look.
        if inspection.dead_lettering().await? == dead_lettering {
            return Ok((link, dead_lettering, reading));
        }
        link.close().await;
    }
}

/// Until an application's consumer is noticed, the broker serves it first.
fn yielding() -> FieldTable {
    declare::arguments([("x-priority", i32::MIN.into())])
}

async fn follow_consumers(inspection: Inspection<'_>) -> Result<Infallible, Obstacle> {
    loop {
        sleep(POLL).await;
        inspection.check_consumers(1).await?;
    }
}

async fn follow_settings(
    inspection: Inspection<'_>,
    current: &watch::Sender<DeadLettering>,
) -> Result<Infallible, Obstacle> {
    let mut api =
        Health::default().check(&inspection.topology.vhost, &format!("following queue {:?}", inspection.queue));
    let mut polls = (1..=POLLS_PER_PROBE).cycle();
    loop {
        sleep(POLL).await;
        let latest = match inspection.dead_lettering().await {
            Err(error @ (Obstacle::Management(_) | Obstacle::PolicyUnknown)) => {
                api.fail(format_args!("going by its last known settings, since {error}"));
                current.borrow().clone()
            }
            latest => latest.inspect(|_| api.pass())?,
        };
        let has_changed = latest != *current.borrow();
        if has_changed || polls.next() == Some(POLLS_PER_PROBE) {
            inspection.check_exchange(&latest).await?;
        }
        if has_changed {
            current.send_replace(latest);
            announce(inspection, &current.borrow(), "the adopted queue has new settings");
        }
    }
}

fn announce(inspection: Inspection<'_>, dead_lettering: &DeadLettering, news: &str) {
    let DeadLettering { exchange, routing_key, message_ttl } = dead_lettering;
    let (vhost, queue, exchange) = (&inspection.topology.vhost, inspection.queue, names::spelling(exchange));
    tracing::info!(vhost, queue, exchange, routing_key, message_ttl, "{news}");
}

/// Lets every barrier fall at once.
async fn wave_through(requests: &mut Requests) {
    while let Some(watcher) = requests.recv().await {
        let _ = watcher.send(());
    }
}

/// Nothing from the queue can reach the store of a sidecar while another owns the keys. Never returns.
async fn wave_through_as_bystander(ownership: Ownership<'_>, requests: &mut Requests) {
    let is_bystander = |role: &Role| matches!(role, Role::Bystander(_));
    loop {
        ownership.wait_for(is_bystander).await;
        tokio::select! {
            biased;
            () = ownership.wait_for(|role| !is_bystander(role)) => {}
            () = wave_through(requests) => std::future::pending().await,
        }
    }
}
