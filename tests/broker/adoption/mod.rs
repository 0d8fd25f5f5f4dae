//! TTL queues that Holdover takes over with `--adopt-queue`.

mod changes;
mod keys;
mod oracle;
mod refusals;

use lapin::types::{AMQPValue, FieldTable};
use reqwest::Method;
use serde_json::{Value, json};

use crate::harness::*;

const ADOPTED: &str = "holdover_queue_adopted";
const WAIT: &str = "wait";

/// An application with a dead-letter exchange, an inbox that takes all from it, and no TTL queue yet.
struct App {
    inbox: Inbox,
    client: Client,
    vhost: Vhost,
}

impl App {
    async fn new() -> App {
        let vhost = Vhost::new().await;
        vhost.tag_user("management").await;
        let client = vhost.client().await;
        client.declare_exchange(EXCHANGE).await;
        App { inbox: client.subscribe(QUEUE, EXCHANGE, "#").await, client, vhost }
    }

    /// With the TTL queue [`WAIT`], whose messages bring their own TTL.
    async fn waiting() -> App {
        let app = App::new().await;
        app.client.declare_queue(WAIT, dead_lettering([])).await;
        app
    }

    fn adopting(&self, queue: &str) -> Settings {
        let management = format!("http://127.0.0.1:{}", self.vhost.ports.management);
        Settings::new(&self.vhost.url()).set("management-url", &management).set("adopt-queue", queue)
    }

    async fn set_policy(&self, queue: &str, definition: Value) {
        let policy = json!({ "pattern": format!("^{queue}$"), "apply-to": "queues", "definition": definition });
        self.vhost.api(Method::PUT, &format!("policies/{}/{queue}", self.vhost.name), policy).await;
    }

    /// A short TTL behind a long one arrives only if the queue is adopted.
    async fn assert_adopted(&mut self) {
        let sent = self.client.send_all([expiring("long", HOUR), expiring("short", 100)]).await;
        self.inbox.expect("short").await.assert_on_time(sent + 100);
    }

    async fn assert_left_to_the_broker(&mut self) {
        self.client.send(expiring("by the broker", 100)).await;
        assert_eq!(self.inbox.expect("by the broker").await.header("x-holdover-id"), None);
    }
}

/// Arguments for a queue that dead-letters to [`EXCHANGE`].
fn dead_lettering<const N: usize>(more: [(&str, AMQPValue); N]) -> FieldTable {
    table([("x-dead-letter-exchange", text(EXCHANGE))].into_iter().chain(more))
}

fn waiting(body: &str) -> Message {
    message(body).to("").routing_key(WAIT)
}

fn expiring(body: &str, ttl: i64) -> Message {
    waiting(body).with(|properties| properties.with_expiration(ttl.to_string().into()))
}

#[tokio::test]
async fn mixed_ttls_arrive_in_due_order() {
    let mut app = App::waiting().await;
    let _holdover = app.adopting(WAIT).start().await;
    let sent = app.client.send_all([3000, 1000, 2000].map(|ttl| expiring(&ttl.to_string(), ttl))).await;
    for ttl in [1000, 2000, 3000] {
        app.inbox.expect(&ttl.to_string()).await.assert_on_time(sent + ttl);
    }
}

#[tokio::test]
async fn a_message_with_no_ttl_is_parked() {
    let mut app = App::waiting().await;
    let holdover = app.adopting(WAIT).start().await;
    app.client.send(waiting("never due")).await;
    holdover.wait_for(PARKED, 1).await;
    holdover.wait_for_log(&["parked", "no expiration"]).await;
    app.assert_adopted().await;
}

#[tokio::test]
async fn a_dead_letter_cycle_ends_after_one_round() {
    let mut app = App::new().await;
    app.client.declare_queue(WAIT, dead_lettering([("x-message-ttl", 50.into())])).await;
    app.client.bind(WAIT, EXCHANGE, "#").await;
    let holdover = app.adopting(WAIT).start().await;

    app.client.send(waiting("once")).await;
    app.inbox.expect("once").await;
    holdover.wait_for(PARKED, 1).await;
    holdover.wait_for(PENDING, 0).await;
    holdover.wait_for(RELEASED, 1).await;
}

#[tokio::test]
async fn a_queue_of_another_vhost_is_adopted_by_the_config_file_with_few_rights() {
    let (home, mut app) = (Vhost::new().await, App::waiting().await);
    let rights = [r"^holdover\.", r"^(holdover\..*|orders)$", r"^(holdover\..*|wait)$"];
    app.vhost.permit(&home.user, rights).await;
    let config = format!(
        "[vhost.{0}]\nadopt_queue = ['wait']\n[vhost.{0}.queue.wait]\ndead_letter_exchange = 'orders'\n",
        app.vhost.name
    );
    let _holdover = Settings::new(&home.url()).set("config", &scratch_file(config)).start().await;
    app.assert_adopted().await;
}
