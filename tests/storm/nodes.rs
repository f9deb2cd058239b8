//! The nodes on their machines. It lands each blow, and starts whatever has stopped, as a supervisor would.

use std::collections::BTreeMap;
use std::fs::File;

use fastrand::Rng;
use rustix::process::Signal;

use super::machine::Condition;
use super::network::{Tampering, Troubles};
use super::rig::Rig;
use super::schedule::{Blow, FOUNDERS, Fault, VISITOR};
use crate::harness::{Cluster, Process, Rot, files_by_kind, released_binary, tested_binary};

/// Small files and logs and a fast scrub, so that a few minutes have all that takes days in production.
const SETTINGS: &[&str] = &[
    "compaction.interval.ms=200",
    "cache.bytes=1MiB",
    "raft.log.bytes=128KiB",
    "scrub.bytes.per.second=256MiB",
    "leader.return.ms=3s",
    "replica.rest.ms=10",
    "resize.grace.ms=15s",
    "log.level=debug",
    "replica.lag.time.max.ms=3s",
    "write.timeout.ms=3s",
    "group.consumer.session.timeout.ms=2s",
    "auto.create.topics.enable=false",
];

/// The last release does not know these. Stalled readers fill a small budget, and erasure rewrites files all the time.
const NEW_SETTINGS: [&str; 2] = ["--set=fetch.buffer.bytes=16MiB", "--set=erase.within.ms=1m"];

#[derive(Default)]
struct Node {
    process: Option<Process>,
    is_frozen: bool,
    has_rotted: bool,
    runs_release: bool,
    /// It has been told to stop, and so may exit 0.
    is_stopping: bool,
}

pub struct Nodes {
    nodes: BTreeMap<u32, Node>,
    planted_bug: String,
    rng: Rng,
    /// Whether the visitor is meant to be a member, and whether it may be one.
    pub wants_visitor: bool,
    pub has_visitor: bool,
    /// Each line that a node has logged or that says what was done to it, after its time.
    log: Vec<String>,
    /// What no fault excuses: a panic, an exit, or damage that the node has done to itself.
    pub failures: Vec<String>,
    pub rig: Rig,
}

impl Nodes {
    pub async fn new(seed: u64, planted_bug: &str) -> Self {
        let mut rig = Rig::around(Cluster::unstarted(3).await).await;
        rig.cluster.set(SETTINGS);
        Self {
            nodes: (1..=VISITOR).map(|id| (id, Node::default())).collect(),
            planted_bug: planted_bug.into(),
            rng: Rng::with_seed(seed),
            wants_visitor: false,
            has_visitor: false,
            log: Vec::new(),
            failures: Vec::new(),
            rig,
        }
    }

    /// Has the nodes that a schedule upgrades begin as the last release.
    pub fn prepare(&mut self, blows: &[Blow]) {
        let upgrades = blows.iter().filter(|blow| blow.fault == Fault::Upgrade);
        for &id in upgrades.flat_map(|blow| &blow.nodes) {
            self.node(id).runs_release = true;
        }
    }

    /// Does what a blow does at its start.
    pub fn strike(&mut self, blow: &Blow) {
        self.note(format!("the harness: {blow}"));
        if blow.fault.keeps_down() {
            // So that none sees another die.
            blow.nodes.iter().for_each(|&id| self.freeze(id, true));
            blow.nodes.iter().for_each(|&id| self.bury(id));
        }
        for &id in &blow.nodes {
            match blow.fault {
                Fault::PowerCut => self.rig.machines[&id]
                    .state
                    .lock()
                    .disk
                    .cut_power(&mut self.rng),
                Fault::Wipe => self.rig.machines[&id].state.lock().disk.wipe(),
                Fault::Rot { how, .. } => self.rot(id, how),
                Fault::Upgrade => self.upgrade(id),
                Fault::Membership => self.wants_visitor ^= true,
                _ => {}
            }
        }
    }

    /// Makes the machines, the links and the processes what these faults would have them be.
    pub fn endure(&mut self, blows: &[Blow]) {
        let (mut troubles, mut tamperings) = (Troubles::new(), BTreeMap::new());
        self.has_visitor |= self.wants_visitor;
        for id in 1..=VISITOR {
            let faults: Vec<_> = blows
                .iter()
                .filter(|it| it.nodes.contains(&id))
                .map(|it| it.fault)
                .collect();
            self.rig.machines[&id].state.lock().condition = condition(&faults);
            for &fault in &faults {
                trouble(&mut troubles, id, fault);
                if let Fault::FlippedBits(one_in) = fault {
                    let links = (1..=VISITOR).flat_map(|other| [(id, other), (other, id)]);
                    tamperings.extend(links.map(|link| (link, Tampering::FlipBits(one_in))));
                }
            }
            self.reap(id);
            let is_due =
                !faults.iter().any(|it| it.keeps_down()) && (id != VISITOR || self.has_visitor);
            if is_due && self.nodes[&id].process.is_none() {
                self.launch(id);
            }
            self.freeze(id, faults.contains(&Fault::Freeze));
        }
        self.rig.network.tamperer.lock().plans = tamperings;
        self.rig
            .network
            .troubles
            .send_if_modified(|old| std::mem::replace(old, troubles.clone()) != troubles);
    }

    /// Stops the founders cleanly.
    pub async fn stop(&mut self) {
        for id in FOUNDERS {
            if let Some(process) = &mut self.node(id).process {
                process.signal(Signal::TERM);
                process.exits(0).await;
            }
            self.bury(id);
        }
    }

    /// Everything that has been logged, in order of each writer's own clock.
    pub fn log(&mut self) -> String {
        (1..=VISITOR).for_each(|id| self.bury(id));
        self.log.sort();
        self.log.join("\n")
    }

