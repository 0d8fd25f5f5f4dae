//! What stands in for a container engine and a kubelet, and the real servers around them.

mod cluster;
mod container;
mod network;
mod pod;
mod prometheus;
mod tool;

pub use cluster::{Namespace, find};
pub use container::{Container, dockerfile};
pub use network::{Network, wait_for_status};
pub use pod::Pod;
pub use prometheus::Prometheus;
pub use tool::{Tool, items, path, read, setting, string, strings};
