//! `handover`: makes another sidecar the owner of a vhost's keys, and brings it the keyed messages.

use clap::Args;
use reqwest::Method;
use serde::Serialize;

use super::backup::next_part;
use super::client::Client;
use super::selection::Query;
use super::sidecars::Sidecars;
use crate::admin::api::model::{Imported, Outcome, OwnerRole, Standing};
use crate::cli::Failure;
use crate::cli::output::{self, Output, Unit, messages};

const KEYED: &str = "/handover/keyed";

#[derive(Args)]
#[group(skip)]
pub struct Flags {
    /// The instance name of the new owner [default: the one sidecar of --url that is not the owner]
    #[arg(long, value_name = "NAME")]
    to: Option<String>,

    /// Go ahead without the owner, if it is gone. No cancel reaches the keyed messages in its file
    #[arg(long)]
    force: bool,
}

struct Party<'a> {
    client: &'a Client,
    instance: &'a str,
    standing: Standing,
}

#[derive(Serialize)]
struct Report<'a> {
    vhost: &'a str,
    owner: &'a str,
    moved: u64,
}

pub async fn run(flags: Flags, sidecars: &mut Sidecars, format: Output) -> Result<(), Failure> {
    // One that does not answer may have keys, from a handover that broke off.
    if !flags.force && !sidecars.failures.is_empty() {
        return Err(Failure::other("nothing was changed; if the owner is gone for good, use --force"));
    }
    let vhost = sidecars.stores().next().map(|(_, stats)| stats.sidecar.default_vhost.clone());
    let query = Query::default().with("vhost", sidecars.vhost.clone().or(vhost));
    let mut others = Vec::new();
    for (client, stats) in sidecars.stores() {
        let standing = client.json(client.request(Method::GET, "/handover", &query)).await?;
        others.push(Party { client, instance: &stats.sidecar.instance, standing });
    }
    let heir = choose_heir(&others, flags.to.as_deref())?;
    if others[heir].standing.role == OwnerRole::Bystander {
        refuse_stray_keys(&others, &query).await?;
    }
    let heir = others.remove(heir);
    let step = async |path| heir.client.json::<Standing>(heir.client.request(Method::POST, path, &query)).await;

    let owner = heir.standing.owner.as_deref().unwrap_or_default();
    let has_the_keys = match heir.standing.role {
        OwnerRole::Peer | OwnerRole::Owner => true,
        OwnerRole::Heir => !others.is_empty(),
        OwnerRole::Bystander => others.iter().any(|other| other.standing.role != OwnerRole::Bystander),
    };
    if has_the_keys {
        step("/handover/begin").await?;
    } else if !flags.force {
        let advice = "add the --url of the sidecar that has the keys, or use --force if that is gone for good";
        return Err(Failure::usage(format!("the owner is {owner:?}; {advice}")));
    } else if step("/handover/force").await?.role != OwnerRole::Owner {
        return Err(Failure::other(format!("the owner {owner:?} is not gone; add its --url, or stop it first")));
    }

    let mut moved = 0;
    for other in &others {
        moved += move_keyed(other.client, heir.client, &query).await.map_err(|failure| Failure {
            message: format!("{}\nnothing is lost, but messages wait until this command is run again", failure.message),
            ..failure
        })?;
    }
    let Standing { vhost, role, .. } = step("/handover/finish").await?;
    if role != OwnerRole::Owner {
        return Err(Failure::other("another handover has overtaken this one; run it again with every sidecar's --url"));
    }
    let owner = heir.instance;
    match format {
        Output::Json => output::json([Report { vhost: &vhost, owner, moved }]),
        Output::Table => {
            output::line(format!("{owner:?} owns the keys of vhost {vhost:?}. Moved {}.", messages(moved)))
        }
    }
}

/// An heir from a handover that broke off comes first, and then any that is not the owner.
fn choose_heir(parties: &[Party<'_>], to: Option<&str>) -> Result<usize, Failure> {
    let rank = |party: &Party<'_>| match party.standing.role {
        OwnerRole::Heir => 0,
        OwnerRole::Peer | OwnerRole::Bystander => 1,
        OwnerRole::Owner => 2,
    };
    let named = || parties.iter().enumerate().filter(|(_, party)| to.is_none_or(|name| name == party.instance));
    let best = named().map(|(_, party)| rank(party)).min();
    match named().filter(|(_, party)| Some(rank(party)) == best).collect::<Vec<_>>()[..] {
        [(index, _)] => Ok(index),
        _ => {
            let names: Vec<_> = parties.iter().map(|party| party.instance).collect();
            Err(Failure::usage(format!("--to must name exactly one of the sidecars {names:?}")))
        }
    }
}

/// An import skips a key that is taken, so a bystander's old message could displace the owner's current one.
async fn refuse_stray_keys(parties: &[Party<'_>], query: &Query) -> Result<(), Failure> {
    let (bystanders, owners): (Vec<_>, Vec<_>) =
        parties.iter().partition(|party| party.standing.role == OwnerRole::Bystander);
    let Some(Party { instance: owner, .. }) = owners.first() else { return Ok(()) };
    for Party { client, instance, .. } in bystanders {
        if next_part(&mut client.stream(KEYED, query).await?).await.map_err(Failure::other)?.lines > 0 {
            return Err(Failure::usage(format!(
                "nothing was changed: {instance:?} still has keyed messages, which may be older than the owner's; \
                 first run this command with --to {owner:?}"
            )));
        }
    }
    Ok(())
}

async fn move_keyed(from: &Client, to: &Client, query: &Query) -> Result<u64, Failure> {
    let bar = output::progress("Moving", Unit::Messages, None);
    loop {
        let mut lines = from.stream(KEYED, query).await?;
        let before = bar.position();
        loop {
            let part = next_part(&mut lines).await.map_err(Failure::other)?;
            if part.lines == 0 {
                break;
            }
            to.json::<Imported>(to.request(Method::POST, "/import", query).body(part.bytes.clone())).await?;
            let forget = from.request(Method::POST, "/handover/forget", query).body(part.bytes);
            bar.inc(from.json::<Outcome>(forget).await?.count);
        }
        // A message whose release was under way, and failed, has its key back by the next pass.
        if bar.position() == before {
            return Ok(before);
        }
    }
}
