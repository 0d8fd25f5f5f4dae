//! What stands in for a delayed exchange as the destination of a binding.
//!
//! A delivery names only the exchange that it was published to. So the binding `S -> X` is made as
//! `S -> holdover.in.X`, whose queue of the same name says where its messages are to go.
//!
//! AMQP cannot list queues, so each inlet has a [`Beacon`], by which a sidecar finds those that it did not declare.

use lapin::ExchangeKind;
use lapin::types::FieldTable;

use super::declare;
use super::names::{ANSWERS, PREFIX, ROLL_CALL};
use crate::amqp::{BrokerError, Control};
use crate::codec::clip;
use crate::message::table::Table;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Inlet {
    /// Of both the exchange and the queue.
    pub name: String,
    /// Of the exchange and the queue for messages that expire while they wait.
    pub expired: String,
}

impl Inlet {
    pub fn of(exchange: &str) -> Self {
        Self { name: name("in", exchange), expired: name("ex", exchange) }
    }

    pub async fn declare(&self, control: &Control) -> Result<(), BrokerError> {
        let queues =
            [(&*self.expired, FieldTable::default()), (&*self.name, declare::intake_queue_arguments(&self.expired))];
        let declare = |channel: lapin::Channel| async move {
            for (name, arguments) in queues {
                declare::quorum_queue(&channel, name, arguments).await?;
                declare::durable_exchange(&channel, name, ExchangeKind::Fanout, true).await?;
                declare::bind(&channel, name, name, "").await?;
            }
            // Holdover's own markers come in by this way.
            declare::durable_exchange(&channel, ANSWERS, ExchangeKind::Direct, false).await?;
            declare::bind(&channel, &self.name, ANSWERS, &self.name).await
        };
        control.request(declare).await
    }

    /// Removes the bindings into the inlet, as the broker removes those into an exchange that is deleted.
    pub async fn unbind_all(&self, control: &Control) -> Result<(), BrokerError> {
        declare::delete_exchange(control, &self.name).await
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

/// The quorum queue `holdover.id.X`, bound to [`ROLL_CALL`]. It keeps nothing: the broker dead-letters each call at
/// once, to every sidecar's mailbox on [`ANSWERS`].
pub struct Beacon {
    pub queue: String,
    pub arguments: FieldTable,
}

impl Beacon {
    pub fn of(exchange: &str) -> Self {
        let arguments = declare::arguments([
            ("x-message-ttl", 0.into()),
            ("x-dead-letter-exchange", declare::text(ANSWERS)),
            ("x-dead-letter-routing-key", declare::text(ROLL_CALL)),
        ]);
        Self { queue: name("id", exchange), arguments }
    }

    /// The exchange whose beacon a call has come back from.
    pub fn exchange_behind(headers: Table<'_>) -> Option<&str> {
        str::from_utf8(headers.text("x-first-death-queue")?).ok()?.strip_prefix(&name("id", ""))
    }

    pub async fn declare(self, control: &Control) -> Result<(), BrokerError> {
        let declare = |channel: lapin::Channel| async move {
            declare::durable_exchange(&channel, ROLL_CALL, ExchangeKind::Fanout, false).await?;
            declare::quorum_queue(&channel, &self.queue, self.arguments).await?;
            declare::bind(&channel, &self.queue, ROLL_CALL, "").await
        };
        control.request(declare).await
    }

    pub async fn delete(self, control: &Control) -> Result<(), BrokerError> {
        let delete =
            |channel: lapin::Channel| async move { channel.queue_delete(self.queue.into(), Default::default()).await };
        control.request(delete).await.map(drop)
    }
}

/// These are as long as the front's name, so they fit if that does.
fn name(kind: &str, exchange: &str) -> String {
    clip(&format!("{PREFIX}{kind}.{exchange}")).into()
}