    fn node(&mut self, id: u32) -> &mut Node {
        self.nodes.get_mut(&id).unwrap()
    }

    fn note(&mut self, line: String) {
        self.log.push(format!(
            "{} {line}",
            humantime::format_rfc3339_micros(std::time::SystemTime::now())
        ));
    }

    fn upgrade(&mut self, id: u32) {
        let node = self.node(id);
        node.runs_release = false;
        let process = node.process.as_mut();
        node.is_stopping = process.is_some_and(|process| process.signal_if_running(Signal::TERM));
    }

    fn launch(&mut self, id: u32) {
        self.node(id).is_stopping = false;
        self.rig.cluster.program = if self.nodes[&id].runs_release {
            released_binary()
        } else {
            tested_binary()
        };
        let mut command = match id {
            VISITOR => self.rig.cluster.joining(id, self.rng.u32(1..=3)),
            _ => self.rig.cluster.serve(id, &[]),
        };
        if !self.nodes[&id].runs_release {
            command = command.args(NEW_SETTINGS);
        }
        let command = command.env("PLANTED_BUG", &self.planted_bug);
        let machine = &self.rig.machines[&id];
        machine.state.lock().has_failed = false;
        let process = machine.host(command).spawn();
        let node = self.node(id);
        (node.process, node.is_frozen) = (Some(process), false);
    }

    fn freeze(&mut self, id: u32, is_frozen: bool) {
        let node = self.node(id);
        if std::mem::replace(&mut node.is_frozen, is_frozen) != is_frozen
            && let Some(process) = &mut node.process
        {
            process.signal_if_running(if is_frozen {
                Signal::STOP
            } else {
                Signal::CONT
            });
        }
    }

    /// Deals with a node that has ended by itself.
    fn reap(&mut self, id: u32) {
        let Some((status, log)) = self
            .node(id)
            .process
            .as_mut()
            .and_then(|it| Some((it.status()?, it.output().stderr)))
        else {
            return;
        };
        self.bury(id);
        let mut state = self.rig.machines[&id].state.lock();
        match status.code() {
            Some(0) if id == VISITOR => {
                state.disk.wipe();
                self.has_visitor = self.wants_visitor;
            }
            // A node that has only just started has no handler for the signal yet.
            Some(0) | None if self.nodes[&id].is_stopping => {}
            // The kernel may drop the pages that it has failed to write.
            Some(1) if state.has_failed => state.disk.cut_power(&mut self.rng),
            _ => self.failures.push(format!(
                "node {id} ended with {status}: {}",
                log.lines().last().unwrap_or_default()
            )),
        }
    }

    /// `kill -9`, if it still runs.
    fn bury(&mut self, id: u32) {
        let Some(mut process) = self.node(id).process.take() else {
            return;
        };
        process.kill();
        let mut time = "";
        let log = process.output().stderr;
        for line in log.lines() {
            // sled panics at some damage, which the node catches.
            let has_panicked = line.contains("panicked at") && !line.contains("/sled-");
            // Repairs would otherwise hide a missing sync.
            let is_damaged = ["is damaged: ", "has lost writes"]
                .iter()
                .any(|it| line.contains(it));
            if has_panicked || is_damaged && !self.nodes[&id].has_rotted {
                self.failures.push(format!("node {id}: {line}"));
            }
            let rest;
            (time, rest) = line.split_once("Z ").unwrap_or((time, line));
            self.log.push(format!("{time}Z node {id}: {rest}"));
        }
    }

    fn rot(&mut self, id: u32, how: Rot) {
        let kinds = files_by_kind(&self.rig.cluster.data_dir(id)).map(|(_, paths)| paths);
        let kind = self.rng.choice(Vec::from_iter(
            kinds.into_iter().filter(|it| !it.is_empty()),
        ));
        let Some(path) = kind.and_then(|paths| self.rng.choice(paths)) else {
            return;
        };
        self.node(id).has_rotted = true;
        let at = how.strike(&path, &mut self.rng);
        if let (Rot::Truncate, Some(at), Ok(file)) = (how, at, File::open(&path)) {
            self.rig.machines[&id].state.lock().disk.shorten(file, at);
        }
        self.note(format!(
            "the harness: {how:?} of {} at {at:?}",
            path.display()
        ));
    }
}

fn condition(faults: &[Fault]) -> Condition {
    let mut condition = Condition::default();
    for &fault in faults {
        match fault {
            Fault::ClockJump(seconds) | Fault::ClockLeap(seconds) => {
                condition.clock_ahead_seconds = seconds
            }
            Fault::SlowDisk(time) => condition.sync_time = time,
            Fault::FailedWrite => condition.fails_writes = true,
            Fault::FailedSync => condition.fails_syncs = true,
            Fault::FullDisk(bytes) => condition.free_bytes = Some(bytes),
            _ => {}
        }
    }
    condition
}

fn trouble(troubles: &mut Troubles, id: u32, fault: Fault) {
    for other in (1..=VISITOR).filter(|&other| other != id) {
        let both = [(id, other), (other, id)];
        let (directions, delay) = match fault {
            Fault::Isolate => (&both[..], None),
            Fault::CutLink(end) if end == other => (&both[..], None),
            Fault::Mute => (&both[..1], None),
            Fault::Deafen => (&both[1..], None),
            Fault::SlowLinks(time) => (&both[..], Some(time)),
            _ => continue,
        };
        for &direction in directions {
            let trouble = troubles.entry(direction).or_insert(delay);
            *trouble = trouble.and(delay);
        }
    }
}
