//! The memory, CPU time and disk that something uses. What needs Linux's `/proc` is `None` elsewhere.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Instant;

use crate::report::Figures;

pub const MIB: f64 = (1 << 20) as f64;
/// The unit of the times in `/proc`, whatever the kernel's own tick.
const TICKS_PER_SECOND: f64 = 100.0;

#[derive(Clone, Copy)]
pub struct Process(pub u32);

impl Process {
    pub fn resident_mib(self) -> Option<f64> {
        self.status_mib("VmRSS:")
    }

    pub fn peak_resident_mib(self) -> Option<f64> {
        self.status_mib("VmHWM:")
    }

    fn status_mib(self, field: &str) -> Option<f64> {
        let status = fs::read_to_string(format!("/proc/{}/status", self.0)).ok()?;
        let kib: f64 = status.split_once(field)?.1.split_whitespace().next()?.parse().ok()?;
        Some(kib / 1024.0)
    }

    fn cpu_seconds(self) -> Option<f64> {
        cpu_seconds(&self.0.to_string())
    }
}

fn cpu_seconds(task: &str) -> Option<f64> {
    let stat = fs::read_to_string(format!("/proc/{task}/stat")).ok()?;
    // User and system time, counted from the end of the name, which may hold spaces.
    let times = stat.rsplit_once(')')?.1.split_whitespace().skip(11).take(2);
    Some(times.map(|ticks| ticks.parse::<f64>().ok()).sum::<Option<f64>>()? / TICKS_PER_SECOND)
}

/// The space that is allocated to the `wanted` files under `path`. A sparse file's length would say more.
pub fn allocated_bytes(path: &Path, wanted: fn(&Path) -> bool) -> f64 {
    match fs::read_dir(path) {
        Ok(entries) => entries.flatten().map(|entry| allocated_bytes(&entry.path(), wanted)).sum(),
        Err(_) if wanted(path) => fs::metadata(path).map_or(0.0, |file| file.blocks() as f64 * 512.0),
        Err(_) => 0.0,
    }
}

/// The CPU time that the generator and Holdover spend from now on.
pub struct CpuMeter {
    start: Instant,
    generator: Option<f64>,
    holdover: Option<(Process, f64)>,
}

impl CpuMeter {
    pub fn start(holdover: Option<Process>) -> Self {
        let holdover = holdover.and_then(|process| Some((process, process.cpu_seconds()?)));
        Self { start: Instant::now(), generator: cpu_seconds("thread-self"), holdover }
    }

    pub fn read(&self, messages: u64) -> Figures {
        let generator = self.generator.and_then(|before| Some(cpu_seconds("thread-self")? - before));
        let holdover = self.holdover.and_then(|(process, before)| Some(process.cpu_seconds()? - before));
        Figures::default()
            .with("generator, % of a core", generator.map(|spent| spent * 100.0 / self.start.elapsed().as_secs_f64()))
            .with("Holdover's CPU, µs each", holdover.map(|spent| spent * 1e6 / messages as f64))
    }
}
