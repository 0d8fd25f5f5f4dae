//! The data folder: who can use it, and what happens when it cannot grow.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use crate::harness::*;

fn files_in(dir: &str) -> Vec<PathBuf> {
    let entries = fs::read_dir(dir).unwrap();
    entries.map(|entry| entry.unwrap().path()).collect()
}

#[tokio::test]
async fn files_are_private_to_their_owner_whatever_the_umask() {
    let mut scene = Scene::with(|settings| settings.after("umask 0")).await;
    scene.assert_delays_work().await;

    let dir = scene.settings.get("data-dir");
    let files = files_in(dir);
    assert!(!files.is_empty());
    for path in files.iter().map(PathBuf::as_path).chain([Path::new(dir)]) {
        let mode = fs::metadata(path).unwrap().permissions().mode();
        assert_eq!(mode & 0o077, 0, "{path:?} has mode {mode:o}");
    }
}

#[tokio::test]
async fn a_second_process_on_one_data_folder_is_refused() {
    let mut scene = Scene::new().await;
    let exit = scene.settings.run_to_exit().await;
    exit.assert(1, &[scene.settings.get("data-dir"), "another"]);
    scene.assert_delays_work().await;
}

#[tokio::test]
async fn a_file_that_is_no_store_is_refused_and_left_as_it_is() {
    let mut scene = Scene::new().await;
    scene.holdover.stop().await;
    let dir = scene.settings.get("data-dir");
    let foreign = "not a store\n".repeat(1000);
    for file in files_in(dir) {
        fs::write(file, &foreign).unwrap();
    }

    scene.settings.run_to_exit().await.assert(1, &[dir]);
    for file in files_in(dir) {
        assert!(fs::read(file).unwrap() == foreign.as_bytes());
    }
}

#[tokio::test]
async fn below_the_free_disk_floor_intake_stops_and_release_goes_on() {
    let mut scene = Scene::new().await;
    scene.client.send(message("stored").delay(2000)).await;
    scene.holdover.wait_for(ACCEPTED, 1).await;
    scene.holdover.stop().await;
    scene.client.send(message("waiting").delay(1)).await;

    let cramped = scene.settings.clone().set("min-free-disk", "1000PiB");
    scene.holdover = cramped.spawn();
    scene.holdover.wait_for(STORE_BLOCKED, 1).await;
    scene.inbox.expect("stored").await;
    scene.holdover.wait_for(PENDING, 0).await;
    assert_eq!(scene.holdover.metric(ACCEPTED).await, 0.0);

    // Had it been acked, the kill would lose it.
    scene.holdover.kill().await;
    scene.start_again().await;
    scene.inbox.expect("waiting").await;
    scene.assert_nothing_more_arrives().await;
}

/// Only Linux can change the limits of another process.
#[cfg(target_os = "linux")]
mod failing_writes {
    use std::collections::HashSet;

    use rustix::process::{Resource, Rlimit, getrlimit, prlimit};

    use super::*;

    const COUNT: usize = 40;

    fn limit_file_size(holdover: &Holdover, bytes: Option<u64>) {
        let inherited = getrlimit(Resource::Fsize);
        let limit = Rlimit { current: bytes.or(inherited.current), ..inherited };
        prlimit(Some(holdover.pid()), Resource::Fsize, limit).unwrap();
    }

    /// Stops the store's file from growing, as a full disk does, and sends more than it can take.
    async fn overfill(scene: &Scene) {
        let files = files_in(scene.settings.get("data-dir"));
        let sizes = files.iter().map(|file| fs::metadata(file).unwrap().len());
        let size = sizes.max().unwrap();
        limit_file_size(&scene.holdover, Some(size));

        let padding = " ".repeat(size as usize / 8);
        let messages = (0..COUNT).map(|number| message(format!("{number}{padding}")).delay(2000));
        scene.client.send_all(messages).await;
        scene.holdover.wait_for_log(&["File too large"]).await;
    }

    async fn assert_the_rest_arrive(scene: &mut Scene, so_far: &[Arrival]) {
        let mut arrived: HashSet<_> = so_far.iter().map(Arrival::number).collect();
        while arrived.len() < COUNT {
            arrived.insert(scene.inbox.next().await.number());
        }
        scene.holdover.wait_for(STORE_BLOCKED, 0).await;
        assert_eq!(scene.holdover.metric(PARKED).await, 0.0);
    }

    /// With SIGXFSZ ignored, the write fails and the process lives.
    async fn scene() -> Scene {
        Scene::with(|settings| settings.after("trap '' XFSZ")).await
    }

    #[tokio::test]
    async fn release_goes_on_and_intake_resumes_by_itself() {
        let mut scene = scene().await;
        scene.client.send(message("stored").delay(3000)).await;
        scene.holdover.wait_for(ACCEPTED, 1).await;
        overfill(&scene).await;
        let so_far = scene.inbox.until("stored").await;
        scene.holdover.wait_for(STORE_BLOCKED, 1).await;

        limit_file_size(&scene.holdover, None);
        assert_the_rest_arrive(&mut scene, &so_far).await;
    }

    #[tokio::test]
    async fn what_was_not_stored_is_not_acked() {
        let mut scene = scene().await;
        overfill(&scene).await;

        scene.holdover.kill().await;
        scene.start_again().await;
        assert_the_rest_arrive(&mut scene, &[]).await;
    }
}
