//! A publisher that keeps going in the background while a test breaks things.

use lapin::Confirmation;
use tokio::sync::watch;
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;

use super::client::Client;
use super::inbox::Arrival;
use super::message::message;
use super::wait::within;

const IN_FLIGHT: usize = 50;
/// Short, so that intake and release are both busy at any moment.
const LONGEST_DELAY_MS: i64 = 300;

pub struct Load {
    progress: watch::Receiver<usize>,
    stop: CancellationToken,
    publisher: JoinHandle<Ledger>,
}

/// For each numbered message, its earliest due time and whether the broker confirmed it.
pub struct Ledger(Vec<(i64, bool)>);

impl Load {
    /// Publishes until `finish`, or until a publish fails.
    pub fn start(client: Client) -> Load {
        let (report, progress) = watch::channel(0);
        let stop = CancellationToken::new();
        let publisher = tokio::spawn(publish(client, report, stop.clone()));
        Load { progress, stop, publisher }
    }

    /// Returns at a random moment, some hundreds of messages from now.
    pub async fn run_for_a_while(&mut self) {
        let goal = *self.progress.borrow() + rand::random_range(300..900);
        let reached = self.progress.wait_for(|sent| *sent >= goal);
        within("the load", reached).await.expect("a publish failed");
    }

    pub async fn finish(self) -> Ledger {
        self.stop.cancel();
        self.publisher.await.unwrap()
    }
}

async fn publish(client: Client, report: watch::Sender<usize>, stop: CancellationToken) -> Ledger {
    let mut ledger = Vec::new();
    while !stop.is_cancelled() {
        let delays = [(); IN_FLIGHT].map(|()| rand::random_range(1..=LONGEST_DELAY_MS));
        let numbered = delays.into_iter().zip(ledger.len()..);
        let batch: Vec<_> = numbered.map(|(delay, number)| message(number.to_string()).delay(delay)).collect();
        let sent = super::now_ms();
        for (delay, outcome) in delays.into_iter().zip(client.try_send_all(batch).await) {
            let confirmed = matches!(outcome, Ok(Confirmation::Ack(None)));
            ledger.push((sent + delay, confirmed));
            if !confirmed {
                stop.cancel();
            }
        }
        report.send_replace(ledger.len());
    }
    Ledger(ledger)
}

impl Ledger {
    /// Asserts that every confirmed message arrived and none early. Gives the number of repeats.
    #[track_caller]
    pub fn check(&self, arrivals: &[Arrival]) -> usize {
        let mut copies = vec![0_usize; self.0.len()];
        for arrival in arrivals {
            arrival.assert_not_before(self.0[arrival.number()].0);
            copies[arrival.number()] += 1;
        }
        let lost: Vec<_> = (0..self.0.len()).filter(|&number| self.0[number].1 && copies[number] == 0).collect();
        assert!(lost.is_empty(), "of {}, lost {lost:?}", self.0.len());
        copies.iter().map(|copies| copies.saturating_sub(1)).sum()
    }
}
