//! The reasons why Holdover is not ready, each logged when it changes.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::time::{Duration, Instant};

use tokio::sync::watch;

/// A problem that lasts is logged again this often.
const REMINDER: Duration = Duration::from_secs(60);

/// By vhost and task.
type Problems = BTreeMap<(String, String), String>;

#[derive(Clone, Debug, Default)]
pub struct Health(watch::Sender<Problems>);

impl Health {
    /// Registers a task, which counts as not ready until it says otherwise.
    pub fn check(&self, vhost: &str, task: &str) -> Check {
        let check = Check { health: self.clone(), name: (vhost.into(), task.into()), logged: None };
        check.set(Some("starting".into()));
        check
    }

    /// One line for each problem in a vhost that `matters`.
    pub fn problems(&self, matters: impl Fn(&str) -> bool) -> Vec<String> {
        let problems = self.0.borrow();
        let relevant = problems.iter().filter(|((vhost, _), _)| matters(vhost));
        relevant.map(|((vhost, task), problem)| format!("{task} in vhost {vhost:?}: {problem}")).collect()
    }
}

/// One task's entry in [`Health`], which goes when this is dropped.
#[derive(Debug)]
pub struct Check {
    health: Health,
    name: (String, String),
    logged: Option<(String, Instant)>,
}

impl Check {
    pub fn pass(&mut self) {
        let (vhost, task) = &self.name;
        if self.logged.take().is_some() {
            tracing::info!(vhost, task, "working again");
        }
        self.set(None);
    }

    pub fn fail(&mut self, problem: impl Display) {
        let ((vhost, task), problem) = (&self.name, problem.to_string());
        if !self.logged.as_ref().is_some_and(|(logged, at)| *logged == problem && at.elapsed() < REMINDER) {
            tracing::warn!(vhost, task, problem, "not working; will keep trying");
            self.logged = Some((problem.clone(), Instant::now()));
        }
        self.set(Some(problem));
    }

    /// From now on this task's problems are logged, but leave Holdover ready.
    pub fn detach(&mut self) {
        self.set(None);
        self.health = Health::default();
    }

    fn set(&self, problem: Option<String>) {
        self.health.0.send_modify(|problems| match problem {
            Some(problem) => drop(problems.insert(self.name.clone(), problem)),
            None => drop(problems.remove(&self.name)),
        });
    }
}

impl Drop for Check {
    fn drop(&mut self) {
        self.set(None);
    }
}
