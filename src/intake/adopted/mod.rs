//! An application's TTL queue, which Holdover consumes so that each message is dead-lettered at its own time.
//!
//! Whenever Holdover cannot do that properly it lets go, and the broker expires messages as it always did.

mod barrier;
mod inspection;
mod rule;
mod seat;
mod tenure;

use tokio::sync::{mpsc, oneshot};
use tokio_util::sync::CancellationToken;

use self::inspection::Inspection;
use self::tenure::Tenure;
use crate::context::{Context, TaskError};
use crate::status::{Check, Health};
use crate::store::StoreError;
use crate::topology::Topology;

const MAX_REQUESTS: usize = 256;

/// Told when a barrier has fallen. Dropped, it asks again.
type Watcher = oneshot::Sender<()>;
type Requests = mpsc::Receiver<Watcher>;

/// What [`Adoption::run`] answers for.
pub struct Duties {
    requests: Requests,
    check: Check,
}

pub struct Adoption {
    pub queue: String,
    requests: mpsc::Sender<Watcher>,
}

impl Adoption {
    pub fn new(queue: &str, vhost: &str, health: &Health) -> (Self, Duties) {
        let (requests, receiver) = mpsc::channel(MAX_REQUESTS);
        let check = health.check(vhost, &format!("adoption of queue {queue:?}"));
        (Self { queue: queue.into(), requests }, Duties { requests: receiver, check })
    }

    /// Returns once everything that the broker confirmed into the queue before this call has left it, and what a
    /// sidecar took is stored. A queue that is missing or refused is the broker's, and is not waited for.
    pub async fn barrier(&self) -> Result<(), TaskError> {
        loop {
            let (watcher, fallen) = oneshot::channel();
            self.requests.send(watcher).await.map_err(|_| StoreError::Closed)?;
            if fallen.await.is_ok() {
                return Ok(());
            }
        }
    }

    pub async fn run(
        &self,
        context: &Context,
        topology: &Topology,
        Duties { requests, check }: Duties,
        stop: &CancellationToken,
    ) {
        Tenure::new(Inspection { context, topology, queue: &self.queue }, requests, check).run(self, stop).await;
    }
}
