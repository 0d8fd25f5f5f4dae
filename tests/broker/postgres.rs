//! Sidecars that share a PostgreSQL database.

use rustix::process::Signal;

use crate::harness::vhost::SECRET;
use crate::harness::wait::eventually;
use crate::harness::*;

const CANCELLED: &str = "holdover_cancelled_total";

/// The scene's Holdover, which consumes the ingress queue, and a second one.
async fn pair(url: &str) -> (Scene, Holdover) {
    let scene = Scene::with(|settings| settings.set("postgres-url", url)).await;
    let second = scene.settings.clone().set("data-dir", &scratch_path("data")).start().await;
    (scene, second)
}

/// A database whose durable commits wait for a standby that lags behind.
struct Lagging {
    primary: Postgres,
    standby: Postgres,
}

impl Lagging {
    async fn scene(lag: &str) -> (Scene, Lagging) {
        let primary = Postgres::new().await;
        primary.sql("ALTER ROLE app SET synchronous_commit = remote_apply").await;
        let database = Lagging { standby: primary.synchronous_standby().await, primary };
        let scene = Scene::with(|settings| settings.set("postgres-url", &database.primary.url())).await;
        database.lag_by(lag).await;
        (scene, database)
    }

    async fn lag_by(&self, lag: &str) {
        self.standby.sql(&format!("ALTER SYSTEM SET recovery_min_apply_delay = '{lag}'")).await;
        self.standby.sql("SELECT pg_reload_conf()").await;
    }
}

#[tokio::test]
async fn two_sidecars_share_the_release_and_repeat_nothing() {
    const COUNT: usize = 2000;
    let database = Postgres::new().await;
    // The pace keeps either of them from taking everything.
    let paced = |settings: Settings| settings.set("postgres-url", &database.url()).set("max-release-rate", "400");
    let mut scene = Scene::with(paced).await;
    let second = scene.settings.clone().set("data-dir", &scratch_path("data")).start().await;
    let due = now_ms() + 1000;
    let numbered = |number: usize| match number % 4 {
        0 => message(number.to_string()).key(&number.to_string()).due_at(due),
        _ => message(number.to_string()).due_at(due),
    };
    scene.client.send_all((0..COUNT).map(numbered)).await;

    let mut arrivals = scene.inbox.take(COUNT).await;
    arrivals.iter().for_each(|arrival| arrival.assert_not_before(due));
    arrivals.sort_by_key(Arrival::number);
    assert!(arrivals.iter().map(Arrival::number).eq(0..COUNT));
    second.wait_for(PENDING, 0).await;
    let released = eventually("the counters to add up", async || {
        let each = [scene.holdover.metric(RELEASED).await, second.metric(RELEASED).await];
        (each[0] + each[1] == COUNT as f64).then_some(each).ok_or(format!("{each:?}"))
    });
    assert!(released.await.iter().all(|released| *released > 0.0));
    scene.assert_nothing_more_arrives().await;
    assert!(!second.metrics().await.text().contains("holdover_disk_free_bytes"));
}

#[tokio::test]
async fn a_sidecar_can_be_lost_with_its_disk() {
    let database = Postgres::new().await;
    let (mut scene, second) = pair(&database.url()).await;
    scene.client.send(message("far").key("far").delay(HOUR)).await;
    let mut load = Load::start(scene.vhost.client().await);
    load.run_for_a_while().await;
    scene.holdover.kill().await;
    std::fs::remove_dir_all(scene.settings.get("data-dir")).unwrap();
    scene.holdover = second;
    load.run_for_a_while().await;

    scene.client.send(cancel("far")).await;
    load.finish().await.check(&scene.drain().await);
    assert!(scene.holdover.metric(CANCELLED).await >= 1.0);
}

#[tokio::test]
async fn what_a_lost_sidecar_had_stalled_is_released_by_another() {
    let database = Postgres::new().await;
    let (mut scene, mut second) = pair(&database.url()).await;
    second.stop().await;
    scene.client.delete_queue(QUEUE).await;
    scene.client.send(message("stalled").delay(1)).await;
    scene.holdover.wait_for_at_least(RETRIES, 1).await;
    let second = scene.settings.clone().set("data-dir", &scratch_path("data")).start().await;
    scene.holdover.kill().await;

    scene.client.subscribe(QUEUE, EXCHANGE, "#").await.expect("stalled").await;
    second.wait_for(PENDING, 0).await;
}

