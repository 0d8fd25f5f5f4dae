//! One folder and one process group for all that the tests create, gone when the test process is.

use std::ffi::OsStr;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU32, Ordering};

pub const BROKER_SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/broker");

/// Statics are never dropped, and a killed process drops nothing. But its pipes do close, which
/// this script waits for. `kill 0` reaches its own process group, which is the sandbox's.
const JANITOR: &str = r#"
    read -r _
    trap '' TERM
    kill -TERM 0
    for broker in "$1"/broker-*; do "$0" kill "$broker"; done
    for server in "$1"/postgres-*; do "${0%/*}/postgres" remove "$server"; done
    rm -rf "$1"
    kill -KILL 0
"#;

struct Sandbox {
    root: PathBuf,
    janitor: Child,
}

static SANDBOX: LazyLock<Sandbox> = LazyLock::new(|| {
    let root = tempfile::Builder::new().prefix("holdover-test.").tempdir();
    let root = root.unwrap().keep();
    let janitor = Command::new("bash")
        .args(["-c", JANITOR, BROKER_SCRIPT])
        .arg(&root)
        .process_group(0)
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .spawn()
        .expect("bash");
    Sandbox { root, janitor }
});

/// A command that cannot outlive the tests, and ignores the developer's own Holdover settings.
pub fn command(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    command.process_group(SANDBOX.janitor.id().try_into().unwrap()).current_dir(&SANDBOX.root).stdin(Stdio::null());
    for (name, _) in std::env::vars_os() {
        if name.to_string_lossy().starts_with("HOLDOVER_") {
            command.env_remove(name);
        }
    }
    command
}

pub fn unique_name(prefix: &str) -> String {
    static NEXT: AtomicU32 = AtomicU32::new(0);
    format!("{prefix}-{}", NEXT.fetch_add(1, Ordering::Relaxed))
}

/// A path at which nothing exists yet.
pub fn scratch_path(prefix: &str) -> String {
    format!("{}/{}", SANDBOX.root.display(), unique_name(prefix))
}

pub fn scratch_file(contents: impl AsRef<[u8]>) -> String {
    let path = scratch_path("file");
    std::fs::write(&path, contents).unwrap();
    path
}
