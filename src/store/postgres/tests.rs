use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::sync::LazyLock;

use futures_util::future::join_all;
use proptest::prelude::*;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::{sleep, timeout};

use super::connection::Commits;
use super::*;
use crate::clock::{Millis, Now};
use crate::message::{Action, Fields, Ids, ParkReason};
use crate::status::Health;
use crate::store::tests::{self as shared, Fixture, claim};
use crate::store::{Budget, Fate, Siding, State};

const PATIENCE: Duration = Duration::from_secs(60);
const ALL: Budget = Budget { messages: 1000, bytes: 1 << 20 };

/// One server for all tests, and its URL. It goes when this process does, and so closes the pipe.
static SERVER: LazyLock<(Child, String)> = LazyLock::new(|| {
    let script = r#"dir=$(mktemp -d); trap '' INT; "$0" start "$dir" && read -r _; "$0" remove "$dir""#;
    let mut command = Command::new("bash");
    command.args(["-c", script, concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/postgres")]);
    command.env("POSTGRES_CONF", "synchronous_commit = off\nmax_connections = 200");
    let (mut child, mut url) = (command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap(), String::new());
    BufReader::new(child.stdout.take().unwrap()).read_line(&mut url).unwrap();
    (child, url.trim().strip_suffix("/postgres").expect("scripts/postgres prints a URL").into())
});

struct TestDatabase(Address);

impl TestDatabase {
    fn named(name: &str) -> Self {
        static TLS: LazyLock<Arc<rustls::ClientConfig>> =
            LazyLock::new(|| crate::amqp::tls::client_config(None, None).unwrap());
        Self(Address { url: Url::Given(format!("{}/{name}", SERVER.1)), tls: TLS.clone(), needs_tls: false })
    }

    async fn new() -> Self {
        let name = format!("test_{:x}", rand::random::<u64>());
        Self::named("postgres").run(&format!("CREATE DATABASE {name}")).await;
        Self::named(&name)
    }

    async fn connect(&self) -> Connection {
        Connection::open(&self.0, 0, "test", Commits::Durable).await.unwrap()
    }

    async fn run(&self, sql: &str) {
        self.connect().await.script(sql).await.unwrap();
    }

    async fn try_open(&self) -> Result<PostgresStore> {
        PostgresStore::open(self.0.clone(), Arc::default(), Health::default().check("", "store")).await
    }

    async fn store(&self) -> PostgresStore {
        let store = self.try_open().await.unwrap();
        assert_eq!(*store.blocked().borrow(), None);
        store
    }
}

impl Fixture for TestDatabase {
    async fn open(&self) -> Arc<dyn Store> {
        Arc::new(self.store().await)
    }
}

fn message(due: Millis, key: Option<&[u8]>) -> Message {
    let id = Ids::new(rand::random()).next(due, Now(0));
    Message::new(Fields { id, due, vhost: "a", exchange: "x", key, body: b"body", ..Fields::EMPTY })
}

fn of_size(due: Millis, bytes: usize) -> Message {
    Message::new(Fields { body: &vec![0; bytes], ..message(due, None).fields() })
}

async fn write(store: &dyn Store, messages: &[Message]) {
    store.write(messages.iter().cloned().map(Into::into).collect()).await.unwrap();
}

async fn stored(store: &dyn Store) -> Vec<Message> {
    let listed = store.list(&Selector::default(), Position::FIRST, 10_000, usize::MAX).await.unwrap();
    listed.into_iter().map(|listed| listed.message).collect()
}

async fn eventually(mut is_so: impl AsyncFnMut() -> bool) {
    let wait = async {
        while !is_so().await {
            sleep(Duration::from_millis(20)).await;
        }
    };
    timeout(PATIENCE, wait).await.expect("it happens");
}

/// As if the process were frozen: its claims stay in hand, and its lease runs out.
async fn freeze(database: &TestDatabase, store: &PostgresStore) {
    store.tasks.lock().unwrap().abort_all();
    let name = &store.database.name;
    database.run(&format!("UPDATE leases SET expires = now() WHERE sidecar = '{name}'")).await;
}

proptest! {
    #![proptest_config(crate::seeded(12))]

    #[test]
    fn the_store_agrees_with_a_simple_model(steps in shared::steps()) {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        runtime.block_on(async { shared::agrees_with_the_model(&TestDatabase::new().await, steps).await });
    }
}

#[tokio::test]
async fn a_cancel_wins_until_the_seal() {
    shared::a_cancel_wins_until_the_seal(&TestDatabase::new().await.store().await).await;
}

#[tokio::test]
async fn sidecars_that_start_together_share_one_schema_and_each_message_once() {
    let database = TestDatabase::new().await;
    let stores = join_all([(); 3].map(|()| database.store())).await;
    let messages: Vec<_> = (1..=600).map(|due| message(due, None)).collect();
    write(&stores[0], &messages).await;

    let claims = stores.iter().map(async |store| claim(&*store.schedule("a").await.unwrap(), 600, 0).await);
    let mut claimed = join_all(claims).await.concat();
    claimed.sort_by_key(Message::position);
    assert_eq!(claimed, messages);
}

#[tokio::test]
async fn a_claim_that_is_full_in_bytes_locks_no_further() {
    let database = TestDatabase::new().await;
    let store = database.store().await;
    let messages: Vec<_> = (1..=100).map(|due| of_size(due, 1000)).collect();
    write(&store, &messages).await;
    let budget = Budget { bytes: 2 * messages[0].size() + 1, ..ALL };
    assert_eq!(store.schedule("a").await.unwrap().claim_due(100, budget).await.unwrap(), messages[..3]);
    let were_locked = "SELECT FROM messages WHERE holder = 0 AND xmax::text <> '0'";
    assert!(database.connect().await.execute(were_locked, &[]).await.unwrap() <= 1);
}

#[tokio::test]
async fn a_newer_format_is_refused() {
    let database = TestDatabase::new().await;
    database.store().await.close().await.unwrap();
    database.run("UPDATE format SET version = 99").await;
    assert!(matches!(database.try_open().await, Err(StoreError::NewerFormat { found: 99, .. })));
}

#[tokio::test]
async fn commits_are_durable_on_a_server_whose_own_are_not() {
    let store = TestDatabase::new().await.store().await;
    let settings = "SELECT setting, reset_val FROM pg_settings WHERE name = 'synchronous_commit'";
    let (_, connection) = store.database.session(&store.database.durable).await.connect().await.unwrap();
    let row = connection.query_one(settings, &[]).await.unwrap();
    assert_eq!([row.get::<_, &str>(0), row.get(1)], ["on", "off"]);
}

/// Commits by itself and then ends its connection, so that the answer to `COMMIT` is lost.
struct LosesItsAnswer(usize);

impl Change for LosesItsAnswer {
    type Answer = usize;

    fn apply<'a>(&'a mut self, connection: &'a Connection, term: &'a Term) -> BoxFuture<'a, Result<usize>> {
        async move {
            rows::insert(connection, &[message(1, None).into()]).await?;
            connection.script("COMMIT").await?;
            term.ended.cancel();
            self.0 += 1;
            Ok(self.0)
        }
        .boxed()
    }
}

