//! The web console, in a real browser. Its screenshots land in `target/tmp`; `docs/console.png` is one of them.

use serde_json::json;

use super::browser::Browser;
use super::*;

const MARKUP: &str = "<img src=x onerror=alert(1)>";
const EXCHANGES: [&str; 5] = [EXCHANGE, "payments.retry", "reminders", "设备指令", "lost"];

/// A backlog with a peak in the next hour, and a thin tail.
fn backlog() -> impl Iterator<Item = Message> {
    let start = now_ms() + 300_000;
    (0..900i64).map(move |number| {
        let scatter = (number * 7919 % 600 + number * 104_729 % 541) * 1000;
        let (exchange, routing_key, key, body, delay) = match number % 9 {
            0..=3 => (0, "order.close", "order", json!({"order": 48_000 + number, "unpaid": true}), scatter + 840_000),
            4 | 5 => (1, "charge", "payment", json!({"payment": 7100 + number, "attempt": 2}), scatter),
            6 | 7 => (2, "email.cart", "cart", json!({"user": number, "template": "cart"}), number * 5300),
            _ => (3, "空调.关闭", "设备", json!({"设备": number, "指令": "定时关机"}), number * 3100 + 9000),
        };
        let front = format!("holdover.to.{}", EXCHANGES[exchange]);
        message(body.to_string())
            .key(&format!("{key}-{number}"))
            .to(&front)
            .routing_key(routing_key)
            .due_at(start + delay)
    })
}

async fn signed_in(operator: &Operator) -> Browser {
    let browser = Browser::start().await;
    browser.set_screen(1360, 900, "light").await;
    browser.open(&operator.url).await;
    browser.submit("token", "wrong").await;
    browser.wait_for("sign-in-error", &["not the sidecar's token"]).await;
    browser.screenshot("console-sign-in").await;
    assert!(browser.complaints().await.to_string().contains("401"));
    browser.submit("token", &operator.token).await;
    browser.wait_for("health", &["Healthy"]).await;
    browser
}

async fn confirm(browser: &Browser, action: &str, result: &str) {
    browser.click("message-actions", action).await;
    browser.click("confirm", action).await;
    browser.wait_for("toast", &[result]).await;
}

#[tokio::test]
#[ignore = "needs Chromium; scripts/test-console runs it"]
async fn an_operator_finds_releases_cancels_and_replays_messages() {
    let mut scene = Scene::with(|settings| {
        let settings = settings.set("instance", "rabbitmq-0").set("redeclare-grace", "0s");
        let further = EXCHANGES[1..].iter().chain([&MARKUP]);
        further.fold(settings, |settings, exchange| settings.and("delayed-exchange", &format!("{exchange}:topic")))
    })
    .await;
    let operator = Operator::of(&scene.holdover, &scene.settings).await;
    let browser = signed_in(&operator).await;
    browser.wait_for("list-note", &["No pending messages"]).await;
    browser.screenshot("console-empty").await;

    scene.client.send_all(backlog()).await;
    scene.client.send_all(["one", "two", "three"].map(|name| message(name).key(name).to(DEAD_END).delay(1))).await;
    browser.wait_for("tiles", &["900", "could not be delivered"]).await;
    browser.wait_until("message-rows", |rows| rows.contains("定时关机") && !rows.contains("lost")).await;
    browser.wait_for("chart-note", &["in view", "later"]).await;
    browser.screenshot("console").await;
    browser.set_screen(420, 1400, "dark").await;
    assert_eq!(browser.evaluate("document.documentElement.scrollWidth <= innerWidth").await, true);
    browser.screenshot("console-narrow").await;
    browser.set_screen(1360, 900, "light").await;

    browse(&browser).await;
    release_and_cancel(&browser, &mut scene).await;
    pause_and_replay(&browser, &scene, &operator).await;

    let elsewhere = "performance.getEntriesByType('resource').filter(entry => !entry.name.startsWith(origin))";
    assert_eq!((browser.evaluate(elsewhere).await, browser.complaints().await), (json!([]), json!([])));
    browser.click("console", "Sign out").await;
    browser.wait_for("sign-in", &["Admin token"]).await;
    browser.submit("token", &operator.token).await;
    browser.wait_for("health", &["Healthy"]).await;
    scene.holdover.kill().await;
    browser.wait_for("problems", &["does not answer"]).await;
    browser.close().await;
}

