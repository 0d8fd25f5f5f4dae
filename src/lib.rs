//! Holdover holds RabbitMQ messages until they are due.
//!
//! A message comes in through `intake`, waits in the `store` and leaves through `release`.
//! Each module imports only from the groups above its own.

pub mod clock;
pub mod codec;
pub mod crowd;
pub mod text_file;

pub mod message;

pub mod amqp;
pub mod status;

pub mod store;

pub mod context;

pub mod topology;

pub mod intake;

pub mod release;

pub mod admin;

pub mod migrate;

pub mod config;

pub mod doctor;
pub mod sidecar;

pub mod cli;

/// Settings for a property test that runs the same cases every time.
#[cfg(test)]
fn seeded(cases: u32) -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