#[tokio::test]
async fn a_commit_whose_answer_is_lost_is_not_made_again() {
    let store = TestDatabase::new().await.store().await;
    let first_lease = store.database.current_term().unwrap().lease;
    assert_eq!(store.database.commit(&store.database.durable, &mut LosesItsAnswer(0)).await.unwrap(), 1);
    assert_ne!(store.database.current_term().unwrap().lease, first_lease);
    assert_eq!(stored(&store).await.len(), 1);
}

#[tokio::test]
async fn a_keyed_write_waits_out_another_s_slow_commit() {
    let database = TestDatabase::new().await;
    let (store, other) = (database.store().await, database.connect().await);
    other.script("SELECT pg_advisory_lock('messages'::regclass::oid::bigint)").await.unwrap();
    let hold = async move {
        let waiting = "SELECT FROM pg_stat_activity
            WHERE datname = current_database() AND wait_event = 'advisory' AND query_start < now() - interval '6s'";
        eventually(async || other.execute(waiting, &[]).await.unwrap() == 1).await;
    };
    let keyed = [message(1, Some(b"key"))];
    tokio::join!(write(&store, &keyed), hold);
    assert_eq!(stored(&store).await, keyed);
}

/// Passes on 640 KiB a second to the server, on each connection.
async fn slow_link(listener: TcpListener, port: u16) {
    while let Ok((client, _)) = listener.accept().await {
        let (mut from_server, mut to_server) = TcpStream::connect(("127.0.0.1", port)).await.unwrap().into_split();
        let (mut from_client, mut to_client) = client.into_split();
        tokio::spawn(async move { tokio::io::copy(&mut from_server, &mut to_client).await });
        tokio::spawn(async move {
            let mut piece = vec![0; 32 << 10];
            while let Ok(length @ 1..) = from_client.read(&mut piece).await
                && to_server.write_all(&piece[..length]).await.is_ok()
            {
                sleep(Duration::from_secs_f64(length as f64 / f64::from(640 << 10))).await;
            }
        });
    }
}