async fn browse(browser: &Browser) {
    browser.click("exchange-rows", "设备指令").await;
    browser.wait_until("message-rows", |rows| rows.contains("设备-8\t") && !rows.contains("payment")).await;
    browser.click("later", "Later").await;
    browser.wait_until("message-rows", |rows| rows.contains("设备-233\t") && !rows.contains("设备-8\t")).await;
    browser.click("filters", "✕ 设备指令").await;

    browser.click("ranges", "Day").await;
    browser.wait_for("chart-note", &["900 in view"]).await;
    browser.click_at("(//*[@id='bars']/button[not(@disabled)])[last()]").await;
    browser.wait_until("message-rows", |rows| rows.contains("cart-") && !rows.contains("payment")).await;
    browser.click_at("//*[@id='filters']/button").await;
}

async fn release_and_cancel(browser: &Browser, scene: &mut Scene) {
    browser.submit("search-text", "order-9").await;
    browser.click("message-rows", "order-9").await;
    confirm(browser, "Release now", "Released").await;
    assert!(scene.inbox.next().await.text().contains("48009"));

    let marked_up = message(format!("<script>alert(2)</script>你好 {MARKUP}")).key(MARKUP).header(MARKUP, text(MARKUP));
    let marked_up = marked_up.to(&format!("holdover.to.{MARKUP}")).routing_key("<b>键</b>");
    scene.client.send(marked_up.delay(HOUR)).await;
    browser.submit("search-text", MARKUP).await;
    browser.click("message-rows", "<b>键</b>").await;
    browser.wait_for("message", &["<script>alert(2)</script>你好", "<b>键</b>", MARKUP]).await;
    browser.wait_for("exchange-rows", &[MARKUP]).await;
    assert_eq!(browser.evaluate("document.querySelectorAll('body :is(img[onerror], script, b)').length").await, 0);
    browser.screenshot("console-message").await;

    browser.click("message-actions", "Cancel message").await;
    browser.screenshot("console-confirm").await;
    browser.click("confirm", "Go back").await;
    confirm(browser, "Cancel message", "never be delivered").await;
    browser.wait_for("list-note", &["No pending messages match"]).await;
    scene.holdover.wait_for(PENDING, 899).await;
    browser.submit("search-text", "").await;
}

async fn pause_and_replay(browser: &Browser, scene: &Scene, operator: &Operator) {
    browser.click("exchange-rows", "Pause").await;
    browser.wait_for("exchange-rows", &["paused", "Resume"]).await;
    let stats = operator.get("/stats").await;
    assert!(
        stats["exchanges"]
            .as_array()
            .unwrap()
            .iter()
            .any(|entry| entry["exchange"] == EXCHANGE && entry["paused"] == true)
    );

    browser.click("states", "Parked").await;
    browser.wait_for("message-rows", &["unroutable", "three"]).await;
    browser.set_screen(1360, 900, "dark").await;
    browser.screenshot("console-parked").await;
    let mut inbox = scene.client.subscribe("found", "lost", "#").await;
    browser.click("message-rows", "two").await;
    browser.click("message-actions", "Replay").await;
    inbox.expect("two").await;
    browser.click("messages", "Replay all").await;
    browser.wait_for("confirm", &["Replay 2 messages?"]).await;
    browser.click("confirm", "Replay").await;
    inbox.expect("one").await;
    inbox.expect("three").await;
    browser.wait_for("list-note", &["No parked messages"]).await;
}
