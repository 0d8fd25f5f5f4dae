//! Questions to the broker over AMQP, none of which changes anything.

use lapin::Channel;
use lapin::options::QueueDeclareOptions;
use lapin::types::FieldTable;

use crate::amqp::probe::{Probe, Questions};
use crate::amqp::{Broker, BrokerError, Closed, Control, Link};
use crate::message::properties::{Properties, Property};
use crate::topology::declare::arguments;
use crate::topology::names::{INGRESS, RELAY};

/// A routing key that no binding has, and a user that Holdover is not.
const NOBODY: &str = "holdover.doctor";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Permission {
    Configure,
    Write,
    Read,
}

pub struct Inquiry<'a> {
    broker: &'a Broker,
    vhost: &'a str,
    pub control: Control,
}

impl<'a> Inquiry<'a> {
    pub async fn connect(broker: &'a Broker, vhost: &'a str) -> Result<Self, BrokerError> {
        Ok(Self { broker, vhost, control: Control::connect(broker, vhost, "doctor").await? })
    }

    pub async fn exchange_exists(&self, name: &str) -> Result<bool, BrokerError> {
        self.about(name, false, async |control| control.exchange_exists(name).await).await
    }

    /// `None` if there is no such queue.
    pub async fn consumers(&self, queue: &str) -> Result<Option<u32>, BrokerError> {
        self.about(queue, None, async |control| Ok(control.queue(queue).await?.map(|it| it.consumer_count()))).await
    }

    /// Asks for something that needs the permission, and that is then impossible or already so.
    ///
    /// A permission is a pattern on names, whether of a queue or of an exchange.
    pub async fn lacks(&self, permission: Permission, name: &str) -> Result<bool, BrokerError> {
        let request = |channel: Channel| async move {
            let unbind = |queue: &str, exchange: &str| {
                channel.queue_unbind(queue.into(), exchange.into(), NOBODY.into(), FieldTable::default())
            };
            match permission {
                Permission::Configure => {
                    let impossible = arguments([("x-max-length", (-1).into())]);
                    channel.queue_declare(name.into(), QueueDeclareOptions::durable(), impossible).await.map(drop)
                }
                Permission::Write => unbind(name, INGRESS).await,
                Permission::Read => unbind(INGRESS, name).await,
            }
        };
        let subject = if permission == Permission::Read { "access to exchange" } else { "access to queue" };
        let ask = async |control: &Control| match control.request(request).await {
            Err(BrokerError::Refused(Closed { code, text })) => {
                Ok(code == Closed::ACCESS_REFUSED && text.contains(subject))
            }
            answer => answer.map(|()| false),
        };
        // The declaration fails either way, so an error without a text says nothing about it.
        self.about(name, permission != Permission::Configure, ask).await
    }

    /// Publishes under another user's name, in a transaction that is rolled back.
    pub async fn impersonate(&self) -> Result<(), BrokerError> {
        let properties = Properties::default().with(Property::UserId, NOBODY.as_bytes()).encode();
        let probes = vec![Probe { properties, ..Probe::to(RELAY, "") }];
        let mut link = Link::connect(self.broker, self.vhost, "doctor").await?;
        let answer = link.ask(1, &Questions { probes, ..Questions::default() }).await;
        link.close().await;
        answer
    }

    async fn about<T>(
        &self,
        name: &str,
        on_error: T,
        ask: impl AsyncFnOnce(&Control) -> Result<T, BrokerError>,
    ) -> Result<T, BrokerError> {
        self.control.ask_about(self.broker, self.vhost, name, on_error, ask).await
    }
}
