//! The admin API, the commands that use it, and the console.

mod api;
mod backup;
mod browser;
mod commands;
mod console;
mod operator;
mod schema;
mod several;

use self::operator::Operator;
use crate::harness::*;

async fn scene() -> (Scene, Operator) {
    let scene = Scene::new().await;
    let operator = Operator::of(&scene.holdover, &scene.settings).await;
    (scene, operator)
}

/// A scene whose exchange `lost` has no bindings, so that what falls due there is parked at once.
async fn scene_with_dead_end() -> (Scene, Operator) {
    let scene =
        Scene::with(|settings| settings.set("redeclare-grace", "0s").and("delayed-exchange", "lost:topic")).await;
    let operator = Operator::of(&scene.holdover, &scene.settings).await;
    (scene, operator)
}

const DEAD_END: &str = "holdover.to.lost";