#[tokio::test]
async fn a_frozen_sidecar_holds_up_nothing_and_goes_on_when_it_wakes() {
    let database = Postgres::new().await;
    let (mut scene, second) = pair(&database.url()).await;
    let mut load = Load::start(scene.vhost.client().await);
    second.wait_for_at_least(RELEASED, 1).await;
    second.signal(Signal::STOP);
    load.run_for_a_while().await;
    let ledger = load.finish().await;
    ledger.check(&scene.drain().await);

    let connected = "SELECT count(DISTINCT application_name) FROM pg_stat_activity WHERE usename = 'app'";
    eventually("the other sidecar to disconnect it", async || {
        let sidecars = database.sql(connected).await;
        (sidecars.trim() == "1").then_some(()).ok_or(sidecars)
    })
    .await;
    second.signal(Signal::CONT);
    second.wait_for_log(&["working again", "store"]).await;
    scene.holdover.stop().await;
    scene.client.send(message("awake").delay(1)).await;
    scene.inbox.until("awake").await;
}

#[tokio::test]
async fn a_database_that_is_killed_or_restarted_loses_nothing() {
    let database = Postgres::new().await;
    let (mut scene, second) = pair(&database.url()).await;
    let mut load = Load::start(scene.vhost.client().await);
    for end in ["kill", "stop"] {
        load.run_for_a_while().await;
        database.run(end).await;
        second.wait_until_unready(&["PostgreSQL", &database.port.to_string()]).await;
        second.wait_for(STORE_BLOCKED, 1).await;
        assert_eq!(second.get("/healthz").await.0, 200);
        database.run("start").await;
        second.wait_until_ready().await;
        scene.holdover.wait_until_ready().await;
    }
    let ledger = load.finish().await;
    ledger.check(&scene.drain().await);
    assert_eq!(scene.holdover.metric(PARKED).await, 0.0);
}

#[tokio::test]
async fn a_promoted_standby_is_followed_though_the_old_primary_hangs() {
    let primary = Postgres::new().await;
    let standby = primary.synchronous_standby().await;
    let (mut scene, _second) =
        pair(&Postgres::url_at(&format!("127.0.0.1:{},127.0.0.1:{}", standby.port, primary.port))).await;
    let mut load = Load::start(scene.vhost.client().await);
    scene.holdover.wait_for_at_least(RELEASED, 1).await;
    load.run_for_a_while().await;
    primary.run("freeze").await;
    let ledger = load.finish().await;
    standby.run("promote").await;

    ledger.check(&scene.drain().await);
}

#[tokio::test]
async fn slow_commits_only_slow_intake_and_a_database_that_vanishes_in_one_is_noticed() {
    let (mut scene, database) = Lagging::scene("7s").await;
    scene.client.send(message("slow").delay(1)).await;
    scene.inbox.expect("slow").await;
    assert_eq!(scene.flush().await.len(), 0);
    assert!(!scene.holdover.log().contains("takes no messages"));

    scene.client.send(message("last").delay(1)).await;
    eventually("a commit to wait", async || {
        let waiting = database.primary.sql("SELECT pid FROM pg_stat_activity WHERE wait_event = 'SyncRep'").await;
        (!waiting.is_empty()).then_some(()).ok_or(waiting)
    })
    .await;
    database.primary.run("freeze").await;
    scene.holdover.wait_until_unready(&["PostgreSQL"]).await;
    scene.holdover.wait_for(STORE_BLOCKED, 1).await;
}

#[tokio::test]
async fn a_commit_that_seems_to_hang_blocks_intake_once_and_not_for_good() {
    let (mut scene, database) = Lagging::scene("18s").await;
    scene.client.send(message("slow").delay(1)).await;
    scene.holdover.wait_for_log(&["takes no messages", "does not finish"]).await;
    // The first commit was not waited for, so the broker delivers the message again.
    scene.inbox.expect("slow").await;
    scene.inbox.expect("slow").await;
    database.lag_by("0").await;
    scene.assert_nothing_more_arrives().await;
}

#[tokio::test]
async fn a_clean_stop_does_not_take_the_end_of_its_lease_for_a_fault() {
    // Longer than a renewal waits, so one always meets the commit that ends the lease.
    let (mut scene, _database) = Lagging::scene("3300ms").await;
    scene.holdover.stop().await;
    let log = scene.holdover.log();
    assert!(!log.split_once("stopping").unwrap().1.contains("not working"), "{log}");
}

