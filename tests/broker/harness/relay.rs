//! A second address for a broker, which a test can cut.

use std::net::Ipv4Addr;
use std::sync::{Arc, Mutex};

use tokio::net::{TcpListener, TcpStream};
use tokio::task::AbortHandle;

/// Keeps its port while cut, so that no other process can come to answer there.
pub struct Relay {
    pub port: u16,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    cut: bool,
    connections: Vec<AbortHandle>,
}

impl Relay {
    pub async fn to(target: u16) -> Relay {
        Relay::at(0, target).await
    }

    /// Listens at `port` for as long as the test runs, even if it is dropped.
    pub async fn at(port: u16, target: u16) -> Relay {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port)).await.unwrap();
        let port = listener.local_addr().unwrap().port();
        let state = Arc::<Mutex<State>>::default();
        tokio::spawn(serve(listener, target, state.clone()));
        Relay { port, state }
    }

    /// Drops every connection, and each new one.
    pub fn cut(&self) {
        let mut state = self.state.lock().unwrap();
        state.cut = true;
        state.connections.iter().for_each(AbortHandle::abort);
    }

    pub fn mend(&self) {
        self.state.lock().unwrap().cut = false;
    }

    /// How many connections it has ever passed on.
    pub fn connections(&self) -> usize {
        self.state.lock().unwrap().connections.len()
    }
}

async fn serve(listener: TcpListener, target: u16, state: Arc<Mutex<State>>) {
    while let Ok((client, _)) = listener.accept().await {
        let mut state = state.lock().unwrap();
        if !state.cut {
            let connection = tokio::spawn(forward(client, target));
            state.connections.push(connection.abort_handle());
        }
    }
}

async fn forward(mut client: TcpStream, target: u16) -> std::io::Result<(u64, u64)> {
    let mut server = TcpStream::connect((Ipv4Addr::LOCALHOST, target)).await?;
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    tokio::io::copy_bidirectional(&mut client, &mut server).await
}
