//! Keeps one vhost's ingress and configured fronts in place. The broker announces no deletions, so this polls.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::{Notify, watch};
use tokio_util::sync::CancellationToken;

use super::declare::{self, Front};
use super::ownership::Standing;
use super::partition::declare_ingress_or_leave;
use super::{DelayedExchange, Plan, Rounds, names};
use crate::amqp::{Broker, BrokerError, Closed, Control};
use crate::context::{Context, Retry};
use crate::status::Check;

/// With many vhosts, [`Rounds`] makes it longer.
const POLL: Duration = Duration::from_millis(250);
/// Limits the load on the broker when there are thousands.
const FRONTS_PER_POLL: usize = 25;
/// A removed binding shows in no poll, so the ingress is also declared again now and then.
const POLLS_PER_REDECLARE: u32 = 40;
/// How often a missing exchange is looked for. Each look is an error in the broker's log.
const TIE_RETRY: Duration = Duration::from_secs(5);
/// A client can be back after a broker restart before Holdover's next try is.
const PATIENCE: Duration = Duration::from_secs(2);

#[derive(Clone, Default)]
enum State {
    #[default]
    Starting,
    InPlace(Arc<Control>),
    Failed(Arc<BrokerError>),
}

pub struct Topology {
    pub vhost: String,
    pub plan: Plan,
    state: watch::Sender<State>,
    damage: Notify,
    pub(super) rounds: Rounds,
    pub(super) standing: Standing,
}

impl Topology {
    pub fn new(vhost: &str, plan: Plan, rounds: Rounds) -> Self {
        Self {
            vhost: vhost.into(),
            plan,
            state: watch::Sender::default(),
            damage: Notify::new(),
            rounds,
            standing: Standing::default(),
        }
    }

    /// Holdover's connection for declaring, once everything is in place.
    pub async fn in_place(&self) -> Arc<Control> {
        let mut state = self.state.subscribe();
        loop {
            match &*state.borrow_and_update() {
                State::InPlace(control) if control.is_connected() => return control.clone(),
                // The next poll, which would notice, can be seconds away.
                State::InPlace(_) => self.repair(),
                State::Starting | State::Failed(_) => {}
            }
            let _ = state.changed().await;
        }
    }

    /// Like [`Topology::in_place`], but gives the latest error if that does not pass soon.
    pub async fn control(&self) -> Result<Arc<Control>, Arc<BrokerError>> {
        if let Ok(control) = tokio::time::timeout(PATIENCE, self.in_place()).await {
            return Ok(control);
        }
        let mut state = self.state.subscribe();
        loop {
            match &*state.borrow_and_update() {
                State::InPlace(control) => return Ok(control.clone()),
                State::Failed(error) => return Err(error.clone()),
                State::Starting => {}
            }
            let _ = state.changed().await;
        }
    }

    /// Whether the broker last said that the vhost does not exist.
    pub fn is_vhost_gone(&self) -> bool {
        let is_gone = |closed: &Closed| closed.code == Closed::NOT_ALLOWED && closed.text.ends_with("not found");
        matches!(&*self.state.borrow(), State::Failed(error) if error.closed().is_some_and(is_gone))
    }

    /// Has the ingress declared again now.
    pub fn repair(&self) {
        self.damage.notify_one();
    }

    pub async fn keep(&self, context: &Context, mut check: Check, stop: &CancellationToken) {
        let mut retry = Retry::default();
        while let Some(connected) =
            stop.run_until_cancelled(Control::connect(&context.broker, &self.vhost, "topology")).await
        {
            let error = match connected.map(Arc::new) {
                Ok(control) => {
                    let ended = stop.run_until_cancelled(self.watch(&context.broker, &control, &mut check)).await;
                    self.state.send_replace(State::Starting);
                    control.close().await;
                    let Some(Err(error)) = ended else { return };
                    error
                }
                Err(error) => error,
            };
            let error = Arc::new(error);
            self.state.send_replace(State::Failed(error.clone()));
            retry.after(&*error, &mut check, stop).await;
        }
    }

    async fn watch(
        &self,
        broker: &Broker,
        control: &Arc<Control>,
        check: &mut Check,
    ) -> Result<Infallible, BrokerError> {
        declare_ingress_or_leave(broker, &self.vhost, control).await?;
        let mut fronts = Vec::new();
        for exchange in &self.plan.delayed_exchange {
            fronts.push((exchange, self.open(broker, control, exchange, true).await?));
        }
        self.state.send_replace(State::InPlace(control.clone()));
        check.pass();

        let (mut polls, mut turn) = ((1..=POLLS_PER_REDECLARE).cycle(), 0);
        loop {
            let is_damaged = tokio::select! {
                () = self.damage.notified() => true,
                () = self.rounds.wait(POLL) => false,
            };
            if is_damaged || polls.next() == Some(POLLS_PER_REDECLARE) || !ingress_exists(control).await? {
                declare_ingress_or_leave(broker, &self.vhost, control).await?;
            }
            for _ in 0..fronts.len().min(FRONTS_PER_POLL) {
                turn = (turn + 1) % fronts.len();
                let (exchange, untied_at) = &mut fronts[turn];
                let is_missing = !control.exchange_exists(&exchange.front).await?;
                if is_missing || untied_at.is_some_and(|at: Instant| at.elapsed() > TIE_RETRY) {
                    *untied_at = self.open(broker, control, exchange, is_missing).await?;
                }
            }
        }
    }

    /// Opens a front. Returns the time if its exchange is missing, so that the two could not be tied.
    async fn open(
        &self,
        broker: &Broker,
        control: &Control,
        delayed: &DelayedExchange,
        is_news: bool,
    ) -> Result<Option<Instant>, BrokerError> {
        let DelayedExchange { name: exchange, front, kind } = delayed;
        if exchange.is_empty() {
            return declare::front(control, front, Front::Open).await.map(|()| None);
        }
        let mut exists = self.exists(broker, control, exchange).await?;
        if let Some(kind) = kind.as_ref().filter(|_| !exists) {
            declare::exchange(control, exchange, kind).await?;
            exists = true;
        }
        declare::front(control, front, Front::Open).await?;
        if exists {
            match declare::tie(control, front, exchange).await {
                Err(error) if error.has_code(Closed::NOT_FOUND) => {}
                tied => return tied.map(|()| None),
            }
        }
        if is_news {
            let advice = "declare it, or give its type as in --delayed-exchange NAME:topic";
            tracing::warn!(vhost = self.vhost, exchange, advice, "a delayed exchange does not exist");
        }
        Ok(Some(Instant::now()))
    }

    /// Whether an exchange exists, whatever its name.
    pub async fn exists(&self, broker: &Broker, control: &Control, exchange: &str) -> Result<bool, BrokerError> {
        let ask = async |control: &Control| control.exchange_exists(exchange).await;
        control.ask_about(broker, &self.vhost, exchange, false, ask).await
    }
}

async fn ingress_exists(control: &Control) -> Result<bool, BrokerError> {
    Ok(control.exchange_exists(names::INGRESS).await? && control.queue(names::INGRESS).await?.is_some())
}
