//! Text files that people write: settings and secrets.

use std::path::Path;
use std::{fs, io};

/// The file's text, without the byte order mark that some editors add.
pub fn read(path: &Path) -> io::Result<String> {
    Ok(fs::read_to_string(path)?.trim_start_matches('\u{feff}').to_owned())
}

/// A password or a token, without the line ending after it.
pub fn read_secret(path: &Path) -> io::Result<String> {
    Ok(read(path)?.trim_end_matches(['\r', '\n']).to_owned())
}