#[tokio::test]
async fn a_large_message_gets_through_a_slow_link() {
    let (mut database, listener) = (TestDatabase::new().await, TcpListener::bind("127.0.0.1:0").await.unwrap());
    let Url::Given(direct) = &database.0.url else { unreachable!("tests give the URL itself") };
    let mut url = url::Url::parse(direct).unwrap();
    let server = url.port().unwrap();
    url.set_port(Some(listener.local_addr().unwrap().port())).unwrap();
    database.0.url = Url::Given(url.into());
    tokio::spawn(slow_link(listener, server));

    // It takes over 6 s: more than the usual 5 s for an idle transaction, and far less than the 21 s for its size.
    let (store, large) = (database.store().await, [of_size(1, 4 << 20)]);
    timeout(PATIENCE, write(&store, &large)).await.unwrap();
    assert!(stored(&store).await == large);
}

#[tokio::test]
async fn writes_whose_callers_have_gone_queue_up_only_to_a_size() {
    let store = TestDatabase::new().await.store().await;
    // The writer gets no turn meanwhile, as when it is in a long commit.
    for due in 1..=5 {
        assert!(store.write(vec![of_size(due, writer::QUEUE_BYTES / 3).into()]).now_or_never().is_none());
    }
    assert_eq!(store.writes.max_capacity() - store.writes.capacity(), 2);
}

#[tokio::test]
async fn a_connection_that_has_carried_a_huge_message_is_replaced() {
    let store = TestDatabase::new().await.store().await;
    let backend = async || store.database.set("SELECT pg_backend_pid()", &[]).await.unwrap()[0].get::<_, i32>(0);
    let first = backend().await;
    store.import(vec![message(1, None)]).await.unwrap();
    assert_eq!(backend().await, first);
    store.import(vec![of_size(2, 8 << 20)]).await.unwrap();
    let second = backend().await;
    assert_eq!(stored(&store).await.len(), 2);
    assert!(second != first && backend().await != second);
}

#[tokio::test]
async fn a_message_that_is_written_twice_is_stored_once() {
    let store = TestDatabase::new().await.store().await;
    let messages = [message(1, None), message(2, Some(b"key"))];
    for again in [&messages[..], &messages[..1], &messages[1..]] {
        write(&store, again).await;
        assert_eq!(stored(&store).await, messages);
    }
}

