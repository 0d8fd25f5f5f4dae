//! How the headers set a due time, and the order in which messages come out.

use std::collections::HashMap;

use lapin::types::AMQPValue::{self, *};
use lapin::types::DecimalValue as Decimal;

use crate::harness::*;

const DAY: i64 = 24 * HOUR;

#[tokio::test]
async fn delays_of_3_1_and_2_seconds_arrive_at_1_2_and_3() {
    let mut scene = Scene::new().await;
    let messages = [3000, 1000, 2000].map(|delay| message(delay.to_string()).delay(delay));
    let sent = scene.client.send_all(messages).await;

    for delay in [1000, 2000, 3000] {
        let arrival = scene.inbox.expect(&delay.to_string()).await;
        arrival.assert_on_time(sent + delay);
    }
    scene.assert_nothing_more_arrives().await;
}

#[tokio::test]
async fn messages_leave_in_due_order_and_ties_in_arrival_order() {
    let mut scene = Scene::new().await;
    // Stepping by 7 through 20 due times scrambles them, and gives each one 15 messages.
    let start = now_ms() + 4000;
    let due = |number: usize| start + (number * 7 % 20) as i64 * 25;
    let messages = (0..300).map(|number| message(number.to_string()).due_at(due(number)));
    scene.client.send_all(messages).await;

    let mut expected: Vec<usize> = (0..300).collect();
    expected.sort_by_key(|&number| due(number));
    for number in expected {
        let arrival = scene.inbox.expect(&number.to_string()).await;
        arrival.assert_on_time(due(number));
    }
}

#[tokio::test]
async fn a_short_delay_does_not_wait_behind_a_backlog_of_long_ones() {
    let mut scene = Scene::new().await;
    let backlog = (0..5000).map(|number| message("far").delay(HOUR + number * 60_000));
    scene.client.send_all(backlog).await;
    scene.holdover.wait_for(PENDING, 5000).await;

    scene.assert_delays_work().await;
    scene.holdover.wait_for(PENDING, 5000).await;
}

#[tokio::test]
async fn delays_beyond_32_bits_are_held_also_across_a_restart() {
    let mut scene = Scene::new().await;
    let delays = [1 << 31, 1 << 32, (1 << 32) + 1, 365 * DAY, 3650 * DAY];
    let messages = delays.map(|delay| message(delay.to_string()).delay(delay));
    scene.client.send_all(messages).await;
    scene.assert_delays_work().await;

    scene.holdover.stop().await;
    scene.start_again().await;
    scene.assert_delays_work().await;
    scene.holdover.wait_for(PENDING, 5).await;
    assert_eq!(scene.holdover.metric(PARKED).await, 0.0);
}

#[tokio::test]
async fn every_spelling_of_a_delay_is_honoured_and_arrives_negated() {
    let decimal = DecimalValue(Decimal { scale: 2, value: 500_000 });
    let cases = [
        (ShortShortInt(100), 100, LongInt(-100)),
        (ShortShortUInt(200), 200, LongInt(-200)),
        (ShortInt(5000), 5000, LongInt(-5000)),
        (ShortUInt(5000), 5000, LongInt(-5000)),
        (LongInt(5000), 5000, LongInt(-5000)),
        (LongUInt(5000), 5000, LongInt(-5000)),
        (LongLongInt(5000), 5000, LongLongInt(-5000)),
        (Float(5000.0), 5000, LongInt(-5000)),
        (Double(5000.0), 5000, LongInt(-5000)),
        (decimal, 5000, LongInt(-5000)),
        (text("5000"), 5000, LongInt(-5000)),
        (text("1500.5"), 1501, LongInt(-1501)),
        (text("5s"), 5000, LongInt(-5000)),
        (text("1s 500ms"), 1500, LongInt(-1500)),
    ];
    let mut scene = Scene::new().await;
    let messages =
        (cases.iter().enumerate()).map(|(number, case)| message(number.to_string()).header("x-delay", case.0.clone()));
    let sent = scene.client.send_all(messages).await;

    for arrival in scene.inbox.take(cases.len()).await {
        let (header, delay, negated) = &cases[arrival.number()];
        arrival.assert_on_time(sent + delay);
        assert_eq!(arrival.header("x-delay"), Some(negated), "for {header:?}");
    }
    scene.assert_nothing_more_arrives().await;
}

#[tokio::test]
async fn a_header_that_means_no_delay_is_delivered_at_once_and_untouched() {
    let mut scene = Scene::new().await;
    let values = [
        LongInt(-32000),
        LongLongInt(i64::MIN),
        ShortInt(0),
        Double(-32000.5),
        text("0"),
        text("-32000"),
        Boolean(true),
        Void,
    ];
    for value in values {
        let now = message("now").header("x-delay", value.clone());
        let sent = scene.client.send(now).await;
        let arrival = scene.inbox.expect("now").await;
        arrival.assert_on_time(sent);
        assert_eq!(arrival.header("x-delay"), Some(&value));
    }

    scene.client.send(message("plain")).await;
    assert_eq!(scene.inbox.expect("plain").await.header("x-delay"), None);
}

#[tokio::test]
async fn a_released_message_sent_round_again_is_not_delayed_twice() {
    let mut scene = Scene::new().await;
    scene.client.send(message("first").delay(300)).await;
    let first = scene.inbox.expect("first").await;

    let again = message("again").with(|_| first.properties.clone());
    scene.client.send_all([again, message("behind")]).await;
    let again = scene.inbox.expect("again").await;
    assert_eq!(again.header("x-delay"), Some(&LongLongInt(-300)));
    assert_ne!(again.id(), first.id());
}

