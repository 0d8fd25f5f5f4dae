//! The ways in. Each turns what it receives into operations on the store, and acknowledges once they are durable.

mod consumer;
mod entrance;
pub mod ingress;

pub use entrance::{Entrance, Entrances};
