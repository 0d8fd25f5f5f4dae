//! Converting the exchanges in a definitions file. All else in it keeps its value.

use std::collections::{HashMap, HashSet};
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;

use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::{Conversion, MigrateError, Scope};
use crate::amqp::management::{Binding, Exchange, Resource, Table};
use crate::topology::names::PLUGIN_TYPE;

const MAX_BYTES: u64 = 128 << 20;

pub struct Rewritten {
    pub text: String,
    pub conversions: Vec<Conversion>,
}

pub fn rewrite(path: &Path, scope: &Scope) -> Result<Rewritten, MigrateError> {
    let invalid = |problem| MigrateError::File { path: path.into(), problem };
    let mut document = read(path).map_err(invalid)?;
    let conversions = find(&document, scope).map_err(invalid)?;
    Conversion::check_all(&conversions, Conversion::check)?;
    apply(&mut document, &conversions);
    Ok(Rewritten { text: format!("{:#}\n", Value::Object(document)), conversions })
}

/// Replaces `path` at once or not at all. It gets the permissions of `like`, since definitions hold password hashes.
pub fn write(path: &Path, text: &str, like: &Path) -> Result<(), MigrateError> {
    let partial = path.with_added_extension(format!("{}.partial", std::process::id()));
    let written = File::create_new(&partial).and_then(|mut file| {
        file.set_permissions(fs::metadata(like)?.permissions())?;
        file.write_all(text.as_bytes())?;
        file.sync_all()?;
        fs::rename(&partial, path)
    });
    written.map_err(|error| {
        let _ = fs::remove_file(&partial);
        MigrateError::File { path: path.into(), problem: format!("cannot write it: {error}") }
    })
}

fn read(path: &Path) -> Result<Table, String> {
    if fs::metadata(path).is_ok_and(|file| file.len() > MAX_BYTES) {
        return Err("it is larger than 128 MiB; export and convert one vhost at a time".into());
    }
    let text = crate::text_file::read(path).map_err(|error| match error.kind() {
        io::ErrorKind::InvalidData => "it is not UTF-8, which RabbitMQ also needs; save it as that".into(),
        _ => format!("cannot read it: {error}"),
    })?;
    let document: Table = serde_json::from_str(&text).map_err(|error| format!("it is not a JSON object: {error}"))?;
    let sections = ["exchanges", "queues", "bindings", "vhosts", "users", "policies", "parameters"];
    match sections.iter().any(|section| document.contains_key(*section)) {
        true => Ok(document),
        false => Err("it has no \"exchanges\"; expected what `rabbitmqctl export_definitions` writes".into()),
    }
}

fn section<'a>(document: &'a Table, name: &str) -> Result<&'a [Value], String> {
    document.get(name).map_or(Ok(&[]), |list| Ok(list.as_array().ok_or(format!("{name:?} is not a list"))?))
}

fn parse<T: DeserializeOwned>(name: &str, (index, item): (usize, &Value)) -> Result<T, String> {
    T::deserialize(item).map_err(|error| format!("entry {} of {name:?}: {error}", index + 1))
}

fn find(document: &Table, scope: &Scope) -> Result<Vec<Conversion>, String> {
    section(document, "queues")?;
    let mut conversions = Vec::new();
    let mut by_name = HashMap::new();
    for entry in section(document, "exchanges")?.iter().enumerate() {
        // Of the others, only a type that cannot be read matters: it might have been the plugin's.
        if entry.1["type"].as_str().is_some_and(|kind| kind != PLUGIN_TYPE) {
            continue;
        }
        let exchange: Exchange = parse("exchanges", entry)?;
        if scope.has(&exchange) {
            by_name.insert((exchange.vhost.clone(), exchange.name.clone()), conversions.len());
            conversions.push(Conversion { exchange, bindings: Vec::new() });
        }
    }
    for entry in section(document, "bindings")?.iter().enumerate() {
        let binding: Binding = parse("bindings", entry)?;
        let is_inward = binding.destination_type == Resource::Exchange && binding.destination != binding.source;
        for end in [Some(&binding.source), is_inward.then_some(&binding.destination)].into_iter().flatten() {
            if let Some(index) = by_name.get(&(binding.vhost.clone(), end.clone())) {
                conversions[*index].bindings.push(binding.clone());
            }
        }
    }
    Ok(conversions)
}

/// Changes entries where they stand, and adds Holdover's own at the end of each list.
fn apply(document: &mut Table, conversions: &[Conversion]) {
    let identity = |vhost: &Value, name: &Value| json!([vhost, name]).to_string();
    let by_name: HashMap<_, _> = conversions
        .iter()
        .map(|conversion| (identity(&json!(conversion.exchange.vhost), &json!(conversion.exchange.name)), conversion))
        .collect();
    for entry in entries(document, "exchanges") {
        let conversion = by_name.get(&identity(&entry["vhost"], &entry["name"]));
        if let Some(Ok(kind)) = conversion.map(|conversion| conversion.kind()) {
            entry["type"] = kind.into();
        }
    }
    for entry in entries(document, "bindings") {
        let conversion = by_name.get(&identity(&entry["vhost"], &entry["destination"]));
        let binding = serde_json::from_value::<Binding>(entry.clone()).ok();
        if let Some((conversion, binding)) = conversion.zip(binding) {
            entry["destination"] = conversion.redirected(&binding).destination.into();
        }
    }
    let scaffolds: Vec<_> =
        conversions.iter().filter_map(|conversion| Some(json!(conversion.scaffold().ok()?))).collect();
    for name in ["exchanges", "queues", "bindings"] {
        let identity = |entry: &Value| {
            json!(["vhost", "name", "source", "destination", "destination_type"].map(|key| &entry[key])).to_string()
        };
        let mut known: HashSet<_> = entries(document, name).map(|entry| identity(entry)).collect();
        let added = scaffolds.iter().filter_map(|scaffold| scaffold[name].as_array()).flatten();
        for entry in added.filter(|entry| known.insert(identity(entry))) {
            if let Value::Array(list) = document.entry(name).or_insert(json!([])) {
                list.push(entry.clone());
            }
        }
    }
}

fn entries<'a>(document: &'a mut Table, name: &str) -> impl Iterator<Item = &'a mut Value> {
    document.get_mut(name).and_then(Value::as_array_mut).into_iter().flatten().filter(|entry| entry.is_object())
}
