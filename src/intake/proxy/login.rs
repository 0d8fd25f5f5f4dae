//! Keeps remote clients from logging in as a loopback-only user. The broker sees Holdover's address, not theirs.

use crate::message::table::Table;

/// The mechanisms in which the user's name can be read.
pub const READABLE: [&[u8]; 2] = [b"PLAIN", b"AMQPLAIN"];

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum LoginError {
    #[error("user '{0}' can only connect via localhost (see Holdover's --loopback-users)")]
    LoopbackOnly(String),
    #[error("from another host, Holdover takes only a well-formed PLAIN or AMQPLAIN login")]
    Unreadable,
}

pub fn check_remote(mechanism: &[u8], response: &[u8], loopback_users: &[String]) -> Result<(), LoginError> {
    // Every name that the broker might take for the user's.
    let names = match mechanism {
        b"PLAIN" => match response.split(|byte| *byte == 0).collect::<Vec<_>>()[..] {
            [acting_as, user, _password] => vec![acting_as, user],
            _ => Vec::new(),
        },
        b"AMQPLAIN" => {
            let entries = Table::parse(response).unwrap_or_default().entries();
            entries.filter(|entry| entry.name == b"LOGIN").map(|entry| entry.value.data).collect()
        }
        _ => Vec::new(),
    };
    match loopback_users.iter().find(|user| *user != "none" && names.contains(&user.as_bytes())) {
        Some(user) => Err(LoginError::LoopbackOnly(user.clone())),
        None if names.is_empty() => Err(LoginError::Unreadable),
        None => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::message::table::{self, Entry, Value};

    #[test]
    fn a_loopback_user_is_found_in_every_form_of_login() {
        let check = |mechanism: &str, response: &[u8]| check_remote(mechanism.as_bytes(), response, &["guest".into()]);
        let logins =
            |names: &[&'static str]| table::encode(names.iter().map(|name| Entry::new("LOGIN", Value::text(*name))));
        let barred = || Err(LoginError::LoopbackOnly("guest".into()));
        assert_eq!(check("PLAIN", b"\0app\0guest"), Ok(()));
        assert_eq!(check("AMQPLAIN", &logins(&["app"])), Ok(()));
        assert_eq!(check("PLAIN", b"\0guest\0guest"), barred());
        assert_eq!(check("PLAIN", b"guest\0app\0secret"), barred());
        assert_eq!(check("AMQPLAIN", &logins(&["app", "guest"])), barred());
        assert_eq!(check("PLAIN", b"\0guest\0guest\0"), Err(LoginError::Unreadable));
        assert_eq!(check("ANONYMOUS", b""), Err(LoginError::Unreadable));
    }
}
