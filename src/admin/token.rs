//! The bearer token of the admin API: given, or else generated into the data folder.

use std::fs::{self, DirBuilder, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use clap::Args;
use subtle::ConstantTimeEq;

use crate::text_file;

const FILE_NAME: &str = "token";

#[derive(Args, Clone)]
pub struct TokenFlags {
    /// The admin API's bearer token [default: the one generated into the data folder]
    #[arg(long, value_name = "TOKEN")]
    pub token: Option<String>,

    /// A file with the token, used if --token is not given
    #[arg(long, value_name = "FILE")]
    pub token_file: Option<PathBuf>,
}

#[derive(Debug, thiserror::Error)]
pub enum TokenError {
    #[error("the token in {0} must be one or more visible ASCII characters, with no spaces")]
    Invalid(String),
    #[error("cannot read the token in {path}: {source}; give the sidecar's --data-dir, --token-file or --token")]
    Unreadable { path: PathBuf, source: io::Error },
    #[error("cannot write a token to {path}: {source}; give a writable --data-dir, or --token-file or --token")]
    Unwritable { path: PathBuf, source: io::Error },
}

/// Has no `Debug` or `Display`, so that it cannot reach a log.
#[derive(Clone)]
pub struct Token(String);

impl TokenFlags {
    /// The token that a sidecar with these settings uses.
    pub fn find(&self, data_dir: &Path) -> Result<Token, TokenError> {
        if let Some(token) = &self.token {
            return Token::new(token.clone(), "--token".into());
        }
        let path = self.token_file.clone().unwrap_or_else(|| data_dir.join(FILE_NAME));
        match text_file::read_secret(&path) {
            Ok(token) => Token::new(token, path.display().to_string()),
            Err(source) => Err(TokenError::Unreadable { path, source }),
        }
    }

    pub fn find_or_generate(&self, data_dir: &Path) -> Result<Token, TokenError> {
        let path = data_dir.join(FILE_NAME);
        if self.token.is_none() && self.token_file.is_none() && !path.exists() {
            generate(data_dir, &path).map_err(|source| TokenError::Unwritable { path: path.clone(), source })?;
            tracing::info!(file = %path.display(), "generated a token for the admin API");
        }
        self.find(data_dir)
    }
}

/// Writes under another name first, so that a crash leaves no empty token.
fn generate(data_dir: &Path, path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(data_dir)?;
    let draft = path.with_extension("new");
    let mut file = OpenOptions::new().write(true).create(true).truncate(true).mode(0o600).open(&draft)?;
    writeln!(file, "{:032x}", rand::random::<u128>())?;
    file.sync_all()?;
    fs::rename(draft, path)
}

impl Token {
    fn new(token: String, source: String) -> Result<Self, TokenError> {
        let fits_a_header = !token.is_empty() && token.bytes().all(|byte| byte.is_ascii_graphic());
        if fits_a_header { Ok(Self(token)) } else { Err(TokenError::Invalid(source)) }
    }

    /// Whether an `Authorization` header carries this token. The time taken says nothing of its characters.
    pub fn is_in(&self, authorization: &[u8]) -> bool {
        authorization.split_at_checked("Bearer ".len()).is_some_and(|(scheme, token)| {
            scheme.eq_ignore_ascii_case(b"Bearer ") && token.trim_ascii().ct_eq(self.0.as_bytes()).into()
        })
    }

    pub fn reveal(&self) -> &str {
        &self.0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const UNSET: TokenFlags = TokenFlags { token: None, token_file: None };

    #[test]
    fn a_generated_token_is_kept() {
        let folder = tempfile::tempdir().unwrap();
        assert!(matches!(UNSET.find(folder.path()), Err(TokenError::Unreadable { .. })));
        let first = UNSET.find_or_generate(folder.path()).unwrap();
        assert_eq!(UNSET.find_or_generate(folder.path()).unwrap().reveal(), first.reveal());
    }

    #[test]
    fn a_token_file_may_have_a_byte_order_mark_and_a_line_ending_but_not_be_blank() {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join(FILE_NAME), "\u{feff}abc\r\n").unwrap();
        assert_eq!(UNSET.find(folder.path()).unwrap().reveal(), "abc");
        fs::write(folder.path().join(FILE_NAME), "\n").unwrap();
        assert!(matches!(UNSET.find_or_generate(folder.path()), Err(TokenError::Invalid(_))));
    }

    #[test]
    fn only_the_whole_token_is_accepted() {
        let token = Token("abc".into());
        assert!(token.is_in(b"Bearer abc") && token.is_in(b"bearer abc"));
        for wrong in ["", "abc", "Bearer ", "Bearer ab", "Bearer abcd", "Bearer ABC", "Basic  abc"] {
            assert!(!token.is_in(wrong.as_bytes()), "{wrong}");
        }
    }
}
