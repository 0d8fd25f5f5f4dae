//! `stats`, `list` and `show`.

use std::num::NonZeroU64;

use bytesize::ByteSize;
use clap::Args;
use reqwest::Method;
use serde_json::{Value, json};

use super::client::Client;
use super::selection::{NAMING_FLAGS, Query, Selection};
use super::sidecars::Sidecars;
use crate::admin::api::MAX_PAGE;
use crate::admin::api::model::{Counts, Exchange, MessageView, Page, ParkedView};
use crate::cli::output::{self, Output, readable, safe};
use crate::cli::{Exit, Failure};
use crate::clock::Millis;

const TABLE_ROWS: u64 = 50;
const BODY_COLUMN: usize = 32;
/// A name may belong to several messages, as a correlation id does.
const MOST_SHOWN: u64 = 20;

#[derive(Args)]
pub struct ListFlags {
    /// At most this many [default: 50 in a table, all in JSON]
    #[arg(long, value_name = "COUNT")]
    limit: Option<NonZeroU64>,

    #[command(flatten)]
    selection: Selection,
}

#[derive(Args)]
pub struct ShowFlags {
    /// Print only the body, whole and byte for byte
    #[arg(long)]
    body: bool,

    #[command(flatten)]
    selection: Selection,
}

pub fn stats(sidecars: &Sidecars, format: Output) -> Result<(), Failure> {
    let (exchanges, total) = Exchange::merge(sidecars.stores().flat_map(|(_, stats)| stats.exchanges.clone()));
    let answered = || sidecars.greeted.iter().map(|(_, stats)| &stats.sidecar);
    if format == Output::Json {
        let mut stats = json!(total);
        stats["exchanges"] = json!(exchanges);
        stats["sidecars"] = json!(answered().collect::<Vec<_>>());
        stats["left_out"] = json!(sidecars.failure_lines());
        return output::json([stats]);
    }
    for sidecar in answered() {
        output::warn(sidecar.problems.iter().map(|problem| format!("{}: {problem}", sidecar.instance)));
    }
    let row = |vhost: &str, exchange: &str, counts: Counts, paused| {
        let (size, release) = (ByteSize(counts.pending_bytes).to_string(), if paused { "paused" } else { "" });
        vec![vhost.into(), exchange.into(), counts.pending.to_string(), size, counts.parked.to_string(), release.into()]
    };
    let mut rows = vec![["VHOST", "EXCHANGE", "PENDING", "SIZE", "PARKED", "RELEASE"].map(String::from).into()];
    rows.extend(exchanges.iter().map(|entry| row(&entry.vhost, &entry.exchange, entry.counts, entry.paused)));
    if exchanges.len() != 1 {
        rows.push(row("(all)", "", total, false));
    }
    output::line(output::table(&rows))
}

/// A list in due order across stores.
struct Listing {
    query: Query,
    after: Option<String>,
    left: u64,
    has_more: bool,
}

impl Listing {
    fn new(query: Query, limit: u64) -> Self {
        Self { query, after: None, left: limit, has_more: true }
    }

    /// The next messages, each with the sidecar that has it; `None` at the end or the limit.
    async fn next(&mut self, sidecars: &mut Sidecars) -> Result<Option<Vec<(Client, MessageView)>>, Failure> {
        if !self.has_more || self.left == 0 {
            return Ok(None);
        }
        let query = self.query.clone().with("limit", Some(self.left.min(MAX_PAGE).to_string()));
        let pages = sidecars.ask::<Page>(Method::GET, "/messages", &query.with("after", self.after.as_ref())).await?;
        output::warn(pages.iter().flat_map(|(_, page)| &page.warning));

        // Past the end of a page that has a next, that store may have something earlier than the others.
        let order = |message: &MessageView| (message.due_ms, message.id.clone());
        let unfinished = pages.iter().filter(|(_, page)| page.next.is_some());
        let horizon = unfinished.filter_map(|(_, page)| page.messages.last().map(order)).min();
        let mut merged = Vec::new();
        for (client, page) in pages {
            merged.extend(page.messages.into_iter().map(|message| (client.clone(), message)));
        }
        merged.sort_by_cached_key(|(_, message)| order(message));
        merged.retain(|(_, message)| horizon.as_ref().is_none_or(|horizon| order(message) <= *horizon));

        self.has_more = horizon.is_some() || merged.len() as u64 > self.left;
        merged.truncate(usize::try_from(self.left).unwrap_or(usize::MAX));
        self.left -= merged.len() as u64;
        self.after = merged.last().map(|(_, message)| message.cursor());
        Ok(Some(merged))
    }

