//! What a release consists of.

use crate::rig::{Container, Tool, path, read};

const VERSION: &str = env!("CARGO_PKG_VERSION");

#[tokio::test]
async fn every_file_names_the_crates_version() {
    Container::of_image().exec(&["holdover", "--version"]).await.assert(0, &[&format!("holdover {VERSION}\n")]);
    for (file, before) in [
        ("CHANGELOG.md", "## "),
        ("deploy/Dockerfile", "holdover:"),
        ("deploy/compose/compose.yaml", "image: holdover:"),
        ("deploy/helm/holdover/Chart.yaml", "appVersion: "),
        ("deploy/kubernetes/operator/kustomization.yaml", "newTag: "),
        ("deploy/kubernetes/statefulset/kustomization.yaml", "newTag: "),
        ("docs/kubernetes.md", "holdover:"),
    ] {
        assert!(read(file).contains(&format!("{before}{VERSION}")), "{file}");
    }
}

#[tokio::test]
async fn the_github_workflow_is_valid() {
    Tool::new("actionlint", &[&path(".github/workflows/ci.yml")]).run().await;
}
