//! Who waits for which marker to come through the ingress queue.

use std::collections::HashMap;
use std::sync::Mutex;

use tokio::sync::oneshot;

/// Names a marker. Its upper half is the address of the sidecar that waits for it.
pub type Token = u128;

/// The routing key under which the sender of a marker takes answers.
pub fn sender_of(token: Token) -> String {
    format!("{:016x}", token >> 64)
}

pub struct Markers {
    /// What all of this sidecar's tokens start with.
    base: Token,
    awaited: Mutex<HashMap<Token, oneshot::Sender<()>>>,
}

impl Markers {
    pub fn new() -> Self {
        Self { base: rand::random::<Token>() << 64, awaited: Mutex::default() }
    }

    pub fn address(&self) -> String {
        sender_of(self.base)
    }

    pub fn is_own(&self, token: Token) -> bool {
        token >> 64 == self.base >> 64
    }

    /// A new token, and the news of its arrival.
    pub fn expect(&self) -> (Token, oneshot::Receiver<()>) {
        let (token, (watcher, arrival)) = (self.base | Token::from(rand::random::<u64>()), oneshot::channel());
        let mut awaited = self.awaited.lock().expect("no holder panics");
        awaited.retain(|_, watcher| !watcher.is_closed());
        awaited.insert(token, watcher);
        (token, arrival)
    }

    pub fn handle_arrival(&self, token: Token) {
        if let Some(watcher) = self.awaited.lock().expect("no holder panics").remove(&token) {
            let _ = watcher.send(());
        }
    }
}