    async fn rest(&mut self, sidecars: &mut Sidecars) -> Result<Vec<(Client, MessageView)>, Failure> {
        let mut all = Vec::new();
        while let Some(messages) = self.next(sidecars).await? {
            all.extend(messages);
        }
        if self.has_more {
            eprintln!("More follow; narrow the selection, or use `holdover list` with --limit or --output json.");
        }
        Ok(all)
    }
}

pub async fn list(flags: ListFlags, only: Query, sidecars: &mut Sidecars, format: Output) -> Result<(), Failure> {
    let default_limit = if format == Output::Json { u64::MAX } else { TABLE_ROWS };
    let mut listing = Listing::new(flags.selection.add_to(only), flags.limit.map_or(default_limit, u64::from));
    if format == Output::Json {
        while let Some(messages) = listing.next(sidecars).await? {
            output::json(messages.iter().map(|(_, message)| message))?;
        }
        return Ok(());
    }
    let messages = listing.rest(sidecars).await?;
    if messages.is_empty() {
        return output::line("No messages.");
    }
    let headings = ["DUE", "", "VHOST", "EXCHANGE", "ROUTING KEY", "KEY", "ID", "BODY", "PARKED"];
    let mut rows = vec![headings.map(String::from).into()];
    rows.extend(messages.iter().map(|(_, message)| row(message, now(sidecars))));
    output::line(output::table(&rows))
}

fn now(sidecars: &Sidecars) -> Millis {
    sidecars.greeted.first().map_or(0, |(_, stats)| stats.sidecar.now_ms)
}

fn row(message: &MessageView, now: Millis) -> Vec<String> {
    let mut body = readable(&message.body);
    if let Some((cut, _)) = body.char_indices().nth(BODY_COLUMN) {
        body.replace_range(cut.., "…");
    }
    vec![
        message.due.clone(),
        output::relative(message.due_ms, now),
        message.vhost.clone(),
        message.exchange.clone(),
        readable(&message.routing_key),
        message.key.as_ref().map(readable).unwrap_or_default(),
        message.id.clone(),
        body,
        message.parked.as_ref().map(why_parked).unwrap_or_default(),
    ]
}

fn why_parked(parked: &ParkedView) -> String {
    format!("{}: {}", plain(&json!(parked.reason)), parked.detail)
}

fn plain(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), Into::into)
}

pub async fn show(flags: ShowFlags, sidecars: &mut Sidecars, format: Output) -> Result<(), Failure> {
    if !flags.selection.names_messages() {
        return Err(Failure::usage(format!("name the message with {NAMING_FLAGS}")));
    }
    let found = Listing::new(flags.selection.add_to(Query::default()), MOST_SHOWN).rest(sidecars).await?;
    let get = |client: &Client, path: String| client.request(Method::GET, &path, &Query::default());
    match &found[..] {
        [] => Err(Failure { exit: Exit::NotFound, message: "no such message is pending or parked".into() }),
        [(client, message)] if flags.body => {
            let response = client.send(get(client, format!("/messages/{}/body", message.id))).await?;
            output::write(&response.bytes().await.map_err(|error| client.broken(&error))?)
        }
        _ if flags.body => Err(Failure::usage("several messages are selected; name one with --id")),
        _ => {
            for (client, listed) in &found {
                let message = client.json(get(client, format!("/messages/{}", listed.id))).await?;
                match format {
                    Output::Json => output::json([message])?,
                    Output::Table => output::line(details(&message, now(sidecars)))?,
                }
            }
            Ok(())
        }
    }
}

fn details(message: &MessageView, now: Millis) -> String {
    let cut = if message.body_truncated { "; --body prints all of it" } else { "" };
    let own = [
        ("id", Some(message.id.clone())),
        ("state", Some(message.state.clone())),
        ("parked", message.parked.as_ref().map(|parked| format!("at {}, {}", parked.at, why_parked(parked)))),
        ("due", Some(format!("{} ({})", message.due, output::relative(message.due_ms, now)))),
        ("vhost", Some(message.vhost.clone())),
        ("exchange", Some(message.exchange.clone())),
        ("routing key", Some(readable(&message.routing_key))),
        ("from queue", message.queue.clone()),
        ("key", message.key.as_ref().map(readable)),
    ];
    let mut rows: Vec<_> = own.into_iter().filter_map(|(name, value)| Some(vec![name.into(), value?])).collect();
    for (name, value) in &message.properties {
        match value.as_object().filter(|_| name == "headers") {
            Some(headers) => {
                rows.extend(headers.iter().map(|(name, value)| vec![format!("header {name}"), plain(value)]));
            }
            None => rows.push(vec![name.clone(), plain(value)]),
        }
    }
    rows.push(vec!["body".into(), format!("{}{cut}", ByteSize(message.body_size as u64))]);
    let body: Vec<_> = readable(&message.body).lines().map(safe).collect();
    format!("{}\n\n{}\n", output::table(&rows), body.join("\n"))
}
