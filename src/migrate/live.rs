//! Converting the exchanges of a running broker.
//!
//! An exchange's type cannot change, so it is deleted and declared again. A [`Record`] of it is saved first and
//! removed last, and every step in between can be repeated.

use std::collections::HashSet;

use serde::Deserialize;

use super::replacement::Definitions;
use super::{Conversion, MigrateError, Obstacle, Record, Scope};
use crate::amqp::management::{Binding, Exchange, Management, ManagementError, Resource};
use crate::topology::names::PLUGIN_TYPE;

/// What there is to do.
pub struct Survey {
    /// Those that an earlier run left unfinished come first.
    pub conversions: Vec<Conversion>,
    pub unfinished: usize,
    pub nodes: usize,
}

#[derive(Deserialize)]
struct Named {
    name: String,
}

/// Changes nothing, and fails if any exchange cannot be converted.
pub async fn survey(management: &Management, scope: &Scope) -> Result<Survey, MigrateError> {
    let mut conversions: Vec<_> = Record::all(management).await?.into_iter().map(|record| record.conversion).collect();
    // Whatever the exchange: a record may hold a binding to one that is to be converted now.
    conversions.retain(|conversion| scope.has_vhost(Some(conversion.vhost())));
    let unfinished = conversions.len();
    let exchanges = management.exchanges(scope.vhost.as_deref()).await?;
    for exchange in exchanges.into_iter().filter(|exchange| exchange.kind == PLUGIN_TYPE) {
        let mut begun = conversions[..unfinished].iter_mut().map(|conversion| &mut conversion.exchange);
        if let Some(begun) = begun.find(|begun| begun.vhost == exchange.vhost && begun.name == exchange.name) {
            begun.messages_delayed = exchange.messages_delayed;
        } else if scope.has(&exchange) {
            let mut conversion = Conversion { exchange, bindings: Vec::new() };
            conversion.bindings = bindings(management, &conversion).await?;
            conversions.push(conversion);
        }
    }
    Conversion::check_all(&conversions, |conversion| {
        conversion.check()?;
        conversion.bindings.iter().find(|binding| is_garbled(conversion, binding)).map_or(Ok(()), |binding| {
            Err(Obstacle::GarbledBinding { from: binding.source.clone(), to: binding.destination.clone() })
        })
    })?;
    let nodes = management.get_with::<Vec<Named>>(&["nodes"], &[("columns", "name")]).await?.len();
    Ok(Survey { conversions, unfinished, nodes })
}

/// Whether the API has lost an argument's value in writing it as JSON.
fn is_garbled(conversion: &Conversion, binding: &Binding) -> bool {
    // Only a headers exchange gives a void argument a meaning.
    let ignores_void =
        binding.source == conversion.exchange.name && conversion.kind().is_ok_and(|kind| kind != "headers");
    let mut texts = binding.arguments.values().filter_map(|value| value.as_str());
    texts.any(|text| text.starts_with("Not UTF-8, base64 is: ") || (text == "undefined" && !ignores_void))
}

/// Returns the bindings that were left out, because their other end had gone in the meantime.
pub async fn convert(
    management: &Management,
    surveyed: &Conversion,
    is_begun: bool,
) -> Result<Vec<Binding>, MigrateError> {
    let (vhost, name) = (surveyed.vhost(), &surveyed.exchange.name[..]);
    let mut conversion = surveyed.clone();
    let holder = Record::name(&conversion);
    let kind_now = async || Ok::<_, ManagementError>(management.exchange(vhost, name).await?.map(|found| found.kind));

    if kind_now().await?.as_deref() == Some(PLUGIN_TYPE) {
        // Converting a neighbour changes them. And an exchange that was declared anew has lost those of the record.
        let mut seen = HashSet::new();
        let recorded = conversion.bindings.iter().filter(|_| is_begun).cloned();
        let all = recorded.chain(bindings(management, &conversion).await?);
        conversion.bindings = all.filter(|binding| seen.insert(binding.clone())).collect();
        Record::save(management, &conversion).await?;
        import(management, vhost, holding(&conversion, &holder)).await?;
        management.delete(&["exchanges", vhost, name]).await?;
    } else if !is_begun {
        return Ok(Vec::new());
    }

    let unfit = |obstacle| MigrateError::Obstacles(vec![format!("{conversion}: {obstacle}")]);
    let left_out = import(management, vhost, conversion.replacement().map_err(unfit)?).await?;
    // An import keeps an exchange that is there, whatever its type.
    let kind = kind_now().await?.unwrap_or_default();
    if kind != conversion.kind().map_err(unfit)? {
        return Err(MigrateError::Redeclared { exchange: conversion.to_string(), kind });
    }
    management.delete(&["exchanges", vhost, &holder]).await?;
    Record::remove(management, &conversion).await?;
    Ok(left_out)
}

