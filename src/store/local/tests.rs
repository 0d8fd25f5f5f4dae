use std::fs;
use std::os::unix::fs::MetadataExt;

use proptest::prelude::*;
use tempfile::TempDir;

use super::*;
use crate::clock::{Millis, Now};
use crate::message::{Fields, Ids, ParkReason};
use crate::store::tests::{self as shared, Fixture, claim};
use crate::store::{Fate, State};

const TINY: Sizes = Sizes { overlay: 16 << 10, bucket: 2 << 10, lookahead: 2 << 10 };

struct Folder(TempDir, Sizes);

impl Folder {
    fn new(sizes: Sizes) -> Self {
        Self(TempDir::new().unwrap(), sizes)
    }

    fn try_open(&self) -> Result<LocalStore> {
        LocalStore::open(Settings { folder: self.0.path().into(), min_free_disk: 0, sizes: self.1 }, Arc::default())
    }

    /// Opens the store once the threads of a dropped one have ended.
    fn open_when_free(&self) -> Result<LocalStore> {
        if let Ok(journal) = fs::File::open(self.path("journal.0")) {
            journal.lock().unwrap();
        }
        self.try_open()
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// Changes the byte at `offset` from the start of `text`, wherever a file has that text.
    fn damage(&self, name: &str, text: &[u8], offset: isize) {
        let mut bytes = fs::read(self.path(name)).unwrap();
        let places: Vec<_> = (0..bytes.len()).filter(|&at| bytes[at..].starts_with(text)).collect();
        assert!(!places.is_empty());
        places.into_iter().for_each(|at| bytes[at.wrapping_add_signed(offset)] ^= 0x55);
        fs::write(self.path(name), bytes).unwrap();
    }
}

impl Fixture for Folder {
    async fn open(&self) -> Arc<dyn Store> {
        Arc::new(self.open_when_free().unwrap())
    }
}

fn message(due: Millis, body: &[u8]) -> Message {
    let id = Ids::new(rand::random()).next(due, Now(0));
    Message::new(Fields { id, due, vhost: "a", exchange: "x", body, ..Fields::EMPTY })
}

async fn bodies(store: &dyn Store) -> Vec<Vec<u8>> {
    let listed = store.list(&Selector::default(), Position::FIRST, 100, 100).await.unwrap();
    listed.iter().map(|listed| listed.message.fields().body.to_vec()).collect()
}

proptest! {
    #![proptest_config(crate::seeded(64))]

    #[test]
    fn the_store_agrees_with_a_simple_model(steps in shared::steps()) {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
        runtime.block_on(shared::agrees_with_the_model(&Folder::new(TINY), steps));
    }
}

#[tokio::test]
async fn a_cancel_wins_until_the_seal() {
    shared::a_cancel_wins_until_the_seal(&*Folder::new(TINY).open().await).await;
}

#[tokio::test]
async fn a_damaged_record_is_set_aside_and_the_others_go_out() {
    // The first offset is in the body, and the second in the head of the bucket's entry.
    for offset in [0, -60] {
        let folder = Folder::new(TINY);
        let store = folder.open().await;
        let good = [message(1, b"first"), message(3, b"last")];
        store.write(vec![good[0].clone().into(), message(2, b"rotten").into(), good[1].clone().into()]).await.unwrap();
        store.close().await.unwrap();
        folder.damage("holdover.redb", b"rotten", offset);

        let store = folder.open().await;
        assert_eq!(claim(&*store.schedule("a").await.unwrap(), 9, 2).await, good);
        let parked = Selector { state: Some(State::Parked), ..Selector::default() };
        let [found] = &store.list(&parked, Position::FIRST, 9, 999).await.unwrap()[..] else { panic!("not parked") };
        assert_eq!(found.message.fields().parked.unwrap().reason, ParkReason::Damaged);
        assert!(found.message.fields().body.ends_with(b"otten"));
    }
}

#[tokio::test]
async fn a_torn_commit_is_dropped_whole_and_what_lies_behind_it_stays_dead() {
    let folder = Folder::new(TINY);
    let store = folder.open().await;
    for body in [b"kept", b"torn", b"late"] {
        store.write(vec![message(1, body).into()]).await.unwrap();
    }
    drop(store);
    drop(folder.open().await);
    folder.damage("journal.1", b"torn", 0);

    let store = folder.open().await;
    store.write(vec![message(2, b"next").into()]).await.unwrap();
    drop(store);
    assert_eq!(bodies(&*folder.open().await).await, [b"kept", b"next"]);
}

#[tokio::test]
async fn the_file_levels_off_over_fill_and_drain() {
    let folder = Folder::new(Sizes { overlay: 256 << 10, bucket: 64 << 10, lookahead: 64 << 10 });
    let store = folder.open().await;
    let schedule = store.schedule("a").await.unwrap();
    let mut sizes = Vec::new();
    for round in 0..10 {
        for batch in 0..20 {
            let operations =
                (0..200).map(|n| message(round * 10_000 + (n * 20 + batch) * 7919 % 4000, &[0; 1000]).into());
            store.write(operations.collect()).await.unwrap();
        }
        sizes.push(fs::metadata(folder.path("holdover.redb")).unwrap().blocks());
        let claimed = claim(&*schedule, Millis::MAX, 4000).await;
        schedule.settle(claimed.into_iter().map(|message| (message, Fate::Released)).collect());
    }
    assert!(sizes[9] <= 2 * sizes[2], "{sizes:?}");
    assert_eq!(store.backlogs().await.unwrap(), []);
}

#[tokio::test]
async fn a_second_opener_is_told_that_the_folder_is_in_use() {
    let folder = Folder::new(TINY);
    let _first = folder.open().await;
    assert!(matches!(folder.try_open(), Err(StoreError::InUse(_))));
}

#[tokio::test]
async fn a_newer_format_is_refused() {
    let folder = Folder::new(TINY);
    folder.open().await.close().await.unwrap();
    let database = redb::Database::open(folder.path("holdover.redb")).unwrap();
    let transaction = database.begin_write().unwrap();
    transaction.open_table(redb::TableDefinition::<&str, u64>::new("meta")).unwrap().insert("format", 99).unwrap();
    transaction.commit().unwrap();
    drop(database);
    assert!(matches!(folder.open_when_free(), Err(StoreError::NewerFormat { found: 99, .. })));
}

#[tokio::test]
async fn the_journal_is_needed_after_a_crash_but_not_after_a_clean_stop() {
    for cleanly in [true, false] {
        let folder = Folder::new(TINY);
        let store = folder.open().await;
        store.write(vec![message(1, b"kept").into()]).await.unwrap();
        if cleanly {
            store.close().await.unwrap();
        }
        drop(store);
        fs::remove_file(folder.path("journal.1")).unwrap();
        match folder.open_when_free() {
            Ok(store) => assert_eq!((cleanly, bodies(&store).await), (true, vec![b"kept".to_vec()])),
            Err(error) => assert!(!cleanly && matches!(error, StoreError::MissingFile(_)), "{error}"),
        }
    }
}
