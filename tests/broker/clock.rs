//! Steps of the wall clock. The sidecar runs inside the test here, so that only its own clock moves.

use clap::Parser;
use holdover::clock::Clock;
use holdover::config::{Config, RunFlags, Tables};
use tokio_util::sync::CancellationToken;

use crate::harness::*;

#[derive(Parser)]
struct CommandLine {
    #[command(flatten)]
    flags: RunFlags,
}

#[tokio::test]
async fn a_step_forward_is_noticed_and_a_step_back_loses_and_repeats_nothing() {
    let mut scene = Scene::new().await;
    scene.client.send_all([1, 2].map(|hours| message(hours.to_string()).delay(hours * HOUR))).await;
    scene.holdover.wait_for(PENDING, 2).await;
    scene.holdover.stop().await;

    let given = ["amqp-url", "data-dir", "http-listen", "proxy-listen", "min-free-disk", "delayed-exchange"];
    let arguments = given.map(|flag| format!("--{flag}={}", scene.settings.get(flag)));
    let flags = CommandLine::parse_from([String::new()].into_iter().chain(arguments)).flags;
    let (clock, stop) = (Clock::default(), CancellationToken::new());
    let sidecar = holdover::sidecar::run(Config::new(flags, Tables::default()).unwrap(), clock.clone(), stop.clone());
    let steps = async {
        assert!(scene.flush().await.is_empty());
        clock.step(HOUR);
        let stepped = now_ms();
        scene.inbox.expect("1").await.assert_on_time(stepped);

        clock.step(-5 * HOUR);
        scene.assert_delays_work().await;
        clock.step(6 * HOUR);
        scene.inbox.expect("2").await;
        assert!(scene.flush().await.is_empty());
        stop.cancel();
    };
    tokio::join!(sidecar, steps).0.unwrap();
}
