//! Fills in the flags that a command line leaves out: from `HOLDOVER_*` variables, and then from the config file.
//!
//! Both become more flags, so that each setting is parsed and checked in one place.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use clap::parser::ValueSource;
use clap::{Arg, ArgAction, Command};
use serde::Deserialize;

use super::ConfigError;
use crate::topology::{ExchangeSettings, Plan, QueueSettings};

/// Flags of other commands that are settings. The rest, such as what to cancel, must be typed each time.
const CLIENT_SETTINGS: [&str; 3] = ["url", "vhost", "output"];

/// The parts of the config file that no flag stands for.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Tables {
    pub vhost: BTreeMap<String, Plan>,
    /// Of the default vhost.
    pub exchange: BTreeMap<String, ExchangeSettings>,
    /// Of the default vhost.
    pub queue: BTreeMap<String, QueueSettings>,
    #[serde(flatten)]
    flags: toml::Table,
}

/// Returns `arguments` with the further flags added.
pub fn layer(
    root: &Command,
    mut arguments: Vec<OsString>,
    environment: impl Fn(&str) -> Option<String>,
) -> Result<(Vec<OsString>, Tables), ConfigError> {
    let Ok(matches) = root.clone().ignore_errors(true).try_get_matches_from(&arguments) else {
        return Ok((arguments, Tables::default()));
    };
    let (mut command, mut matches) = (root, &matches);
    while let Some((inner, inner_matches)) =
        matches.subcommand().and_then(|(name, inner)| Some((command.find_subcommand(name)?, inner)))
    {
        (command, matches) = (inner, inner_matches);
    }
    let run_flags =
        || root.find_subcommand("run").into_iter().flat_map(Command::get_arguments).map(|flag| flag.get_id().as_str());
    let is_setting = |name: &str| CLIENT_SETTINGS.contains(&name) || run_flags().any(|flag| flag == name);
    let variable = |name: &str| environment(&variable_name(name)).filter(|value| !value.is_empty());

    let path = matches.get_one::<PathBuf>("config").cloned().or_else(|| variable("config").map(Into::into));
    let mut tables = path.as_deref().map(|path| read(path, is_setting)).transpose()?.unwrap_or_default();

    let mut further = Vec::new();
    for flag in command.get_arguments() {
        let name = flag.get_id().as_str();
        // A vhost that was set for the admin commands would silently leave the others unconverted.
        let must_be_typed = !is_setting(name) || (command.get_name(), name) == ("migrate", "vhost");
        if must_be_typed || matches.value_source(name) == Some(ValueSource::CommandLine) {
            continue;
        }
        let is_list = matches!(flag.get_action(), ArgAction::Append);
        let (source, values) = match (variable(name), tables.flags.remove(name).zip(path.as_ref())) {
            (Some(text), _) => (variable_name(name), Ok(split(text, is_list))),
            (None, Some((value, path))) => (format!("{name} in {}", path.display()), texts(value, is_list)),
            (None, None) => continue,
        };
        let invalid = |problem| ConfigError::Invalid { setting: source.clone(), problem };
        for value in values.map_err(invalid)? {
            further.push(as_argument(flag, &value).map_err(invalid)?);
        }
    }
    let end = arguments.iter().position(|argument| argument == "--").unwrap_or(arguments.len());
    arguments.splice(end..end, further);
    Ok((arguments, tables))
}

fn read(path: &Path, is_setting: impl Fn(&str) -> bool) -> Result<Tables, ConfigError> {
    let text = crate::text_file::read(path).map_err(|source| ConfigError::Unreadable { path: path.into(), source })?;
    let invalid = |problem| ConfigError::File { path: path.into(), problem };
    // toml's own report quotes the line, which may hold a password.
    let tables: Tables = toml::from_str(&text).map_err(|error| {
        let line =
            error.span().map_or(0, |span| text.bytes().take(span.start).filter(|byte| *byte == b'\n').count()) + 1;
        invalid(format!("line {line}: {}", error.message()))
    })?;
    match tables.flags.keys().find(|key| !is_setting(key)) {
        Some(key) => {
            Err(invalid(format!("unknown key {key:?}; keys are the flags of `holdover run`, with _ in place of -")))
        }
        None => Ok(tables),
    }
}

fn variable_name(setting: &str) -> String {
    format!("HOLDOVER_{}", setting.to_uppercase())
}

/// The values of a variable.
fn split(text: String, is_list: bool) -> Vec<String> {
    if is_list { text.split(',').map(|item| item.trim().into()).collect() } else { vec![text] }
}

/// The values of a key of the file.
fn texts(value: toml::Value, is_list: bool) -> Result<Vec<String>, String> {
    let expected = if is_list { "expected a string, or a list of strings" } else { "expected a single value" };
    let text = |value| match value {
        toml::Value::String(text) => Ok(text),
        toml::Value::Array(_) | toml::Value::Table(_) => Err(expected.to_owned()),
        other => Ok(other.to_string()),
    };
    match value {
        toml::Value::Array(items) if is_list => items.into_iter().map(text).collect(),
        single => Ok(vec![text(single)?]),
    }
}

/// Checks a value on its own, so that an error can say where it came from.
fn as_argument(flag: &Arg, value: &str) -> Result<OsString, String> {
    let argument = format!("--{}={value}", flag.get_long().unwrap_or_default());
    let alone = Arg::new("value").value_parser(flag.get_value_parser().clone());
    match Command::new("").arg(alone).try_get_matches_from(["", "--", value]) {
        Ok(_) => Ok(argument.into()),
        Err(error) => Err(match std::error::Error::source(&error) {
            Some(cause) => format!("{value:?}: {cause}"),
            None => format!("{value:?}; see `holdover run --help`"),
        }),
    }
}
