//! The ways in. Each turns what it receives into operations on the store, and acknowledges once they are durable.

mod adopted;
mod consumer;
mod entrance;
pub mod ingress;
mod inlets;
mod parking;
pub mod proxy;

pub use entrance::{Entrance, Entrances, Source};
