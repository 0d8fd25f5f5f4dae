//! Moves messages from one queue to an exchange, as safely as Holdover does but with no store and no delay.

use std::sync::Arc;
use std::thread::JoinHandle;

use holdover::amqp::method::{Method, Publish};
use holdover::amqp::{Broker, Event};
use tokio::sync::oneshot;

use crate::Result;
use crate::client::{self, CHANNEL, Confirmed};
use crate::topology::FirstStage;

pub struct Relay {
    /// Dropping it ends the thread.
    running: oneshot::Sender<()>,
    thread: JoinHandle<Result>,
}

impl Relay {
    /// The relay stands in for a sidecar, so it gets a thread of its own and is no part of the generator's CPU time.
    pub fn start(broker: Arc<Broker>, vhost: String, FirstStage { queue, exchange }: FirstStage) -> Self {
        let (running, stopped) = oneshot::channel();
        let thread = std::thread::spawn(move || {
            tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
                tokio::select! {
                    failed = relay(&broker, &vhost, &queue, &exchange) => failed,
                    _ = stopped => Ok(()),
                }
            })
        });
        Self { running, thread }
    }

    pub fn stop(self) -> Result {
        drop(self.running);
        self.thread.join().map_err(|_| "the relay panicked")?
    }
}

async fn relay(broker: &Broker, vhost: &str, queue: &str, exchange: &str) -> Result {
    let mut source = client::subscribe(broker, vhost, queue).await?;
    let mut sink = client::connect(broker, vhost).await?;
    client::select_confirms(&mut sink);
    let mut confirmed = Confirmed::default();
    loop {
        tokio::select! {
            event = source.next() => {
                let mut next = Some(event?);
                while let Some(event) = next {
                    client::check(&event)?;
                    if let Event::Content(content) = event
                        && let Method::Deliver(deliver) = content.method.method()?
                    {
                        let publish = Publish::to(exchange.as_bytes(), deliver.routing_key);
                        sink.outbox().publish(CHANNEL, publish, content.properties(), content.body());
                    }
                    next = source.try_next()?;
                }
            }
            event = sink.next() => {
                let before = confirmed.through;
                confirmed.handle_events(Some(event?), &mut sink)?;
                // Deliveries and publishes are both numbered from 1, so a confirm's tag is its delivery's too.
                if confirmed.through > before {
                    client::acknowledge_through(&mut source, confirmed.through);
                }
            }
        }
    }
}
