//! Whether the store has room.

use bytesize::ByteSize;
use rustix::fs::{Access, access, statvfs};

use super::{Check, Level};
use crate::config::RunFlags;

pub fn check(flags: &RunFlags, mut check: Check<'_>) {
    let (wanted, floor) = (flags.data_dir.display(), flags.min_free_disk);
    // The folder is made at the first start.
    let folder = flags.data_dir.ancestors().find(|folder| folder.exists()).unwrap_or(".".as_ref());
    let usable = access(folder.join("."), Access::WRITE_OK | Access::EXEC_OK).and_then(|()| statvfs(folder));
    let disk = match usable {
        Ok(disk) => disk,
        Err(error) => {
            let fix = "run the doctor as Holdover's own system user, and give that a folder with --data-dir";
            return check.found(Level::Fail, format!("cannot write to {wanted}: {error}"), fix);
        }
    };
    let free = ByteSize(disk.f_bavail.saturating_mul(disk.f_frsize));
    let state = format!("{free} is free for {wanted}, and Holdover takes no messages below {floor}");
    let fix = "free or add space, move --data-dir, or lower --min-free-disk";
    if free < floor {
        check.found(Level::Fail, &state, fix);
    } else if free.0 / 2 < floor.0 {
        check.found(Level::Warn, &state, fix);
    }
    check.pass(state);
}