#[tokio::test]
async fn a_sidecar_waits_for_its_database_and_says_what_is_wrong() {
    let database = Postgres::new().await;
    database.run("stop").await;
    let file = scratch_file(database.url().replace(SECRET, &format!("not-{SECRET}")));
    let mut scene = Scene::unready(Vhost::new().await, |settings| settings.set("postgres-url-file", &file)).await;
    scene.holdover.wait_until_unready(&["PostgreSQL", "refused"]).await;
    scene.client.send_once_routable(message("early").delay(1)).await;

    database.run("start").await;
    scene.holdover.wait_until_unready(&["password authentication failed", "--postgres-url"]).await;
    std::fs::write(&file, format!("\u{feff}{}\r\n", database.url())).unwrap();
    scene.inbox.expect("early").await;
    scene.holdover.wait_until_ready().await;
}

#[tokio::test]
async fn tls_checks_the_authority_and_the_host_name() {
    let authority = Authority::generate();
    let (database, vhost) = (Postgres::with_tls(&authority).await, Vhost::new().await);
    let settings = |host: &str, authority: &Authority| {
        let url = Postgres::url_at(&format!("{host}:{}", database.port));
        Settings::new(&vhost.url()).set("postgres-url", &url).set("postgres-ca-file", &authority.ca_file())
    };
    for wrong in [settings("localhost", &Authority::generate()), settings("127.0.0.1", &authority)] {
        wrong.spawn().wait_until_unready(&["certificate", "--postgres-ca-file"]).await;
    }

    let (certificate, key) = authority.client_files();
    let right =
        settings("localhost", &authority).set("postgres-cert-file", &certificate).set("postgres-key-file", &key);
    let _holdover = right.start().await;
    let clients = "SELECT DISTINCT ssl, client_dn FROM pg_stat_ssl JOIN pg_stat_activity USING (pid)
                   WHERE usename = 'app' AND state IS NOT NULL";
    assert_eq!(database.sql(clients).await, "t|/CN=client\n");
}

#[tokio::test]
async fn a_bad_url_is_refused_without_being_shown() {
    for url in [format!("postgres://app:{SECRET}@localhost:port/app"), format!("postgres://app:x@{SECRET}@localhost")] {
        let settings = Settings::new("amqp://127.0.0.1:1").set("postgres-url", &url);
        settings.run_to_exit().await.assert(2, &["invalid --postgres-url"]);
    }
}

#[tokio::test]
async fn export_and_import_move_a_backlog_between_the_stores() {
    const TOKEN: [(&str, &str); 1] = [("HOLDOVER_TOKEN", "token")];
    async fn export(from: &Holdover) -> String {
        let exit = run(&["export", "--url", &format!("http://{}", from.address("http").await)], &TOKEN).await;
        exit.assert(0, &[]);
        exit.output.lines().filter(|line| line.starts_with('{')).map(|line| format!("{line}\n")).collect()
    }
    async fn import(into: &Holdover, lines: &str) {
        let mut command = sandbox::command(env!("CARGO_BIN_EXE_holdover"));
        command.args(["import", "--url", &format!("http://{}", into.address("http").await)]).envs(TOKEN);
        command.stdin(std::fs::File::open(scratch_file(lines)).unwrap());
        Holdover::spawn(command).wait_for_exit().await.assert(0, &[]);
    }
    let messages = |lines: &str| -> std::collections::BTreeSet<_> {
        lines.lines().map(|line| line.rsplit_once(",\"line\":").unwrap().0.to_owned()).collect()
    };
    let database = Postgres::new().await;
    let mut scene = Scene::with(|settings| settings.set("token", "token")).await;
    let bad = message("bad").header("x-delay", text("abc"));
    scene.client.send_all([message(&b"\xff\0"[..]).delay(HOUR), message("keyed").key("key").delay(HOUR), bad]).await;
    scene.holdover.wait_for(PARKED, 1).await;
    let original = export(&scene.holdover).await;
    assert_eq!(messages(&original).len(), 3);
    scene.holdover.stop().await;

    let mut shared = scene.settings.clone().set("postgres-url", &database.url()).start().await;
    import(&shared, &original).await;
    import(&shared, &original).await;
    assert_eq!(messages(&export(&shared).await), messages(&original));
    scene.client.send(cancel("key")).await;
    shared.wait_for(PENDING, 1).await;
    let moved = export(&shared).await;
    shared.stop().await;

    let local = scene.settings.clone().set("data-dir", &scratch_path("data")).start().await;
    import(&local, &moved).await;
    assert_eq!(messages(&export(&local).await), messages(&moved));
    assert_eq!(messages(&moved).len(), 2);
}
