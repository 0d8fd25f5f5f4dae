//! Waiting for events, with a deadline.

use std::time::Duration;

/// Long enough for a busy machine; only a failing test waits this long.
const PATIENCE: Duration = Duration::from_secs(60);

pub async fn within<T>(what: &str, event: impl Future<Output = T>) -> T {
    match tokio::time::timeout(PATIENCE, event).await {
        Ok(value) => value,
        Err(_) => panic!("timed out waiting for {what}"),
    }
}

/// Polls `check` until it is `Ok`. On a timeout, the last `Err` says what was seen instead.
pub async fn eventually<T>(what: &str, mut check: impl AsyncFnMut() -> Result<T, String>) -> T {
    let deadline = tokio::time::Instant::now() + PATIENCE;
    loop {
        match within(what, check()).await {
            Ok(value) => return value,
            Err(seen) if tokio::time::Instant::now() > deadline => {
                panic!("timed out waiting for {what}; last saw: {seen}")
            }
            Err(_) => tokio::time::sleep(Duration::from_millis(50)).await,
        }
    }
}

/// Waits for a due time to pass, for tests in which nothing is running that could report it.
pub async fn wait_until(epoch_ms: i64) {
    let remaining = (epoch_ms - super::now_ms()).try_into().unwrap_or(0);
    tokio::time::sleep(Duration::from_millis(remaining)).await;
}
