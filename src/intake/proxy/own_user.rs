//! What the port does under Holdover's own login, in whichever vhost a client has opened.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::future::OptionFuture;
use tokio::sync::{mpsc, oneshot};

use crate::amqp::probe::Questions;
use crate::amqp::{BrokerError, Closed, Control, Link};
use crate::context::Context;
use crate::intake::{Entrance, Entrances};
use crate::topology::declare;

/// The connection for asking is closed after this long without a question.
const IDLE: Duration = Duration::from_secs(30);

type Question = (Arc<Questions>, oneshot::Sender<Result<(), BrokerError>>);

pub struct OwnUser {
    context: Arc<Context>,
    pub entrances: Arc<Entrances>,
    askers: Mutex<HashMap<String, mpsc::Sender<Question>>>,
}

impl OwnUser {
    pub fn new(context: Arc<Context>, entrances: Arc<Entrances>) -> Self {
        Self { context, entrances, askers: Mutex::default() }
    }

    /// The vhost's entrance. One that Holdover may not use is not opened, since it would try for ever.
    pub async fn entrance(&self, vhost: &str) -> Result<Arc<Entrance>, Arc<BrokerError>> {
        if let Some(entrance) = self.entrances.get(vhost) {
            return Ok(entrance);
        }
        let control = Control::connect(&self.context.broker, vhost, "topology").await?;
        let declared = declare::ingress(&control).await;
        control.close().await;
        declared?;
        // From now on the store names the vhost, which has it served again after a restart.
        let _ = self.context.store.schedule(vhost).await;
        Ok(self.entrances.open(vhost))
    }

    pub async fn ask(&self, vhost: &str, questions: Questions) -> Result<(), BrokerError> {
        let questions = Arc::new(questions);
        loop {
            let (sender, answer) = oneshot::channel();
            let _ = self.asker(vhost).send((questions.clone(), sender)).await;
            // No answer means that the asker was just ending.
            if let Ok(answer) = answer.await {
                return answer;
            }
        }
    }

    fn asker(&self, vhost: &str) -> mpsc::Sender<Question> {
        let mut askers = self.askers.lock().expect("no holder panics");
        askers.retain(|_, asker| !asker.is_closed());
        let start = || {
            let (sender, questions) = mpsc::channel(64);
            tokio::spawn(answer_all(self.context.clone(), vhost.to_owned(), questions));
            sender
        };
        askers.entry(vhost.into()).or_insert_with(start).clone()
    }

    /// What to tell a client when the broker refuses Holdover. The fix comes first, since a reply text is short.
    pub fn explain(&self, what: &str, error: &BrokerError) -> Closed {
        let user = self.context.broker.user();
        match error.closed().filter(|closed| closed.code != Closed::CONNECTION_FORCED) {
            Some(closed) if closed.text.contains("user_id") => Closed::new(
                Closed::ACCESS_REFUSED,
                format!("Holdover's user '{user}' needs the impersonator tag to release a message with this user_id"),
            ),
            Some(closed) => {
                let words = closed.text.split_once(" - ").map_or(&*closed.text, |(_, words)| words);
                Closed::new(
                    Closed::ACCESS_REFUSED,
                    format!("Holdover's user '{user}' needs permission to {what}: {words}"),
                )
            }
            None => Closed::new(Closed::INTERNAL_ERROR, format!("Holdover cannot {what}: {error}")),
        }
    }
}

async fn answer_all(context: Arc<Context>, vhost: String, mut queue: mpsc::Receiver<Question>) {
    let mut link = None::<Link>;
    loop {
        let question = tokio::select! {
            biased;
            Some(event) = OptionFuture::from(link.as_mut().map(Link::next)) => {
                link.take_if(|_| event.is_err());
                continue;
            }
            question = tokio::time::timeout(IDLE, queue.recv()) => question.ok().flatten(),
        };
        let Some((questions, sender)) = question else { break };
        let answer = async {
            let link = match &mut link {
                Some(link) => link,
                unconnected => unconnected.insert(Link::connect(&context.broker, &vhost, "permission check").await?),
            };
            link.ask(1, &questions).await
        };
        let answer = answer.await;
        link.take_if(|_| !matches!(answer, Ok(()) | Err(BrokerError::Refused(_))));
        let _ = sender.send(answer);
    }
    drop(queue);
    OptionFuture::from(link.map(Link::close)).await;
}
