//! The broker is the oracle: the same messages go through an adopted queue, and through its twin in a vhost that
//! Holdover never sees.

use std::collections::BTreeMap;

use lapin::BasicProperties;
use lapin::message::Delivery;
use lapin::options::BasicRejectOptions;
use tokio_stream::StreamExt;

use super::*;

/// Takes only what is routed by the key in `CC`.
const COPIES: &str = "copies";
const ENTRY: &str = "entry";

#[derive(Clone, Copy, PartialEq)]
enum Source {
    Arguments,
    Policy,
    /// Arguments, and a policy that disagrees with them.
    Both,
    ConfigFile,
}

struct Case {
    queue: &'static str,
    source: Source,
    exchange: &'static str,
    key: Option<&'static str>,
    ttl: Option<i64>,
}

const PLAIN: Case = Case { queue: "plain", source: Source::Arguments, exchange: EXCHANGE, key: None, ttl: None };
const CASES: [Case; 8] = [
    PLAIN,
    Case { queue: "short", ttl: Some(400), key: Some("closed"), ..PLAIN },
    Case { queue: "long", ttl: Some(HOUR), ..PLAIN },
    Case { queue: "zero", ttl: Some(0), ..PLAIN },
    Case { queue: "default", exchange: "", key: Some(QUEUE), ..PLAIN },
    Case { queue: "policy", source: Source::Policy, ttl: Some(400), key: Some("by-policy"), ..PLAIN },
    Case { queue: "both", source: Source::Both, ttl: Some(400), key: Some("by-argument"), ..PLAIN },
    Case { queue: "file", source: Source::ConfigFile, ttl: Some(400), key: Some("by-file"), ..PLAIN },
];

impl Case {
    async fn declare(&self, app: &App, kind: &str) {
        let Case { queue, exchange, key, ttl, .. } = *self;
        let mut arguments = vec![("x-queue-type", text(kind))];
        if self.source == Source::Policy {
            let policy =
                json!({ "dead-letter-exchange": exchange, "dead-letter-routing-key": key, "message-ttl": ttl });
            app.set_policy(queue, policy).await;
        } else {
            arguments.push(("x-dead-letter-exchange", text(exchange)));
            arguments.extend(key.map(|key| ("x-dead-letter-routing-key", text(key))));
            let ttl = if self.source == Source::Both { Some(HOUR) } else { ttl };
            arguments.extend(ttl.map(|ttl| ("x-message-ttl", ttl.into())));
        }
        if self.source == Source::Both {
            let policy = json!({ "dead-letter-exchange": "x", "dead-letter-routing-key": "x", "message-ttl": ttl });
            app.set_policy(queue, policy).await;
        }
        app.client.declare_queue(queue, table(arguments)).await;
        app.client.bind(queue, ENTRY, queue).await;
    }

    /// Each with its TTL. The twin gets none that would stand in the way of the next for long.
    fn messages(&self) -> Vec<(Message, i64)> {
        let cc = AMQPValue::FieldArray(vec![text("copy")].into());
        let dressed = |properties: BasicProperties| {
            let properties = properties.with_content_type("text/plain".into()).with_priority(3).with_timestamp(7);
            properties.with_correlation_id("order-7".into()).with_message_id("m".into()).with_reply_to("r".into())
        };
        let named = |name| message(format!("{} {name}", self.queue)).to(ENTRY).routing_key(self.queue);
        let all = [
            (named("zero"), Some(0)),
            (named("own"), Some(200)),
            (named("cc").header("CC", cc), Some(200)),
            (named("dressed").header("x-delay", text("soon")).header("n", 5.into()).with(dressed), Some(200)),
            (named("straight").to("").with(|_| BasicProperties::default()), Some(200)),
            (named("none"), None),
            (named("longer"), Some(HOUR)),
        ];
        let timed = |(message, own): (Message, Option<i64>)| {
            let ttl = own.into_iter().chain(self.ttl).min().filter(|ttl| *ttl < HOUR)?;
            let expire = |message: Message, own: i64| message.with(|old| old.with_expiration(own.to_string().into()));
            Some((own.into_iter().fold(message, expire), ttl))
        };
        all.into_iter().filter_map(timed).collect()
    }
}

/// Properties without what Holdover adds, and with the times of death, once checked, set to zero.
fn comparable(properties: &BasicProperties, began: i64, version: (u32, u32)) -> BasicProperties {
    let mut headers = properties.headers().clone().unwrap_or_default().inner().clone();
    headers.retain(|name, _| !matches!(name.as_str(), "x-holdover-id" | "x-holdover-deaths"));
    headers.retain(|name, _| version >= (3, 13) || !name.as_str().starts_with("x-last-death-"));
    if let Some(AMQPValue::FieldArray(deaths)) = headers.get_mut("x-death") {
        let timeless = deaths.as_slice().iter().map(|death| {
            let mut death = death.as_field_table().unwrap().clone();
            let time = death.inner()["time"].as_timestamp().unwrap() as i64;
            assert!((began / 1000..=now_ms() / 1000).contains(&time), "{death:?}");
            death.insert("time".into(), AMQPValue::Timestamp(0));
            death.into()
        });
        *deaths = timeless.collect::<Vec<_>>().into();
    }
    properties.clone().with_headers(headers.into())
}

async fn prepare(kind: &str) -> (App, Inbox) {
    let app = App::new().await;
    app.client.declare_exchange(ENTRY).await;
    for case in &CASES {
        case.declare(&app, kind).await;
    }
    let copies = app.client.subscribe(COPIES, EXCHANGE, "copy").await;
    (app, copies)
}

