//! An exchange's settings and bindings, kept on the broker while it is being replaced.
//!
//! They are a global runtime parameter, so a run from any machine can finish what another began.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{Conversion, MigrateError};
use crate::amqp::management::{Management, ManagementError};

const PREFIX: &str = "holdover.migrating.";
const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
pub struct Record {
    version: u32,
    pub conversion: Conversion,
}

impl Record {
    /// Also the name of the exchange that keeps auto-delete neighbours alive meanwhile.
    pub(super) fn name(conversion: &Conversion) -> String {
        let identity = json!([conversion.vhost(), conversion.exchange.name]).to_string();
        format!("{PREFIX}{:08x}", crc32fast::hash(identity.as_bytes()))
    }

    pub async fn all(management: &Management) -> Result<Vec<Record>, MigrateError> {
        #[derive(Deserialize)]
        struct Parameter {
            name: String,
            value: Value,
        }
        let parameters: Vec<Parameter> = management.get(&["global-parameters"]).await?;
        let read = |Parameter { name, value }| {
            let record = serde_json::from_str::<Record>(value.as_str().unwrap_or_default()).ok();
            record.filter(|record| record.version == VERSION).ok_or(MigrateError::UnknownRecord(name))
        };
        parameters.into_iter().filter(|parameter| parameter.name.starts_with(PREFIX)).map(read).collect()
    }

    pub(super) async fn save(management: &Management, conversion: &Conversion) -> Result<(), ManagementError> {
        // As a string, which the broker hands back exactly as it got it.
        let value = json!(Record { version: VERSION, conversion: conversion.clone() }).to_string();
        management.put(&["global-parameters", &Self::name(conversion)], &json!({ "value": value })).await
    }

    pub(super) async fn remove(management: &Management, conversion: &Conversion) -> Result<(), ManagementError> {
        management.delete(&["global-parameters", &Self::name(conversion)]).await
    }
}
