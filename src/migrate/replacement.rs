//! What takes the place of one of the plugin's exchanges: the same as the AMQP port would have declared.

use std::fmt;

use lapin::types::{AMQPValue, FieldTable};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::MigrateError;
use crate::amqp::management::{Binding, Exchange, Resource, Table};
use crate::topology::declare;
use crate::topology::inlet::{Beacon, Inlet};
use crate::topology::names::{self, PLUGIN_TYPE, Undelayable};

/// One of the plugin's exchanges, with the bindings that lead from it and into it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Conversion {
    pub exchange: Exchange,
    pub bindings: Vec<Binding>,
}

/// Why an exchange cannot be converted.
#[derive(Debug, thiserror::Error)]
pub enum Obstacle {
    #[error(transparent)]
    Name(#[from] Undelayable),
    #[error("its argument x-delayed-type must be direct, fanout, topic, headers or another plugin's type")]
    NoType,
    #[error("it has no name")]
    NoName,
    #[error("it is internal, so Holdover could not release to it; declare it without `internal`")]
    Internal,
    #[error(
        "the binding from {from:?} to {to:?} has a void or binary argument, which the management API cannot \
         copy; remove it, and bind again after the migration"
    )]
    GarbledBinding { from: String, to: String },
}

/// A part of a definitions file.
#[derive(Debug, Default, Serialize)]
pub(super) struct Definitions {
    pub exchanges: Vec<Exchange>,
    pub queues: Vec<Value>,
    pub bindings: Vec<Binding>,
}

impl Conversion {
    pub fn vhost(&self) -> &str {
        self.exchange.vhost.as_deref().unwrap_or_default()
    }

    /// The type that it routes as.
    pub fn kind(&self) -> Result<&str, Obstacle> {
        let kind = self.exchange.arguments.get("x-delayed-type").and_then(Value::as_str);
        let is_type = |kind: &&str| ["direct", "fanout", "topic", "headers"].contains(kind) || kind.starts_with("x-");
        kind.filter(is_type).filter(|kind| *kind != PLUGIN_TYPE).ok_or(Obstacle::NoType)
    }

    pub(super) fn check(&self) -> Result<(), Obstacle> {
        names::front(&self.exchange.name)?;
        self.kind()?;
        match &self.exchange {
            Exchange { name, .. } if name.is_empty() => Err(Obstacle::NoName),
            Exchange { internal: true, .. } => Err(Obstacle::Internal),
            _ => Ok(()),
        }
    }

    /// Names every obstacle at once.
    pub(super) fn check_all(all: &[Self], check: impl Fn(&Self) -> Result<(), Obstacle>) -> Result<(), MigrateError> {
        let obstacles: Vec<_> = all.iter().filter_map(|it| Some(format!("{it}: {}", check(it).err()?))).collect();
        if obstacles.is_empty() { Ok(()) } else { Err(MigrateError::Obstacles(obstacles)) }
    }

    /// All that there is once it has been converted.
    pub(super) fn replacement(&self) -> Result<Definitions, Obstacle> {
        let mut all = self.scaffold()?;
        all.exchanges.push(Exchange { kind: self.kind()?.into(), ..self.exchange.clone() });
        all.bindings.extend(self.bindings.iter().map(|binding| self.redirected(binding)));
        Ok(all)
    }

    /// What flows through a binding into the exchange is to be delayed, so it goes to the inlet.
    pub(super) fn redirected(&self, binding: &Binding) -> Binding {
        match self.feeds_inlet(binding) {
            true => Binding { destination: Inlet::of(&self.exchange.name).name, ..binding.clone() },
            false => binding.clone(),
        }
    }

    /// The broker follows a binding to oneself only once, while through the inlet it would be an endless loop.
    fn feeds_inlet(&self, binding: &Binding) -> bool {
        let name = &self.exchange.name;
        binding.leads_to_exchange(name) && binding.source != *name && !binding.source.starts_with(names::PREFIX)
    }

    /// Holdover's own part: a closed front, and an inlet if anything is bound to the exchange.
    pub(super) fn scaffold(&self) -> Result<Definitions, Obstacle> {
        let Exchange { vhost, name, durable, .. } = &self.exchange;
        let own = |name: &str, kind: &str| Exchange {
            vhost: vhost.clone(),
            name: name.into(),
            kind: kind.into(),
            durable: true,
            internal: true,
            ..Exchange::default()
        };
        let binding = |source: &str, destination_type, destination: &str, arguments| Binding {
            vhost: vhost.clone(),
            source: source.into(),
            destination: destination.into(),
            destination_type,
            routing_key: String::new(),
            arguments,
        };
        let (front, to_ingress) = (names::front(name)?, one("alternate-exchange", names::INGRESS));
        let mut all = Definitions {
            exchanges: vec![Exchange {
                durable: *durable,
                auto_delete: true,
                arguments: to_ingress,
                ..own(&front, "headers")
            }],
            bindings: vec![binding(&front, Resource::Exchange, name, one("x-match", "any"))],
            queues: Vec::new(),
        };
        if self.bindings.iter().any(|binding| self.feeds_inlet(binding)) {
            let beacon = Beacon::of(name);
            all.exchanges.push(Exchange { internal: false, ..own(names::ROLL_CALL, "fanout") });
            all.queues.push(quorum_queue(vhost.as_deref(), &beacon.queue, as_json(&beacon.arguments)));
            all.bindings.push(binding(names::ROLL_CALL, Resource::Queue, &beacon.queue, Table::new()));
            let Inlet { name, expired } = Inlet::of(name);
            let intake = as_json(&declare::intake_queue_arguments(&expired));
            for (name, arguments) in [(&expired, Table::new()), (&name, intake)] {
                all.exchanges.push(own(name, "fanout"));
                all.queues.push(quorum_queue(vhost.as_deref(), name, arguments));
                all.bindings.push(binding(name, Resource::Queue, name, Table::new()));
            }
        }
        Ok(all)
    }
}

impl fmt::Display for Conversion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}", self.exchange.name)?;
        self.exchange.vhost.iter().try_for_each(|vhost| write!(f, " in vhost {vhost:?}"))
    }
}

/// As [`declare::quorum_queue`] declares it.
fn quorum_queue(vhost: Option<&str>, name: &str, mut arguments: Table) -> Value {
    arguments.insert("x-queue-type".into(), "quorum".into());
    arguments.insert("x-delivery-limit".into(), i32::MAX.into());
    let mut queue = json!({ "name": name, "durable": true, "auto_delete": false, "arguments": arguments });
    if let Some(vhost) = vhost {
        queue["vhost"] = vhost.into();
    }
    queue
}

fn one(name: &str, value: &str) -> Table {
    Table::from_iter([(name.into(), value.into())])
}

/// Holdover's own arguments are all texts, integers or switches.
fn as_json(arguments: &FieldTable) -> Table {
    let convert = |value: &AMQPValue| match value {
        AMQPValue::LongString(text) => text.to_string().into(),
        AMQPValue::LongInt(number) => (*number).into(),
        switch => Value::from(switch.as_bool()),
    };
    arguments.into_iter().map(|(name, value)| (name.to_string(), convert(value))).collect()
}
