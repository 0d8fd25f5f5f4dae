//! The table of endpoints.

use std::sync::Arc;

use axum::handler::Handler;
use axum::routing::{self, MethodRouter};

use super::changes::{self, Change};
use super::handover::{self, Step};
use super::parameters::*;
use super::{Api, openapi, reads, transfer};

pub struct Endpoint {
    pub method: &'static str,
    pub path: &'static str,
    pub name: &'static str,
    pub about: &'static str,
    pub input: Input,
    pub answer: Answer,
    pub handler: MethodRouter<Arc<Api>>,
}

/// What an endpoint accepts.
#[derive(Clone, Copy, Default)]
pub struct Input {
    pub groups: &'static [&'static [Parameter]],
    pub takes_lines: bool,
}

impl Input {
    pub fn parameters(self) -> impl Iterator<Item = &'static Parameter> {
        self.groups.iter().copied().flatten()
    }
}

#[derive(Clone, Copy)]
pub enum Answer {
    /// With the name of its schema.
    Json(&'static str),
    Lines,
    Bytes,
}

pub fn all() -> Vec<Endpoint> {
    const BULK: &[Parameter] = &[DRY_RUN, APPROVE];
    const STANDING: Answer = Answer::Json("Standing");
    vec![
        get("/stats", "stats", reads::stats, Answer::Json("Stats"))
            .with(&[&[VHOST]], "Counts by exchange, and what is not working"),
        get("/histogram", "histogram", reads::histogram, Answer::Json("Histogram"))
            .with(&[&[VHOST, FROM, MINUTES, BINS]], "Pending messages by due time"),
        get("/messages", "list", reads::list, Answer::Json("Page"))
            .with(&[SELECTION, &[STATE, REASON, LIMIT, AFTER]], "Pending and parked messages, in due order"),
        get("/messages/{id}", "show", reads::show, Answer::Json("Message"))
            .with(&[], "One message, with up to 64 KiB of its body"),
        get("/messages/{id}/body", "body", reads::body, Answer::Bytes).with(&[], "One message's whole body"),
        change(Change::Cancel, "cancel").with(
            &[SELECTION, &[DRY_RUN]],
            "Remove the messages with a key, id, message_id or correlation_id. Those counted are never delivered",
        ),
        change(Change::Reschedule, "reschedule")
            .with(&[SELECTION, &[TO], BULK], "Give pending messages a new due time"),
        change(Change::Release, "release").with(&[SELECTION, BULK], "Make pending messages due now"),
        change(Change::Purge, "purge").with(&[SELECTION, BULK], "Remove pending messages, even with no broker"),
        post("/pause", "pause", changes::pause::<true>, Answer::Json("Pause"))
            .with(&[&[VHOST, ONE_EXCHANGE]], "Stop releasing to an exchange, across restarts"),
        post("/resume", "resume", changes::pause::<false>, Answer::Json("Pause"))
            .with(&[&[VHOST, ONE_EXCHANGE]], "Release to a paused exchange again"),
        get("/parked", "listParked", reads::list_parked, Answer::Json("Page"))
            .with(&[SELECTION, &[REASON, LIMIT, AFTER]], "Parked messages, in due order"),
        change(Change::Replay, "replay").with(&[SELECTION, &[REASON], BULK], "Make parked messages pending again"),
        change(Change::Drop, "drop").with(&[SELECTION, &[REASON], BULK], "Remove parked messages"),
        get("/export", "export", transfer::export, Answer::Lines)
            .with(&[SELECTION, &[END_LINE]], "Pending and parked messages as of one moment, one a line"),
        post("/import", "import", transfer::import, Answer::Json("Imported"))
            .with(&[&[ONLY_VHOST, FIRST_LINE]], "Add the exported messages whose id and key are new")
            .taking_lines(),
        get("/handover", "ownership", |api, query| handover::take_step(api, query, Step::Look), STANDING)
            .with(&[&[VHOST]], "Which sidecar owns the vhost's keys"),
        post("/handover/begin", "beginHandover", |api, query| handover::take_step(api, query, Step::Begin), STANDING)
            .with(&[&[VHOST]], "Become owner, but take nothing from the queues until the handover is finished"),
        get("/handover/keyed", "exportKeyed", handover::export_keyed, Answer::Lines)
            .with(&[&[VHOST]], "The keyed messages of a sidecar that is not the owner, for the owner to import"),
        post("/handover/forget", "forgetKeyed", handover::forget, Answer::Json("Outcome"))
            .with(&[&[VHOST]], "Remove the messages that the owner has imported")
            .taking_lines(),
        post(
            "/handover/finish",
            "finishHandover",
            |api, query| handover::take_step(api, query, Step::Finish),
            STANDING,
        )
        .with(&[&[VHOST]], "Start taking from the queues as the new owner"),
        post("/handover/force", "forceHandover", |api, query| handover::take_step(api, query, Step::Force), STANDING)
            .with(&[&[VHOST]], "Become owner without the keyed messages, unless the owner is present"),
        get("/openapi.json", "openapi", openapi::serve, Answer::Json("OpenApi")).with(&[], "This document"),
    ]
}

fn get<T: 'static>(
    path: &'static str,
    name: &'static str,
    handler: impl Handler<T, Arc<Api>>,
    answer: Answer,
) -> Endpoint {
    Endpoint { method: "get", path, name, about: "", input: Input::default(), answer, handler: routing::get(handler) }
}

fn post<T: 'static>(
    path: &'static str,
    name: &'static str,
    handler: impl Handler<T, Arc<Api>>,
    answer: Answer,
) -> Endpoint {
    Endpoint { method: "post", path, name, about: "", input: Input::default(), answer, handler: routing::post(handler) }
}

fn change(change: Change, name: &'static str) -> Endpoint {
    post(change.path(), name, move |api, query| changes::change(api, query, change), Answer::Json("Outcome"))
}

impl Endpoint {
    fn with(self, groups: &'static [&'static [Parameter]], about: &'static str) -> Self {
        Self { input: Input { groups, ..self.input }, about, ..self }
    }

    fn taking_lines(self) -> Self {
        Self { input: Input { takes_lines: true, ..self.input }, ..self }
    }
}
