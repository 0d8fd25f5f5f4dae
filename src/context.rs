//! What every task of a running sidecar shares, and how such a task fails and tries again.

use std::fmt::Display;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio_util::sync::CancellationToken;

use crate::amqp::management::Management;
use crate::amqp::{Broker, BrokerError};
use crate::clock::Clock;
use crate::message::Ids;
use crate::status::{Check, Health, Metrics};
use crate::store::{Store, StoreError};

pub struct Context {
    /// This sidecar's name among others.
    pub instance: String,
    pub broker: Broker,
    pub management: Option<Management>,
    pub store: Arc<dyn Store>,
    pub clock: Clock,
    pub ids: Ids,
    pub metrics: Arc<Metrics>,
    pub health: Health,
}

/// Why a task has to start over.
#[derive(Debug, thiserror::Error)]
pub enum TaskError {
    #[error(transparent)]
    Broker(#[from] BrokerError),
    /// What keeps the topology from being in place.
    #[error(transparent)]
    Topology(#[from] Arc<BrokerError>),
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error("the broker cancelled the consumer; its queue may have been deleted")]
    ConsumerCancelled,
    #[error("the broker did not accept a message into the ingress queue")]
    NotEnqueued,
}

/// The pause between a task's attempts, which grows while they keep failing.
#[derive(Debug)]
pub struct Retry {
    pause: Duration,
    attempt_began: Instant,
}

impl Default for Retry {
    fn default() -> Self {
        Self { pause: Self::SHORTEST, attempt_began: Instant::now() }
    }
}

impl Retry {
    const SHORTEST: Duration = Duration::from_millis(25);
    const LONGEST: Duration = Duration::from_secs(1);
    /// An attempt that lasted this long was a success.
    const SETTLED: Duration = Duration::from_secs(3);

    /// Reports the error and pauses, unless told to stop.
    pub async fn after(&mut self, error: impl Display, check: &mut Check, stop: &CancellationToken) {
        check.fail(error);
        if self.attempt_began.elapsed() > Self::SETTLED {
            self.pause = Self::SHORTEST;
        }
        stop.run_until_cancelled(tokio::time::sleep(self.pause)).await;
        self.pause = (self.pause * 2).min(Self::LONGEST);
        self.attempt_began = Instant::now();
    }
}