/// All that lead from the exchange or into it.
async fn bindings(management: &Management, conversion: &Conversion) -> Result<Vec<Binding>, ManagementError> {
    let (vhost, name) = (conversion.vhost(), &conversion.exchange.name[..]);
    let mut all: Vec<Binding> = management.get(&["exchanges", vhost, name, "bindings", "source"]).await?;
    let inward: Vec<Binding> = management.get(&["exchanges", vhost, name, "bindings", "destination"]).await?;
    all.extend(inward.into_iter().filter(|binding| binding.source != name));
    Ok(all)
}

/// An auto-delete exchange goes with its last binding, so each that feeds this one gets another for the time being.
fn holding(conversion: &Conversion, holder: &str) -> Definitions {
    let inward = conversion.bindings.iter().filter(|binding| binding.source != conversion.exchange.name);
    let holder =
        Exchange { name: holder.into(), kind: "fanout".into(), durable: true, internal: true, ..Exchange::default() };
    Definitions {
        bindings: inward.map(|binding| Binding { destination: holder.name.clone(), ..binding.clone() }).collect(),
        exchanges: vec![holder],
        ..Definitions::default()
    }
}

/// Unlike a bind, an import also reaches other connections' exclusive queues. Returns the bindings left out.
async fn import(
    management: &Management,
    vhost: &str,
    mut wanted: Definitions,
) -> Result<Vec<Binding>, ManagementError> {
    let mut left_out = Vec::new();
    loop {
        let refusal = match management.post(&["definitions", vhost], &wanted).await {
            Err(refusal @ ManagementError::Refused { .. }) => refusal,
            imported => return imported.map(|()| left_out),
        };
        // One binding with an end missing fails the whole import, after its exchanges and queues are declared.
        let (exchanges, queues) =
            (names(management, "exchanges", vhost).await?, names(management, "queues", vhost).await?);
        let is_ours = |name: &String| wanted.exchanges.iter().any(|exchange| exchange.name == *name);
        let has_exchange = |name| exchanges.contains(name) || is_ours(name);
        let has_queue =
            |name: &String| queues.contains(name) || wanted.queues.iter().any(|queue| queue["name"] == **name);
        let (whole, broken): (Vec<_>, Vec<_>) = wanted.bindings.iter().partition(|binding| {
            has_exchange(&binding.source)
                && match binding.destination_type {
                    Resource::Exchange => has_exchange(&binding.destination),
                    Resource::Queue => has_queue(&binding.destination),
                }
        });
        if broken.is_empty() {
            return Err(refusal);
        }
        left_out.extend(broken.into_iter().cloned());
        wanted.bindings = whole.into_iter().cloned().collect();
    }
}

async fn names(management: &Management, kind: &str, vhost: &str) -> Result<HashSet<String>, ManagementError> {
    let query = [("columns", "name"), ("disable_stats", "true")];
    let listed: Vec<Named> = management.get_with(&[kind, vhost], &query).await?;
    Ok(listed.into_iter().map(|named| named.name).collect())
}