/// Sends every case's messages. Gives what arrived by its body, and the bodies of the copies.
async fn observe(app: &mut App, mut copies: Inbox) -> (BTreeMap<String, Arrival>, Vec<String>) {
    let messages: Vec<_> = CASES.iter().flat_map(Case::messages).collect();
    let sent = app.client.send_all(messages.iter().map(|(message, _)| message.clone())).await;
    let arrivals = app.inbox.take(messages.len()).await.into_iter().map(|arrival| (arrival.text(), arrival));
    let arrivals: BTreeMap<_, _> = arrivals.collect();
    for (message, ttl) in messages {
        // The broker rounds its own TTLs down.
        let arrival = &arrivals[str::from_utf8(&message.body).unwrap()];
        arrival.assert_not_before(sent + ttl - i64::from(arrival.header("x-holdover-id").is_none()));
    }
    app.client.send(message("end").to("").routing_key(COPIES)).await;
    let mut copies: Vec<_> = copies.until("end").await.iter().map(Arrival::text).collect();
    copies.sort();
    (arrivals, copies)
}

async fn assert_like_the_broker(kind: &str) {
    let began = now_ms();
    let ((mut app, copies), (mut twin, twin_copies)) = tokio::join!(prepare(kind), prepare(kind));
    let version = app.vhost.broker_version().await;
    let file =
        "[queue.file]\ndead_letter_exchange = 'orders'\ndead_letter_routing_key = 'by-file'\nmessage_ttl = '400ms'";
    let settings = app.adopting(PLAIN.queue).set("config", &scratch_file(file));
    let holdover = CASES.iter().fold(settings, |all, case| all.and("adopt-queue", case.queue)).start().await;
    holdover.wait_for(ADOPTED, CASES.len() as u32).await;

    let ((ours, copies), (theirs, twin_copies)) =
        tokio::join!(observe(&mut app, copies), observe(&mut twin, twin_copies));
    assert_eq!(copies, ["long cc", "plain cc", "zero cc"]);
    assert_eq!(copies, twin_copies);
    for (body, theirs) in theirs {
        let ours = &ours[&body];
        assert!(ours.header("x-holdover-id").is_some(), "the broker expired {body}");
        assert_eq!((&ours.exchange, &ours.routing_key), (&theirs.exchange, &theirs.routing_key), "{body}");
        let mut expected = comparable(&theirs.properties, began, version);
        // The one difference: a `CC` that no longer routes cannot be published.
        if !copies.contains(&body) {
            let mut headers = expected.headers().clone().unwrap().inner().clone();
            headers.remove("CC");
            expected = expected.with_headers(headers.into());
        }
        assert_eq!(comparable(&ours.properties, began, version), expected, "{body}");
    }
}

#[tokio::test]
async fn a_classic_queue_dead_letters_as_under_the_broker() {
    assert_like_the_broker("classic").await;
}

#[tokio::test]
async fn a_quorum_queue_dead_letters_as_under_the_broker() {
    assert_like_the_broker("quorum").await;
}

/// `work` rejects into `wait`, which expires into `work`.
async fn retry_loop() -> App {
    let app = App::new().await;
    let leading_to = |queue| [("x-dead-letter-exchange", text("")), ("x-dead-letter-routing-key", text(queue))];
    app.client.declare_queue("work", table(leading_to(WAIT))).await;
    app.client.declare_queue(WAIT, table(leading_to("work").into_iter().chain([("x-message-ttl", 20.into())]))).await;
    app
}

/// Rejects a message five times, and gives each of its deliveries.
async fn reject_five_times(app: &App, first_queue: &str) -> Vec<Delivery> {
    let channel = app.client.new_channel().await;
    let mut work = channel.basic_consume("work".into(), "".into(), Default::default(), table([])).await.unwrap();
    app.client.send(message("job").to("").routing_key(first_queue)).await;
    let mut deliveries = Vec::<Delivery>::new();
    for _ in 0..6 {
        if let Some(last) = deliveries.last() {
            last.reject(BasicRejectOptions { requeue: false }).await.unwrap();
        }
        deliveries.push(within("the next try", work.next()).await.unwrap().unwrap());
    }
    deliveries[5].ack(Default::default()).await.unwrap();
    channel.close(200, "".into()).await.unwrap();
    deliveries
}

fn counts(delivery: &Delivery) -> Vec<i64> {
    let deaths = &delivery.properties.headers().as_ref().unwrap().inner()["x-death"];
    let count = |death: &AMQPValue| death.as_field_table().unwrap().inner()["count"].as_long_long_int().unwrap();
    deaths.as_array().unwrap().as_slice().iter().map(count).collect()
}

#[tokio::test]
async fn a_retry_loop_counts_as_under_the_broker() {
    let began = now_ms();
    let (app, twin) = tokio::join!(retry_loop(), retry_loop());
    let (holdover, version) = (app.adopting(WAIT).start().await, app.vhost.broker_version().await);
    for (first_queue, last_counts) in [("work", [5, 5]), (WAIT, [6, 5])] {
        let (ours, theirs) = tokio::join!(reject_five_times(&app, first_queue), reject_five_times(&twin, first_queue));
        assert_eq!(counts(&ours[5]), last_counts);
        for (ours, theirs) in ours.iter().zip(&theirs) {
            assert_eq!(comparable(&ours.properties, began, version), comparable(&theirs.properties, began, version));
        }
    }
    holdover.wait_for(RELEASED, 11).await;
}
