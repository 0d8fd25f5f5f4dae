//! The thread that writes the redb file, so that no commit waits for it.

use std::io;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::thread::{self, JoinHandle};

use super::file::{RedbFile, Tables};
use super::overlay::Overlay;
use crate::store::{Result, StoreError};

struct Job {
    reopen_first: bool,
    overlay: Option<Arc<Overlay>>,
}

pub struct Report {
    pub outcome: Result<()>,
    /// The file as it is now, unless it cannot be read.
    pub reader: Option<Tables>,
}

pub struct Checkpointer {
    worker: Option<(SyncSender<Job>, JoinHandle<RedbFile>)>,
    reports: Receiver<Report>,
    busy: bool,
}

impl Checkpointer {
    pub fn start(mut file: RedbFile) -> io::Result<Self> {
        let (jobs, queue) = mpsc::sync_channel::<Job>(1);
        let (reporter, reports) = mpsc::sync_channel(1);
        let thread = thread::Builder::new().name("checkpoint".into()).spawn(move || {
            for job in queue {
                let _ = reporter.send(run(&mut file, job));
            }
            file
        })?;
        Ok(Self { worker: Some((jobs, thread)), reports, busy: false })
    }

    pub fn is_busy(&self) -> bool {
        self.busy
    }

    pub fn start_unless_busy(&mut self, overlay: &Option<Arc<Overlay>>, reopen_first: bool) {
        if let Some((jobs, _)) = self.worker.as_ref().filter(|_| !self.busy) {
            self.busy = jobs.send(Job { reopen_first, overlay: overlay.clone() }).is_ok();
        }
    }

    pub fn try_finish(&mut self) -> Option<Report> {
        self.reports.try_recv().ok().inspect(|_| self.busy = false)
    }

    /// Waits for the running job, if there is one.
    pub fn finish(&mut self) -> Option<Report> {
        std::mem::take(&mut self.busy).then(|| self.reports.recv().ok()).flatten()
    }

    pub fn stop(&mut self) -> Result<RedbFile> {
        let (jobs, thread) = self.worker.take().ok_or(StoreError::Closed)?;
        drop(jobs);
        thread.join().map_err(|_| StoreError::Closed)
    }
}

impl Drop for Checkpointer {
    fn drop(&mut self) {
        let _ = self.stop();
    }
}

fn run(file: &mut RedbFile, job: Job) -> Report {
    let opened = if job.reopen_first { file.reopen() } else { Ok(()) };
    let outcome = opened.and_then(|()| job.overlay.map_or(Ok(()), |overlay| file.checkpoint(&overlay)));
    // Reopened at once, so that release can go on reading while writing fails.
    if outcome.is_err() {
        let _ = file.reopen();
    }
    match file.tables() {
        Ok(tables) => Report { outcome, reader: Some(tables) },
        Err(error) => Report { outcome: outcome.and(Err(error)), reader: None },
    }
}