#[tokio::test]
async fn an_impossible_header_parks_its_message_by_name_and_harms_no_other() {
    let epoch = now_ms();
    let cases = [
        ("x-delay", LongLongInt(i64::MAX), i64::MAX.to_string()),
        ("x-delay", LongLongInt(epoch), epoch.to_string()),
        // As strings, because the broker drops a publisher that sends these two as doubles.
        ("x-delay", text("NaN"), "NaN".into()),
        ("x-delay", text("inf"), "inf".into()),
        ("x-delay", Double(1e300), "1e300".into()),
        ("x-delay", text("abc"), "abc".into()),
        ("x-delay", text("11years"), "11years".into()),
        ("x-opt-delivery-delay", text("soon"), "soon".into()),
        ("x-opt-delivery-time", text("teatime"), "teatime".into()),
        ("x-opt-delivery-time", Timestamp(u64::MAX), u64::MAX.to_string()),
        ("x-delay-action", text("postpone"), "postpone".into()),
    ];
    let mut scene = Scene::new().await;
    for (name, value, shown) in &cases {
        let bad = message("bad").header(name, value.clone());
        let bad = bad.key(shown);
        scene.client.send_all([bad, message("good").delay(1)]).await;
        scene.inbox.expect("good").await;
        scene.holdover.wait_for_log(&[name, shown]).await;
    }
    scene.holdover.wait_for(PARKED, cases.len() as u32).await;
    scene.assert_nothing_more_arrives().await;
}

#[tokio::test]
async fn the_x_opt_headers_set_the_due_time_and_are_removed() {
    const DELAY: &str = "x-opt-delivery-delay";
    const TIME: &str = "x-opt-delivery-time";

    let mut scene = Scene::new().await;
    let now = now_ms();
    let second = now / 1000 + 3;
    let instant = jiff::Timestamp::from_millisecond(now + 1500).unwrap();
    let in_utc = instant.to_string();
    let in_china = instant.display_with_offset(jiff::tz::offset(8)).to_string();
    let cases: HashMap<&str, (&str, AMQPValue, i64)> = HashMap::from([
        ("delay", (DELAY, LongInt(1500), now + 1500)),
        ("worded delay", (DELAY, text("2s"), now + 2000)),
        ("milliseconds", (TIME, LongLongInt(now + 1500), now + 1500)),
        ("timestamp", (TIME, Timestamp(second as u64), second * 1000)),
        ("UTC", (TIME, text(&in_utc), now + 1500)),
        ("offset", (TIME, text(&in_china), now + 1500)),
        ("past", (TIME, LongLongInt(now - DAY), now)),
    ]);
    let messages = (cases.iter()).map(|(body, (name, value, _))| message(*body).header(name, value.clone()));
    scene.client.send_all(messages).await;

    for arrival in scene.inbox.take(cases.len()).await {
        let (name, _, due) = &cases[arrival.text().as_str()];
        arrival.assert_on_time(*due);
        assert_eq!(arrival.header(name), None);
    }
}

#[tokio::test]
async fn of_several_headers_the_latest_time_wins() {
    let mut scene = Scene::new().await;
    let now = now_ms();
    let messages = [[1500, 10, 10], [10, 1500, 10], [10, 10, 1500]].map(|[a, b, c]| {
        let message = message("latest").delay(a).due_at(now + b);
        message.header("x-opt-delivery-delay", LongLongInt(c))
    });
    scene.client.send_all(messages).await;

    for arrival in scene.inbox.take(3).await {
        arrival.assert_on_time(now + 1500);
    }
}

#[tokio::test]
async fn a_clients_timestamp_never_shortens_the_delay() {
    let mut scene = Scene::new().await;
    let long_ago = now_ms() - HOUR;
    let stale = message("stale")
        .delay(1500)
        .header("timestamp_in_ms", LongLongInt(long_ago))
        .with(|properties| properties.with_timestamp(long_ago as u64 / 1000));
    let sent = scene.client.send(stale).await;
    scene.inbox.expect("stale").await.assert_on_time(sent + 1500);
}

const STAMPING: &str = "message_interceptors.incoming.set_header_timestamp.overwrite = true";

#[tokio::test]
async fn a_stamping_brokers_time_counts_unless_the_message_was_dead_lettered() {
    let can_stamp = Vhost::new().await.broker_version().await >= (3, 12);
    let broker = Broker::configured(if can_stamp { STAMPING } else { "" }).await;
    let mut scene = Scene::on(&broker).await;
    let client = &scene.client;
    let to_front = [("x-dead-letter-exchange", text(FRONT)), ("x-message-ttl", LongInt(3000))];
    client.declare_queue("waiting", table(to_front)).await;
    scene.holdover.stop().await;

    let stamped = message("stamped").delay(2500);
    let dead = message("dead").delay(2000).to("").routing_key("waiting");
    let sent = client.send_all([stamped, dead]).await;
    client.wait_for_queue(INGRESS, |queue| queue.message_count() == 2).await;
    let restarted = now_ms();
    scene.start_again().await;

    // Counted from intake, the longer delay comes second.
    for body in if can_stamp { ["stamped", "dead"] } else { ["dead", "stamped"] } {
        let due = if body == "dead" { restarted + 2000 } else { sent + 2500 };
        scene.inbox.expect(body).await.assert_not_before(due);
    }
}
