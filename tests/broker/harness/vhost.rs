//! A test's own vhost and user, kept through the management API.

use reqwest::Method;
use serde_json::{Value, json};

use super::broker::{Broker, Ports};
use super::client::Client;
use super::sandbox::unique_name;
use super::wait::eventually;

/// Every password in the tests starts with this, so that any output can be checked for a leak.
pub const SECRET: &str = "s3cr3t";

/// Holdover logs in as `user`, who has no tags. Test clients log in as `guest`.
pub struct Vhost {
    pub name: String,
    pub user: String,
    pub password: String,
    pub ports: Ports,
    /// Whether other tests use the same node at the same time.
    has_neighbours: bool,
}

impl Vhost {
    pub async fn new() -> Vhost {
        let mut vhost = Vhost::on(Broker::shared().await).await;
        vhost.has_neighbours = true;
        vhost
    }

    pub async fn on(broker: &Broker) -> Vhost {
        let vhost = Vhost {
            name: unique_name("vhost"),
            user: unique_name("user"),
            password: unique_name(SECRET),
            ports: broker.ports,
            has_neighbours: false,
        };
        let path = format!("vhosts/{}", vhost.name);
        vhost.api(Method::PUT, &path, json!({})).await;
        vhost.tag_user("").await;
        vhost.permit("guest", [".*"; 3]).await;
        vhost.permit(&vhost.user, [".*"; 3]).await;
        vhost
    }

    /// Holdover's URL.
    pub fn url(&self) -> String {
        self.url_at(self.ports.amqp)
    }

    pub fn url_at(&self, port: u16) -> String {
        format!("amqp://{}@127.0.0.1:{port}/{}", self.login(), self.name)
    }

    pub fn tls_url(&self, host: &str) -> String {
        let port = self.ports.amqps;
        format!("amqps://{}@{host}:{port}/{}", self.login(), self.name)
    }

    fn login(&self) -> String {
        format!("{}:{}", self.user, self.password)
    }

    pub fn guest_url(&self) -> String {
        let port = self.ports.amqp;
        format!("amqp://guest:guest@127.0.0.1:{port}/{}", self.name)
    }

    pub async fn client(&self) -> Client {
        Client::connect(&self.guest_url()).await
    }

    pub async fn tag_user(&self, tags: &str) {
        self.put_user(&self.password, tags).await;
    }

    pub async fn set_password(&self, password: &str) {
        self.put_user(password, "").await;
    }

    async fn put_user(&self, password: &str, tags: &str) {
        let user = json!({ "password": password, "tags": tags });
        let path = format!("users/{}", self.user);
        self.api(Method::PUT, &path, user).await;
    }

    pub async fn permit(&self, user: &str, [configure, write, read]: [&str; 3]) {
        let permissions = json!({ "configure": configure, "write": write, "read": read });
        let path = format!("permissions/{}/{user}", self.name);
        self.api(Method::PUT, &path, permissions).await;
    }

    /// Limits the routing keys with which Holdover's user may publish to a topic exchange.
    pub async fn permit_topics(&self, exchange: &str, write: &str) {
        let permissions = json!({ "exchange": exchange, "write": write, "read": ".*" });
        let path = format!("topic-permissions/{}/{}", self.name, self.user);
        self.api(Method::PUT, &path, permissions).await;
    }

    /// Waits for an exchange or a queue (`kind` is the plural), and gives the broker's account of it.
    pub async fn describe(&self, kind: &str, name: &str) -> Value {
        let path = format!("{kind}/{}/{name}", self.name);
        self.api(Method::GET, &path, Value::Null).await
    }

    /// Major and minor.
    pub async fn broker_version(&self) -> (u32, u32) {
        let overview = self.api(Method::GET, "overview", Value::Null).await;
        let mut numbers = overview["rabbitmq_version"].as_str().unwrap().split('.').map(|part| part.parse().unwrap());
        (numbers.next().unwrap(), numbers.next().unwrap())
    }

    /// Retries, since the API can lag behind a node that has just started.
    pub async fn api(&self, method: Method, path: &str, body: Value) -> Value {
        eventually(&format!("{method} {path}"), async || {
            let response = request(self.ports.management, method.clone(), path).json(&body).send();
            let response = response.await.map_err(|error| error.to_string())?;
            let status = response.status();
            let text = response.text().await.unwrap();
            if !status.is_success() {
                return Err(format!("{status} {text}"));
            }
            Ok(serde_json::from_str(&text).unwrap_or_default())
        })
        .await
    }
}

impl Drop for Vhost {
    /// Leftover quorum queues would slow the node down for later tests.
    fn drop(&mut self) {
        let (port, path) = (self.ports.management, format!("vhosts/{}", self.name));
        // On RabbitMQ 3, deleting a quorum queue while it starts can break at-least-once dead-lettering for the whole
        // node, and nothing shows when it has started. So the shared node's vhosts go a while later, unwaited for.
        let grace = std::time::Duration::from_secs(if self.has_neighbours { 5 } else { 0 });
        let delete = async move {
            tokio::time::sleep(grace).await;
            let request = request(port, Method::DELETE, &path);
            let _ = request.timeout(std::time::Duration::from_secs(10)).send().await;
        };
        // On a thread, because a runtime cannot be blocked on from inside another.
        let deleting = std::thread::spawn(|| {
            let mut runtime = tokio::runtime::Builder::new_current_thread();
            runtime.enable_all().build().unwrap().block_on(delete);
        });
        if grace.is_zero() {
            let _ = deleting.join();
        }
    }
}

/// A request to the management API at `port`, as `guest`.
pub fn request(port: u16, method: Method, path: &str) -> reqwest::RequestBuilder {
    let url = format!("http://127.0.0.1:{port}/api/{path}");
    let request = http_client().request(method, url);
    request.basic_auth("guest", Some("guest"))
}

pub fn http_client() -> reqwest::Client {
    // Loading the system's certificates would cost more than the request.
    let builder = reqwest::Client::builder().tls_built_in_root_certs(false);
    builder.no_proxy().build().unwrap()
}
