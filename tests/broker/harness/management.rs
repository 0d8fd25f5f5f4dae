//! The management API, as `guest` and as an operator would reach it.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use holdover::amqp::management::Management;
use holdover::amqp::{Broker, BrokerSettings, Control, Node};
use serde_json::Value;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use super::Vhost;

impl Vhost {
    pub fn admin_url(&self) -> String {
        admin_url_at(self.ports.management)
    }

    pub fn admin(&self) -> Management {
        Management::new(&self.admin_url(), self.as_guest().into(), None).unwrap()
    }

    pub async fn control(&self) -> Control {
        Control::connect(&self.as_guest(), &self.name, "test").await.unwrap()
    }

    fn as_guest(&self) -> Broker {
        Broker::new(BrokerSettings::from(self.guest_url().parse::<Node>().unwrap())).unwrap()
    }

    pub async fn import(&self, definitions: &Value) {
        self.admin().post(&["definitions", &self.name], definitions).await.unwrap();
    }

    /// Like [`Vhost::admin_url`], but the connection breaks in place of the answer to the last of `changes`.
    ///
    /// A change is any request but a `GET`.
    pub async fn admin_url_lasting(&self, changes: usize) -> String {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (url, target) = (admin_url_at(listener.local_addr().unwrap().port()), self.ports.management);
        let left = Arc::new(AtomicUsize::new(changes));
        tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                tokio::spawn(relay(client, target, left.clone()));
            }
        });
        url
    }
}

fn admin_url_at(port: u16) -> String {
    format!("http://guest:guest@127.0.0.1:{port}")
}

async fn relay(mut client: TcpStream, target: u16, left: Arc<AtomicUsize>) -> std::io::Result<()> {
    let mut server = TcpStream::connect(("127.0.0.1", target)).await?;
    let (mut request, mut answer) = (vec![0; 1 << 16], vec![0; 1 << 16]);
    loop {
        tokio::select! {
            read = client.read(&mut request) => {
                let request @ [_, ..] = &request[..read?] else { return Ok(()) };
                if ["PUT /", "POST /", "DELETE /"].iter().any(|method| request.starts_with(method.as_bytes())) {
                    left.fetch_sub(1, Ordering::Relaxed);
                }
                server.write_all(request).await?;
            }
            read = server.read(&mut answer) => match read? {
                length if length > 0 && left.load(Ordering::Relaxed) > 0 => client.write_all(&answer[..length]).await?,
                _ => return Ok(()),
            },
        }
    }
}
