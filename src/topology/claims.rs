//! The broker's record of who owns a vhost's keys.
//!
//! Term N of ownership is the exchange `holdover.owner.N`, with the owner's tag as its alternate exchange. The
//! broker lets only the first declaration stand, so a claim is atomic. A handover claims the next term and deletes
//! nothing, so there is no moment at which a third sidecar finds the vhost free.
//!
//! Asking for an exchange that is not there puts an error into the broker's log. So sidecars do not poll for the
//! next term, but for `holdover.term.N`, which exists until term N + 1 has been claimed.

use lapin::options::ExchangeDeclareOptions;
use lapin::types::FieldTable;
use lapin::{Channel, ExchangeKind};

use super::declare::{arguments, delete_exchange, text};
use super::names::{INGRESS, PREFIX};
use crate::amqp::{BrokerError, Closed, Control};

/// The broker's error, from which other sidecars read the name, is cut at 255 bytes.
const NAME_LIMIT: usize = 63;

/// Stands for one store file, and shows the name that its sidecar had at first.
pub fn new_tag(instance: &str) -> String {
    format!("{PREFIX}{:08x}.{}", rand::random::<u32>(), shown_name(instance))
}

/// An instance's name as others read it from the broker.
pub fn shown_name(instance: &str) -> String {
    instance.chars().map(|char| if char.is_ascii_graphic() { char } else { '_' }).take(NAME_LIMIT).collect()
}

/// The latest term; 0 if the vhost has never had an owner.
pub async fn latest_term(control: &Control) -> Result<u32, BrokerError> {
    let mut term = 0;
    while control.exchange_exists(&claim_name(term + 1)).await? {
        term += 1;
    }
    Ok(term)
}

/// Finds the latest term, and sets things up so that [`is_latest`] holds for it alone.
pub async fn follow_latest_term(control: &Control) -> Result<u32, BrokerError> {
    let mut term = latest_term(control).await?;
    loop {
        if let Some(sign) = term.checked_sub(1).map(sign_name) {
            delete_exchange(control, &sign).await?;
        }
        // In this order, whoever claims the next term takes the sign down after it was put up.
        declare(control, sign_name(term), FieldTable::default()).await?;
        if !control.exchange_exists(&claim_name(term + 1)).await? {
            return Ok(term);
        }
        term += 1;
    }
}

pub async fn is_latest(control: &Control, term: u32) -> Result<bool, BrokerError> {
    control.exchange_exists(&sign_name(term)).await
}

/// Claims a term if it is free, and says whether it is the tag's.
pub async fn claim(control: &Control, term: u32, tag: &str) -> Result<bool, BrokerError> {
    Ok(refusal(control, term, tag).await?.is_none())
}

/// The name of the owner in a term that has been claimed.
pub async fn owner_name(control: &Control, term: u32) -> Result<String, BrokerError> {
    let refusal = refusal(control, term, PREFIX).await?;
    Ok(refusal.as_deref().and_then(name_in).unwrap_or("(unknown)").into())
}

/// Others leave the ingress queue to the owner, so any consumer on it is the owner's.
pub async fn is_owner_present(control: &Control) -> Result<bool, BrokerError> {
    Ok(control.queue(INGRESS).await?.is_some_and(|queue| queue.consumer_count() > 0))
}

async fn refusal(control: &Control, term: u32, tag: &str) -> Result<Option<String>, BrokerError> {
    match declare(control, claim_name(term), arguments([("alternate-exchange", text(tag))])).await {
        Err(BrokerError::Refused(Closed { code: Closed::PRECONDITION_FAILED, text })) => Ok(Some(text)),
        declared => declared.map(|()| None),
    }
}

fn name_in(refusal: &str) -> Option<&str> {
    let (_, tag) = refusal.split_once("current is '")?;
    let (_file, name) = tag.strip_prefix(PREFIX)?.split_once('.')?;
    Some(name.strip_suffix('\'').unwrap_or(name))
}

async fn declare(control: &Control, name: String, arguments: FieldTable) -> Result<(), BrokerError> {
    let options = ExchangeDeclareOptions { durable: true, internal: true, ..Default::default() };
    let request = |channel: Channel| async move {
        channel.exchange_declare(name.into(), ExchangeKind::Fanout, options, arguments).await
    };
    control.request(request).await
}

fn claim_name(term: u32) -> String {
    format!("{PREFIX}owner.{term}")
}

fn sign_name(term: u32) -> String {
    format!("{PREFIX}term.{term}")
}
