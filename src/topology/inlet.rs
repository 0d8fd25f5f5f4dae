//! What stands in for a delayed exchange as the destination of a binding.
//!
//! A delivery names only the exchange that it was published to. So the binding `S -> X` is made as
//! `S -> holdover.in.X`, whose queue of the same name says where its messages are to go.

use lapin::ExchangeKind;
use lapin::options::ExchangeDeclareOptions;
use lapin::types::FieldTable;

use super::declare;
use super::names::{ANSWERS, PREFIX};
use crate::amqp::{BrokerError, Control};
use crate::codec::clip;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Inlet {
    /// Of both the exchange and the queue.
    pub name: String,
    /// Of the exchange and the queue for messages that expire while they wait.
    pub expired: String,
}

impl Inlet {
    /// The names are as long as the front's, so they fit if that does.
    pub fn of(exchange: &str) -> Self {
        let name = |kind| clip(&format!("{PREFIX}{kind}.{exchange}")).to_owned();
        Self { name: name("in"), expired: name("ex") }
    }

    pub async fn declare(&self, control: &Control) -> Result<(), BrokerError> {
        let queues =
            [(&*self.expired, FieldTable::default()), (&*self.name, declare::intake_queue_arguments(&self.expired))];
        let declare = |channel: lapin::Channel| async move {
            for (name, arguments) in queues {
                let options = ExchangeDeclareOptions { durable: true, internal: true, ..Default::default() };
                declare::quorum_queue(&channel, name, arguments).await?;
                channel.exchange_declare(name.into(), ExchangeKind::Fanout, options, FieldTable::default()).await?;
                channel
                    .queue_bind(name.into(), name.into(), "".into(), Default::default(), FieldTable::default())
                    .await?;
            }
            // Holdover's own markers come in by this way.
            let (name, durable) = (&*self.name, ExchangeDeclareOptions { durable: true, ..Default::default() });
            channel.exchange_declare(ANSWERS.into(), ExchangeKind::Direct, durable, FieldTable::default()).await?;
            channel
                .queue_bind(name.into(), ANSWERS.into(), name.into(), Default::default(), FieldTable::default())
                .await
        };
        control.request(declare).await
    }

    /// Removes the bindings into the inlet, as the broker removes those into an exchange that is deleted.
    pub async fn unbind_all(&self, control: &Control) -> Result<(), BrokerError> {
        control
            .request(
                |channel| async move { channel.exchange_delete(self.name.as_str().into(), Default::default()).await },
            )
            .await
    }

    pub async fn is_empty(&self, control: &Control) -> Result<bool, BrokerError> {
        let queues = [control.queue(&self.name).await?, control.queue(&self.expired).await?];
        Ok(queues.iter().flatten().all(|queue| queue.message_count() == 0))
    }

    pub async fn delete(&self, control: &Control) -> Result<(), BrokerError> {
        let delete = |channel: lapin::Channel| async move {
            for name in [&*self.name, &*self.expired] {
                channel.exchange_delete(name.into(), Default::default()).await?;
                channel.queue_delete(name.into(), Default::default()).await?;
            }
            Ok(())
        };
        control.request(delete).await
    }
}
