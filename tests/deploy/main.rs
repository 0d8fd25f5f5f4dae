//! Tests of `deploy/` and `grafana/`. Run them with `scripts/test-deploy`, which supplies the tools, the
//! installed binary and a network of their own. They run one at a time, since they use the manifests' ports.

#[path = "../broker/harness/mod.rs"]
#[allow(dead_code, unused_imports, reason = "most of it is for the broker tests")]
mod harness;
mod rig;

mod chart;
mod hosts;
mod monitoring;
mod packaging;
mod sidecars;
