//! Checks a broker and Holdover's settings for what would lose, refuse or not delay messages. Changes nothing.

mod access;
mod adoption;
mod catalog;
mod disk;
mod ingress;
mod inquiry;
mod plugin;
mod report;
mod routes;

use std::collections::BTreeSet;

use catalog::Catalog;
use inquiry::Inquiry;
use report::Check;
pub use report::{Finding, Level};

use crate::amqp::management::{Exchange, Management};
use crate::config::Config;
use crate::topology::names::PLUGIN_TYPE;
use crate::topology::{Plan, names};

/// One vhost under examination.
struct Vhost<'a> {
    name: &'a str,
    user: &'a str,
    plan: &'a Plan,
    /// `None` without the management API.
    catalog: Option<Catalog>,
}

impl Vhost<'_> {
    /// Those of the settings, and those that have a front on the broker.
    fn delayed_exchanges(&self) -> BTreeSet<&str> {
        let listed = self.catalog.iter().flat_map(|catalog| catalog.exchanges.keys());
        let configured = self.plan.delayed_exchange.iter().map(|exchange| exchange.name.as_str());
        listed.filter_map(|name| names::behind(name)).chain(configured).collect()
    }

    fn check<'a>(&'a self, findings: &'a mut Vec<Finding>, name: &'static str) -> Check<'a> {
        Check::new(findings, name, Some(self.name))
    }
}

pub async fn examine(config: &Config) -> Vec<Finding> {
    let mut findings = Vec::new();
    if config.postgres.is_none() {
        disk::check(&config.flags, Check::new(&mut findings, "disk", None));
    }
    let management = config.management.as_ref();
    let is_reachable = access::nodes(&config.flags.broker, &mut findings).await;
    let mut plans = config.plans.clone();
    let listing = list_exchanges(management, Check::new(&mut findings, "management", None)).await;
    let management = management.filter(|_| listing.is_some());
    if let Some((management, exchanges)) = management.zip(listing) {
        plugin::leftovers(management, &exchanges, Check::new(&mut findings, "plugin", None)).await;
        // The AMQP port serves any vhost, whether or not a setting names it.
        let is_delayed = |exchange: &Exchange| exchange.kind == PLUGIN_TYPE || names::behind(&exchange.name).is_some();
        for vhost in exchanges.into_iter().filter(is_delayed).filter_map(|exchange| exchange.vhost) {
            plans.entry(vhost).or_default();
        }
    }
    for (name, plan) in plans.iter().filter(|_| is_reachable) {
        let mut vhost = Vhost { name, user: config.broker.user(), plan, catalog: None };
        if let Some(management) = management {
            match Catalog::read(management, name).await {
                Ok(catalog) => vhost.catalog = Some(catalog),
                Err(error) => vhost.check(&mut findings, "management").error(Level::Fail, error),
            }
        }
        examine_vhost(config, management, &vhost, &mut findings).await;
    }
    findings
}

/// Those of every vhost, if the management API answers.
async fn list_exchanges(management: Option<&Management>, mut check: Check<'_>) -> Option<Vec<Exchange>> {
    let Some(management) = management else {
        let unchecked =
            "policies, routes around the delay, the plugin's exchanges and queues to adopt were not checked";
        check.found(Level::Skip, unchecked, "give --management-url, such as http://localhost:15672");
        return None;
    };
    let exchanges = management.exchanges(None).await.map_err(|error| check.error(Level::Fail, error)).ok()?;
    check.pass(format!("{management:?} answers"));
    Some(exchanges)
}

async fn examine_vhost(
    config: &Config,
    management: Option<&Management>,
    vhost: &Vhost<'_>,
    findings: &mut Vec<Finding>,
) {
    match Inquiry::connect(&config.broker, vhost.name).await {
        Ok(inquiry) => {
            access::permissions(vhost, &inquiry, vhost.check(findings, "permissions")).await;
            ingress::queue(&inquiry.control, vhost.check(findings, "ingress")).await;
            ingress::inlets(vhost, &inquiry, vhost.check(findings, "inlets")).await;
            if config.postgres.is_none() {
                ingress::owner(&inquiry.control, vhost.check(findings, "owner")).await;
            }
            routes::exchanges(vhost, &inquiry, vhost.check(findings, "exchanges")).await;
            adoption::check(vhost, &inquiry, vhost.check(findings, "adoption")).await;
            access::impersonator(vhost, &inquiry, vhost.check(findings, "impersonator")).await;
            inquiry.control.close().await;
        }
        Err(error) => vhost.check(findings, "connection").error(Level::Fail, error),
    }
    if let Some((management, catalog)) = management.zip(vhost.catalog.as_ref()) {
        ingress::policies(vhost, catalog, vhost.check(findings, "policies"));
        routes::bypasses(vhost, catalog, management, vhost.check(findings, "routes")).await;
    }
}
