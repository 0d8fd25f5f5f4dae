//! What can go wrong with a broker, in words that name the fix.

use std::path::PathBuf;
use std::time::Duration;
use std::{fmt, io};

use crate::codec::Malformed;

/// The reply code and text with which a channel or a connection was closed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Closed {
    pub code: u16,
    pub text: String,
}

impl Closed {
    pub const CONNECTION_FORCED: u16 = 320;
    pub const ACCESS_REFUSED: u16 = 403;
    pub const NOT_FOUND: u16 = 404;
    pub const RESOURCE_LOCKED: u16 = 405;
    pub const PRECONDITION_FAILED: u16 = 406;
    pub const FRAME_ERROR: u16 = 501;
    pub const UNEXPECTED_FRAME: u16 = 505;
    pub const RESOURCE_ERROR: u16 = 506;
    pub const NOT_ALLOWED: u16 = 530;
    pub const INTERNAL_ERROR: u16 = 541;

    /// Written as the broker writes its own: the code's name, a dash and the cause.
    pub fn new(code: u16, cause: impl fmt::Display) -> Self {
        let name = match code {
            Self::CONNECTION_FORCED => "CONNECTION_FORCED",
            Self::ACCESS_REFUSED => "ACCESS_REFUSED",
            Self::NOT_FOUND => "NOT_FOUND",
            Self::PRECONDITION_FAILED => "PRECONDITION_FAILED",
            Self::FRAME_ERROR => "FRAME_ERROR",
            Self::UNEXPECTED_FRAME => "UNEXPECTED_FRAME",
            Self::RESOURCE_ERROR => "RESOURCE_ERROR",
            Self::NOT_ALLOWED => "NOT_ALLOWED",
            _ => "INTERNAL_ERROR",
        };
        Self { code, text: format!("{name} - {cause}") }
    }

    fn advice(&self) -> &'static str {
        match self.code {
            Self::ACCESS_REFUSED if self.text.contains("Login was refused") => {
                "; check the user name and password in --amqp-url or --amqp-password-file \
                 (the user guest can log in only from the broker's own host)"
            }
            Self::NOT_ALLOWED if self.text.contains("not found") => {
                "; create the vhost with `rabbitmqctl add_vhost`, or correct the path of --amqp-url"
            }
            Self::ACCESS_REFUSED | Self::NOT_ALLOWED if self.text.contains("refused for user") => {
                "; with `rabbitmqctl set_permissions`, give Holdover's user configure, write and read \
                 permission on '^holdover\\.', and write permission on each delayed exchange"
            }
            _ => "",
        }
    }
}

impl fmt::Display for Closed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.code, self.text)
    }
}

#[derive(Debug, thiserror::Error)]
pub enum BrokerError {
    #[error("cannot reach the broker at {address}: {source}; check that it runs, and --amqp-url")]
    Unreachable { address: String, source: io::Error },
    #[error(
        "TLS with the broker at {address} failed: {source}; check --amqp-ca-file, --amqp-cert-file and the host name"
    )]
    Tls { address: String, source: io::Error },
    #[error("cannot read the password file {path}: {source}")]
    Password { path: PathBuf, source: io::Error },
    #[error("the broker answered {0}{advice}", advice = .0.advice())]
    Refused(Closed),
    #[error("the broker closed the connection with {0}{advice}", advice = .0.advice())]
    Disconnected(Closed),
    #[error("the broker has not answered for {}", humantime::format_duration(*.0))]
    Silent(Duration),
    #[error("the connection to the broker was lost: {0}")]
    Io(#[from] io::Error),
    #[error("the peer does not speak AMQP 0-9-1 ({0}); check the port and the scheme (amqp or amqps) of --amqp-url")]
    Protocol(#[from] Malformed),
    #[error("the connection to the broker failed: {0}")]
    Client(lapin::Error),
}

impl BrokerError {
    /// What the broker said, if it refused a request or closed the connection.
    pub fn closed(&self) -> Option<&Closed> {
        match self {
            Self::Refused(closed) | Self::Disconnected(closed) => Some(closed),
            _ => None,
        }
    }

    pub fn has_code(&self, code: u16) -> bool {
        self.closed().is_some_and(|closed| closed.code == code)
    }
}

impl From<lapin::Error> for BrokerError {
    fn from(error: lapin::Error) -> Self {
        use amq_protocol::protocol::AMQPErrorKind;
        let lapin::ErrorKind::ProtocolError(cause) = error.kind() else { return Self::Client(error) };
        let closed = Closed { code: cause.get_id(), text: cause.get_message().to_string() };
        match cause.kind() {
            AMQPErrorKind::Soft(_) => Self::Refused(closed),
            AMQPErrorKind::Hard(_) => Self::Disconnected(closed),
        }
    }
}