#[tokio::test]
async fn a_lost_sidecar_s_claims_return_and_it_cannot_seal_them() {
    let database = TestDatabase::new().await;
    let (frozen, other) = (database.store().await, database.store().await);
    let [plain, sealed, cancelled, open] =
        [(1, None), (2, Some(&b"sealed"[..])), (3, Some(b"cancelled")), (4, Some(b"open"))]
            .map(|(due, key)| message(due, key));
    write(&frozen, &[plain.clone(), sealed.clone(), cancelled.clone(), open.clone()]).await;
    let (stale, schedule) = (frozen.schedule("a").await.unwrap(), other.schedule("a").await.unwrap());
    claim(&*stale, 4, 4).await;
    assert_eq!(stale.seal(std::slice::from_ref(&sealed)).await.unwrap(), [true]);
    assert_eq!(schedule.claim_due(4, ALL).await.unwrap(), []);

    let lease = frozen.database.current_term().unwrap().lease;
    freeze(&database, &frozen).await;
    eventually(async || schedule.next_due().is_some()).await;
    // The first two may have been delivered, so only one that was still open can be cancelled.
    assert_eq!(other.edit(&Selector { due_before: Some(4), ..Selector::default() }, Edit::Cancel).await.unwrap(), 1);
    assert_eq!(claim(&*schedule, 4, 3).await, [plain, sealed, open.clone()]);

    let ended = tokio_util::sync::CancellationToken::new();
    frozen.database.term.send_replace(Some(Arc::new(Term {
        lease,
        host: 0,
        reaps_from: std::time::Instant::now(),
        ended,
    })));
    assert_eq!(stale.seal(&[cancelled, open]).await.unwrap(), [false, false]);
}

#[tokio::test]
async fn a_lost_sidecar_s_claims_can_be_cancelled_once_they_wait_in_a_siding() {
    let database = TestDatabase::new().await;
    let (frozen, other) = (database.store().await, database.store().await);
    let messages = [message(1, Some(b"retried")), message(2, Some(b"sealed")), message(3, None)];
    write(&frozen, &messages).await;
    let (stale, schedule) = (frozen.schedule("a").await.unwrap(), other.schedule("a").await.unwrap());
    let siding = Siding::for_destination(&messages[0].fields());
    let waiting = |message| (message, Fate::Waiting(siding.clone()));
    stale.settle(vec![waiting(claim(&*stale, 3, 3).await.remove(0))]);
    assert_eq!(stale.claim_waiting(&siding, ALL).await.unwrap().0, messages[..1]);
    assert_eq!(stale.seal(&messages[..2]).await.unwrap(), [true, true]);
    freeze(&database, &frozen).await;
    let held = "SELECT FROM messages WHERE holder <> 0";
    eventually(async || database.connect().await.execute(held, &[]).await.unwrap() == 0).await;

    schedule.settle(claim(&*schedule, 3, 3).await.into_iter().map(waiting).collect());
    other.settler.flush().await;
    for key in ["retried", "sealed"] {
        let by_key = Selector { key: Some(key.as_bytes().into()), ..Selector::default() };
        assert_eq!(other.edit(&by_key, Edit::Cancel).await.unwrap(), 1, "{key}");
    }
    assert_eq!(other.edit(&Selector::default(), Edit::Cancel).await.unwrap(), 1);
}

#[tokio::test]
async fn a_sidecar_that_has_lost_its_lease_cannot_undo_a_cancel() {
    let database = TestDatabase::new().await;
    let store = database.store().await;
    database.run("DELETE FROM leases").await;
    let stale = store.write(vec![message(1, Some(b"key")).into()]).await;
    assert!(matches!(stale, Err(StoreError::Lapsed)), "{stale:?}");

    timeout(PATIENCE, store.blocked().wait_for(Option::is_some)).await.unwrap().unwrap();
    store.unblocked().await.unwrap();
    let fresh = [message(2, Some(b"key"))];
    write(&store, &fresh).await;
    assert_eq!(stored(&store).await, fresh);
}

