//! What the checks have found.

use std::borrow::Cow;
use std::fmt::Display;

use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    Ok,
    /// Could not be checked.
    Skip,
    /// Nothing is wrong, but there is something to gain.
    Note,
    /// Wrong unless it is meant.
    Warn,
    /// Messages are being lost, refused or held up, or will be.
    Fail,
}

#[derive(Debug, Serialize)]
pub struct Finding {
    pub level: Level,
    pub check: &'static str,
    pub vhost: Option<String>,
    pub text: String,
    pub fix: Option<String>,
}

/// Collects the findings of one check.
pub struct Check<'a> {
    findings: &'a mut Vec<Finding>,
    name: &'static str,
    vhost: Option<&'a str>,
    is_clean: bool,
}

impl<'a> Check<'a> {
    pub fn new(findings: &'a mut Vec<Finding>, name: &'static str, vhost: Option<&'a str>) -> Self {
        Self { findings, name, vhost, is_clean: true }
    }

    pub fn found(&mut self, level: Level, text: impl Display, fix: impl Display) {
        self.add(level, text.to_string(), Some(fix.to_string()));
    }

    /// Holdover's errors give their fix after the last semicolon.
    pub fn error(&mut self, level: Level, error: impl Display) {
        let error = error.to_string();
        match error.rsplit_once("; ") {
            Some((cause, fix)) => self.found(level, cause, fix),
            None => self.found(level, &error, "see the broker's log, and run the doctor again"),
        }
    }

    /// Ends the check with this good news, unless it has found something.
    pub fn pass(mut self, text: impl Display) {
        if self.is_clean {
            self.add(Level::Ok, text.to_string(), None);
        }
    }

    fn add(&mut self, level: Level, text: String, fix: Option<String>) {
        self.is_clean = false;
        self.findings.push(Finding { level, check: self.name, vhost: self.vhost.map(Into::into), text, fix });
    }
}

/// A name as one word of a shell command.
pub fn word(name: &str) -> Cow<'_, str> {
    shlex::Quoter::new().allow_nul(true).quote(name).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_stays_text_in_a_command() {
        assert_eq!(shlex::split(&word("a b'; $(c)")).unwrap(), ["a b'; $(c)"]);
    }
}
