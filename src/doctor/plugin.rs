//! What is left of the plugin.

use serde_json::Value;

use super::report::word;
use super::{Check, Level};
use crate::amqp::management::{Exchange, Management, ManagementError};
use crate::migrate::{MigrateError, Record};
use crate::topology::names::PLUGIN_TYPE;

pub async fn leftovers(management: &Management, exchanges: &[Exchange], mut check: Check<'_>) {
    let left: Vec<_> = exchanges.iter().filter(|exchange| exchange.kind == PLUGIN_TYPE).collect();
    for exchange in &left {
        let vhost = exchange.vhost.as_deref().unwrap_or_default();
        let text =
            format!("{:?} in vhost {vhost:?} is still the plugin's, so Holdover does not delay it", exchange.name);
        check.found(Level::Warn, text, format!("holdover migrate --vhost={} --dry-run", word(vhost)));
    }
    match Record::all(management).await {
        Ok(records) => records.iter().for_each(|Record { conversion, .. }| {
            let fix = format!("holdover migrate --vhost={}", word(conversion.vhost()));
            check.found(Level::Fail, format!("the migration of {conversion} was interrupted"), fix);
        }),
        // Only an administrator can begin one, or see it.
        Err(MigrateError::Management(ManagementError::Denied { .. })) => {}
        Err(error) => check.error(Level::Fail, error),
    }
    let overview = management.get_with::<Value>(&["overview"], &[("disable_stats", "true")]).await.unwrap_or_default();
    let mut types = overview["exchange_types"].as_array().into_iter().flatten();
    if left.is_empty() && types.any(|kind| kind["name"] == PLUGIN_TYPE) {
        let fix = "once it holds no message on any node, which disabling would delete: \
                   rabbitmq-plugins disable rabbitmq_delayed_message_exchange";
        check.found(Level::Note, "the plugin is enabled, but has no exchange that this user can see", fix);
    }
    check.pass(format!("no exchange has the type {PLUGIN_TYPE}"));
}
