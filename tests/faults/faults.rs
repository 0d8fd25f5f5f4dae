//! The faults. Each strikes both fleets at once where it can, lasts a while, and is mended.

use std::time::Duration;

use futures_util::future::join_all;
use rand::Rng;
use rand::rngs::StdRng;
use rustix::process::Signal;
use tokio::time::sleep;

use crate::clients::TOKEN;
use crate::cluster::{Cluster, Node, SIZE};
use crate::database::Database;
use crate::fleet::{Fleet, Sidecar};
use crate::harness::{INGRESS, STORE_BLOCKED, run};

/// For a fault that its peers notice at once.
const BRIEF: Duration = Duration::from_secs(3);
/// For a silent one: long enough for heartbeats and leases to run out.
const LONG: Duration = Duration::from_secs(15);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fault {
    KillSidecar,
    FreezeSidecar,
    CutOffSidecar,
    KillNode,
    FreezeNode,
    CutOffNode,
    RestartAllInTurn,
    DeleteDisk,
    RestartPostgres,
    PromoteStandby,
    MemoryAlarm,
    FillDisk,
    Handover,
}

impl Fault {
    pub const ALL: [Fault; 13] = {
        use Fault::*;
        [
            KillSidecar,
            FreezeSidecar,
            CutOffSidecar,
            KillNode,
            FreezeNode,
            CutOffNode,
            RestartAllInTurn,
            DeleteDisk,
            RestartPostgres,
            PromoteStandby,
            MemoryAlarm,
            FillDisk,
            Handover,
        ]
    };
}

/// Fields drop in this order.
pub struct World {
    /// On redb, and on PostgreSQL.
    pub fleets: [Fleet; 2],
    database: Database,
    cluster: Cluster,
}

impl World {
    pub async fn start() -> World {
        let (cluster, database) = tokio::join!(Cluster::start(), Database::start());
        let fleets =
            tokio::join!(Fleet::start(&cluster, "redb", None), Fleet::start(&cluster, "postgres", Some(&database)));
        World { fleets: fleets.into(), database, cluster }
    }

    /// Returns when messages go through every way in again.
    pub async fn recover(&self) {
        self.cluster.wait_until_whole().await;
        join_all(self.fleets.iter().map(|fleet| fleet.clients.probe())).await;
    }

    /// With `aim`, it strikes where it hurts most: at the consumer of an ingress queue, or at that queue's leader.
    pub async fn strike(&mut self, fault: Fault, aim: bool, rng: &mut StdRng) {
        let (mut sidecars, mut node) = ([rng.random_range(0..SIZE); 2], rng.random_range(0..SIZE));
        let vhost = self.fleets[rng.random_range(0..2)].name;
        if aim || fault == Fault::Handover {
            sidecars = tokio::join!(self.fleets[0].busiest(), self.fleets[1].busiest()).into();
            node = self.cluster.leader(vhost, INGRESS).await;
        }
        let (Self { fleets: [local, shared], database, cluster }, [on_redb, on_postgres]) = (self, sidecars);
        match fault {
            Fault::KillSidecar | Fault::FreezeSidecar | Fault::CutOffSidecar => {
                let victims = [&mut local.sidecars[on_redb], &mut shared.sidecars[on_postgres]];
                join_all(victims.map(|sidecar| strike_sidecar(fault, sidecar))).await;
            }
            Fault::KillNode => interrupt(&cluster.nodes[node], "kill", BRIEF, "start").await,
            Fault::FreezeNode => interrupt(&cluster.nodes[node], "freeze", LONG, "thaw").await,
            Fault::CutOffNode => for_a_while(LONG, |is_cut| cluster.set_cut(node, is_cut)).await,
            Fault::RestartAllInTurn => {
                for sidecar in local.sidecars.iter_mut().chain(&mut shared.sidecars) {
                    sidecar.stop().await;
                    sidecar.start_again().await;
                }
                for node in &cluster.nodes {
                    interrupt(node, "stop", Duration::ZERO, "start").await;
                }
            }
            Fault::DeleteDisk => strike_sidecar(fault, &mut shared.sidecars[on_postgres]).await,
            Fault::RestartPostgres => database.crash_and_restart(BRIEF).await,
            Fault::PromoteStandby => database.fail_over().await,
            Fault::MemoryAlarm => {
                cluster.nodes[node].script("ctl", &["set_vm_memory_high_watermark", "absolute", "1MB"]).await;
                sleep(2 * BRIEF).await;
                cluster.nodes[node].script("ctl", &["set_vm_memory_high_watermark", "0.6"]).await;
            }
            Fault::FillDisk => {
                let sidecar = &local.sidecars[on_redb];
                sidecar.set_disk_full(true);
                sidecar.process.wait_for(STORE_BLOCKED, 1).await;
                sleep(2 * BRIEF).await;
                sidecar.set_disk_full(false);
            }
            Fault::Handover => {
                let heir = &local.sidecars[(on_redb + rng.random_range(1..SIZE)) % SIZE];
                let (from, to) = (local.sidecars[on_redb].admin_url().await, heir.admin_url().await);
                run(&["handover", "--url", &from, "--url", &to, "--token", TOKEN], &[]).await.assert(0, &[]);
            }
        }
    }
}

async fn strike_sidecar(fault: Fault, sidecar: &mut Sidecar) {
    match fault {
        Fault::FreezeSidecar => {
            for_a_while(LONG, |is_frozen| sidecar.process.signal(if is_frozen { Signal::STOP } else { Signal::CONT }))
                .await;
        }
        Fault::CutOffSidecar => for_a_while(LONG, |is_cut| sidecar.set_cut(is_cut)).await,
        _ => {
            sidecar.kill().await;
            if fault == Fault::DeleteDisk {
                sidecar.replace_disk();
            }
            sleep(BRIEF).await;
            sidecar.start_again().await;
        }
    }
}

async fn for_a_while(duration: Duration, set: impl Fn(bool)) {
    set(true);
    sleep(duration).await;
    set(false);
}

async fn interrupt(node: &Node, verb: &str, duration: Duration, remedy: &str) {
    node.script(verb, &[]).await;
    sleep(duration).await;
    node.script(remedy, &[]).await;
}
