//! A client's connection, made again whenever it fails.

use std::sync::Mutex;
use std::time::Duration;

use lapin::{Channel, Confirmation, Connection};

use crate::harness::Message;

/// A client gives up on an answer after this long.
pub const PATIENCE: Duration = Duration::from_secs(6);

pub fn amqp_url(address: &str, vhost: &str) -> String {
    format!("amqp://guest:guest@{address}/{vhost}?heartbeat=3&connection_timeout=3000")
}

#[derive(Default)]
pub struct Line {
    /// `None` while nothing listens there.
    url: Mutex<Option<String>>,
    open: tokio::sync::Mutex<Option<(Connection, Channel)>>,
}

impl Line {
    pub fn to(url: String) -> Line {
        Line { url: Mutex::new(Some(url)), ..Line::default() }
    }

    pub fn set_url(&self, url: Option<String>) {
        *self.url.lock().unwrap() = url;
    }

    pub async fn channel(&self) -> Option<Channel> {
        let mut open = self.open.lock().await;
        if !open.as_ref().is_some_and(|(_, channel)| channel.status().connected()) {
            let url = self.url.lock().unwrap().clone()?;
            let connection = Connection::connect(&url, Default::default()).await.ok()?;
            let channel = connection.create_channel().await.ok()?;
            channel.confirm_select(Default::default()).await.ok()?;
            *open = Some((connection, channel));
        }
        open.as_ref().map(|(_, channel)| channel.clone())
    }

    /// Says whether the message was confirmed. If not, it may still have been taken.
    pub async fn publish(&self, message: Message) -> bool {
        let publish = async {
            let (channel, Message { exchange, routing_key, body, properties, .. }) = (self.channel().await?, message);
            let sent =
                channel.basic_publish(exchange.into(), routing_key.into(), Default::default(), &body, properties);
            sent.await.ok()?.await.ok()
        };
        matches!(tokio::time::timeout(PATIENCE, publish).await, Ok(Some(Confirmation::Ack(None))))
    }
}
