//! `holdover publish`: one delayed message, for trying things out and for scripts.

use clap::Args;
use lapin::options::BasicPublishOptions;
use lapin::types::FieldTable;
use lapin::{BasicProperties, Confirmation};
use tokio::io::AsyncReadExt;

use super::Failure;
use crate::amqp::{Closed, Control};
use crate::clock::Clock;
use crate::codec::SHORT_MAX;
use crate::config::BrokerFlags;
use crate::message::delay::{self, Request};
use crate::message::properties::{Properties, Property};
use crate::message::table::{self, Entry, Value};
use crate::topology::{declare, names};

#[derive(Args)]
pub struct Flags {
    /// The delayed exchange; amq.default for the default one
    #[arg(long, value_name = "NAME")]
    exchange: String,

    /// The routing key
    #[arg(long, value_name = "KEY", default_value = "", hide_default_value = true)]
    routing_key: String,

    /// A duration such as 30m, or milliseconds
    #[arg(long, value_name = "DURATION")]
    delay: String,

    /// A name by which to cancel or replace the message
    #[arg(long)]
    key: Option<String>,

    /// The body; - reads it from standard input
    body: String,

    #[command(flatten)]
    broker: BrokerFlags,
}

pub async fn run(flags: Flags) -> Result<(), Failure> {
    let broker = flags.broker.broker().map_err(Failure::usage)?;
    let front = names::front(names::from_spelling(&flags.exchange)).map_err(Failure::usage)?;
    if flags.routing_key.len() > SHORT_MAX {
        return Err(Failure::usage("a routing key can have at most 255 bytes"));
    }
    let properties = BasicProperties::default().with_delivery_mode(2).with_headers(headers(&flags)?);
    let mut body = flags.body.into_bytes();
    if body == b"-" {
        body.clear();
        tokio::io::stdin().read_to_end(&mut body).await.map_err(Failure::other)?;
    }

    let control = Control::connect(&broker, broker.default_vhost(), "publish").await.map_err(Failure::other)?;
    let published = control.request(|channel| async move {
        channel.confirm_select(Default::default()).await?;
        let mandatory = BasicPublishOptions { mandatory: true, ..Default::default() };
        channel.basic_publish(front.into(), flags.routing_key.into(), mandatory, &body, properties).await?.await
    });
    let published = published.await;
    control.close().await;
    let exchange = flags.exchange;
    match published {
        Ok(Confirmation::Ack(None)) => Ok(()),
        Ok(_) => {
            Err(Failure::other("the ingress queue did not take the message; check that Holdover runs in this vhost"))
        }
        Err(error) if error.has_code(Closed::NOT_FOUND) || error.to_string().contains("internal exchange") => Err(
            Failure::other(format!("{exchange} has no open front; run Holdover with --delayed-exchange {exchange}")),
        ),
        Err(error) => Err(Failure::other(error)),
    }
}

/// Checks the headers as intake will, so that a mistake is an error here and not a parked message.
fn headers(flags: &Flags) -> Result<FieldTable, Failure> {
    let given = [(delay::DELAY, Some(&flags.delay)), (delay::KEY, flags.key.as_ref())];
    let given = || given.iter().filter_map(|(name, value)| Some((*name, (*value)?)));
    let bytes = table::encode(given().map(|(name, value)| Entry::new(name, Value::text(value))));
    let properties = Properties::default().with(Property::Headers, &bytes[..]);
    Request::read(&properties, None, Clock::default().now().floor()).map_err(Failure::usage)?;
    let mut headers = FieldTable::default();
    for (name, value) in given() {
        headers.insert(String::from_utf8_lossy(name).as_ref().into(), declare::text(value));
    }
    Ok(headers)
}
