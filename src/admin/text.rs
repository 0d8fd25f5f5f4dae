//! Bytes that are usually text, in JSON.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Serialize};

/// A string if the bytes are UTF-8, and else `{"base64": "..."}`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(untagged, expecting = r#"expected a string, or {"base64": "..."}"#)]
pub enum Text {
    Plain(String),
    Binary { base64: String },
}

impl Text {
    pub fn new(bytes: &[u8]) -> Self {
        match str::from_utf8(bytes) {
            Ok(text) => Self::Plain(text.into()),
            Err(_) => Self::Binary { base64: BASE64_STANDARD.encode(bytes) },
        }
    }

    /// For the start of something longer, whose last character may be cut in two.
    pub fn start(bytes: &[u8]) -> Self {
        let cut = str::from_utf8(bytes).err().filter(|error| error.error_len().is_none());
        Self::new(&bytes[..cut.map_or(bytes.len(), |error| error.valid_up_to())])
    }

    pub fn into_bytes(self) -> Result<Vec<u8>, base64::DecodeError> {
        match self {
            Self::Plain(text) => Ok(text.into_bytes()),
            Self::Binary { base64 } => BASE64_STANDARD.decode(base64),
        }
    }
}