#[tokio::test]
async fn vhosts_pauses_and_sidings_reach_the_other_sidecars() {
    let database = TestDatabase::new().await;
    let (one, other) = (database.store().await, database.store().await);
    let messages = [message(1, None), message(2, None)];
    write(&one, &messages).await;
    timeout(PATIENCE, other.vhosts().wait_for(|vhosts| vhosts.contains("a"))).await.unwrap().unwrap();

    let (schedule, others) = (one.schedule("a").await.unwrap(), other.schedule("a").await.unwrap());
    let siding = Siding::for_destination(&messages[0].fields());
    schedule.settle(vec![(claim(&*schedule, 1, 1).await.remove(0), Fate::Waiting(siding.clone()))]);
    one.set_paused("a", "x", true).await.unwrap();
    one.close().await.unwrap();
    // Nothing is claimed in ignorance of a pause.
    assert!(others.claim_due(2, ALL).await.unwrap().is_empty() || others.paused().contains("x"));
    eventually(async || others.paused().contains("x")).await;
    eventually(async || others.take_found_sidings() == [(siding.clone(), 1)]).await;
    assert_eq!(others.claim_waiting(&siding, ALL).await.unwrap(), (messages[..1].to_vec(), true));
    assert_eq!(other.paused().await.unwrap(), [("a".into(), "x".into())]);

    assert!(!other.forget("a").await.unwrap());
    other.schedule("empty").await.unwrap();
    assert!(other.forget("empty").await.unwrap());
}

#[tokio::test]
async fn counts_stay_right_when_they_are_folded_and_every_message_is_accounted_for() {
    let database = TestDatabase::new().await;
    let store = database.store().await;
    let keyed = |action, due| Operation { action, message: message(due, Some(b"key")) };
    store
        .write(vec![keyed(Action::Replace, 1), keyed(Action::Replace, 2), message(70_000, None).into()])
        .await
        .unwrap();
    let is_folded = async || database.connect().await.execute("SELECT FROM count_changes", &[]).await.unwrap() == 0;
    eventually(is_folded).await;
    store.write(vec![keyed(Action::Keep, 3), keyed(Action::Cancel, 4), message(70_001, None).into()]).await.unwrap();
    eventually(is_folded).await;

    let bytes = 2 * message(1, None).size() as u64;
    let backlog = Backlog { vhost: "a".into(), exchange: "x".into(), pending: 2, pending_bytes: bytes, parked: 0 };
    assert_eq!(store.backlogs().await.unwrap(), [backlog]);
    let bins = Bins { first_minute: 0, minutes_each: 1, count: 2 };
    assert_eq!(store.histogram(None, bins).await.unwrap(), [0, 0, 2, 0]);
    assert_eq!(store.histogram(None, Bins { count: 1, ..bins }).await.unwrap(), [0, 0, 2]);
    let by_exchange = Selector { exchange: Some("x".into()), ..Selector::default() };
    assert_eq!(store.edit(&by_exchange, Edit::Count).await.unwrap(), 2);
    let series = store.database.metrics.exchange("a", "x");
    assert_eq!([series.accepted.get(), series.cancelled.get(), series.dropped.get()], [5, 2, 1]);
}

#[tokio::test]
async fn a_damaged_record_is_parked_and_its_neighbour_released() {
    let database = TestDatabase::new().await;
    let store = database.store().await;
    let messages = [message(1, None), message(2, None)];
    write(&store, &messages).await;
    database.run("UPDATE messages SET record = set_byte(record, octet_length(record) - 1, 0) WHERE due = 1").await;

    assert_eq!(claim(&*store.schedule("a").await.unwrap(), 2, 1).await, messages[1..]);
    store.settler.flush().await;
    let damaged = Selector { state: Some(State::Parked), reason: Some(ParkReason::Damaged), ..Selector::default() };
    assert_eq!(store.edit(&damaged, Edit::Count).await.unwrap(), 1);
    assert_eq!(store.edit(&damaged, Edit::Replay).await.unwrap(), 0);
}

#[tokio::test]
async fn an_edit_goes_through_more_than_one_step() {
    let store = TestDatabase::new().await.store().await;
    write(&store, &(1..=2500).map(|due| message(due, None)).collect::<Vec<_>>()).await;
    assert_eq!(store.edit(&Selector::default(), Edit::Reschedule(9000)).await.unwrap(), 2500);
    let moved = Selector { due_from: Some(9000), ..Selector::default() };
    assert_eq!(store.edit(&moved, Edit::Cancel).await.unwrap(), 2500);
    assert_eq!(store.backlogs().await.unwrap(), []);
}
