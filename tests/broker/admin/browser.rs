//! Headless Chromium, driven over WebDriver.

use std::io::{BufRead, BufReader};
use std::process::{Child, Stdio};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use crate::harness::vhost::http_client;
use crate::harness::wait::eventually;
use crate::harness::*;

/// The key under which WebDriver returns an element.
const ELEMENT: &str = "element-6066-11e4-a52e-4f735466cecf";

pub struct Browser {
    driver: Child,
    session: String,
}

impl Browser {
    pub async fn start() -> Browser {
        let mut command = sandbox::command("chromedriver");
        let driver = command.arg("--port=0").stdout(Stdio::piped()).spawn();
        let mut driver = driver.expect("the console's test needs Chromium, and chromedriver on PATH");
        let mut lines = BufReader::new(driver.stdout.as_mut().unwrap()).lines().map(Result::unwrap);
        let port = lines.find_map(|line| Some(line.split_once("successfully on port ")?.1.replace('.', ""))).unwrap();

        let profile = format!("--user-data-dir={}", scratch_path("chromium"));
        let mut arguments = vec!["--headless", "--disable-gpu", "--disable-dev-shm-usage", "--no-first-run", &profile];
        arguments.extend(["--disable-background-networking", "--disable-component-update", "--disable-sync"]);
        arguments.extend(["--disable-quic", "--no-proxy-server", "--hide-scrollbars", "--lang=en-US"]);
        arguments.push("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1");
        // Chromium does not start as root otherwise.
        arguments.extend(rustix::process::geteuid().is_root().then_some("--no-sandbox"));
        let wanted = json!({ "goog:chromeOptions": { "args": arguments }, "goog:loggingPrefs": { "browser": "ALL" } });
        let mut browser = Browser { driver, session: format!("http://127.0.0.1:{port}/session") };
        let session = browser.post("", json!({ "capabilities": { "alwaysMatch": wanted } })).await.unwrap();
        browser.session += &format!("/{}", session["sessionId"].as_str().unwrap());
        browser
    }

    async fn post(&self, path: &str, body: Value) -> Result<Value, String> {
        let response = http_client().post(format!("{}{path}", self.session)).json(&body).send().await.unwrap();
        let is_success = response.status().is_success();
        let value = response.json::<Value>().await.unwrap()["value"].take();
        if is_success { Ok(value) } else { Err(value["message"].to_string()) }
    }

    async fn devtools(&self, command: &str, parameters: Value) -> Value {
        self.post("/goog/cdp/execute", json!({ "cmd": command, "params": parameters })).await.unwrap()
    }

    pub async fn open(&self, url: &str) {
        self.post("/url", json!({ "url": url })).await.unwrap();
    }

    pub async fn set_screen(&self, width: u32, height: u32, color_scheme: &str) {
        let screen = json!({ "width": width, "height": height, "deviceScaleFactor": 1, "mobile": false });
        self.devtools("Emulation.setDeviceMetricsOverride", screen).await;
        let features = json!([{ "name": "prefers-color-scheme", "value": color_scheme }]);
        self.devtools("Emulation.setEmulatedMedia", json!({ "features": features })).await;
    }

    pub async fn evaluate(&self, expression: &str) -> Value {
        self.post("/execute/sync", json!({ "script": format!("return {expression}"), "args": [] })).await.unwrap()
    }

    /// Tries until the element is there and within reach, as a user would.
    async fn act_on(&self, xpath: &str, action: &str, body: Value) {
        eventually(&format!("to {action} {xpath}"), async || {
            let element = self.post("/element", json!({ "using": "xpath", "value": xpath })).await?;
            self.post(&format!("/element/{}/{action}", element[ELEMENT].as_str().unwrap()), body.clone()).await
        })
        .await;
    }

    /// Clicks what has `text` as its own, inside the element with this id.
    pub async fn click(&self, id: &str, text: &str) {
        self.click_at(&format!("//*[@id='{id}']/descendant-or-self::*[text()='{text}']")).await;
    }

    pub async fn click_at(&self, xpath: &str) {
        self.act_on(xpath, "click", json!({})).await;
    }

    /// Types, and presses Enter.
    pub async fn submit(&self, id: &str, text: &str) {
        let xpath = format!("//*[@id='{id}']");
        self.act_on(&xpath, "clear", json!({})).await;
        self.act_on(&xpath, "value", json!({ "text": format!("{text}\u{e007}") })).await;
    }

    /// Waits until the element is visible, and its text is as `wanted`.
    pub async fn wait_until(&self, id: &str, wanted: impl Fn(&str) -> bool) {
        let visible_text = format!("(e => e?.checkVisibility() ? e.innerText : null)(document.getElementById('{id}'))");
        eventually(&format!("the text of #{id}"), async || {
            let text = self.evaluate(&visible_text).await;
            if text.as_str().is_some_and(&wanted) { Ok(()) } else { Err(text.to_string()) }
        })
        .await;
    }

    pub async fn wait_for(&self, id: &str, words: &[&str]) {
        self.wait_until(id, |text| words.iter().all(|word| text.contains(word))).await;
    }

    /// What the page has logged since the last call: script errors, failed requests and blocked content.
    pub async fn complaints(&self) -> Value {
        self.post("/se/log", json!({ "type": "browser" })).await.unwrap()
    }

    /// Into `target/tmp`.
    pub async fn screenshot(&self, name: &str) {
        let shot = self.devtools("Page.captureScreenshot", json!({})).await;
        let png = BASE64_STANDARD.decode(shot["data"].as_str().unwrap()).unwrap();
        std::fs::write(format!("{}/{name}.png", env!("CARGO_TARGET_TMPDIR")), png).unwrap();
    }

    /// After a failure, the sandbox ends the browser instead.
    pub async fn close(mut self) {
        http_client().delete(&self.session).send().await.unwrap();
        self.driver.kill().unwrap();
        self.driver.wait().unwrap();
    }
}
