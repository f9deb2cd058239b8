//! One storm: the faults, the calm after them, and a look at what each replica is left with.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use millrace_client::{Admin, ConfigChange, NewTopic, StartAt};
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;

use super::checker::{Kind, check, laggards};
use super::clients::{CLASSIC, Clients, ELASTIC, Stage, fetch, fetch_entries, scan};
use super::history::{
    BRIEF, Client, History, KEPT, Operation, PARTITIONS, Partition, Told, variant,
};
use super::ledger::{LEDGER, Ledger, PAGES};
use super::nodes::Nodes;
use super::schedule::{Blow, FOUNDERS, Fault, VISITOR};
use super::table::TABLE;
use super::variable;
use super::wide::WideTopic;
use crate::harness::{DEADLINE, Flaw, Sequences, millrace};

const RETENTION_BYTES: usize = 1 << 20;
/// The wide topic's partitions by default, and the time allowed for refilling or moving each further one after the faults.
const NARROW: u32 = 20;
const MOVE_TIME: Duration = Duration::from_millis(200);
const TICK: Duration = Duration::from_millis(20);

/// What a storm showed.
#[derive(Default)]
pub struct Verdict {
    pub anomalies: Vec<Kind>,
    /// Empty if nothing is wrong.
    pub report: String,
    /// How many there were of each fault, and of each thing that a client was told.
    pub counts: BTreeMap<String, u64>,
}

pub struct Storm {
    nodes: Nodes,
    history: History,
    ledger: Arc<Mutex<Ledger>>,
    /// Where its partitions end, once every transaction has, and every reader has got there.
    ledger_ends: Option<Vec<u64>>,
    sequences: Sequences,
    admin: Admin,
    /// Tells the operator whether the visitor is to be a member.
    invitation: watch::Sender<bool>,
    troubles: Vec<String>,
}

impl Storm {
    /// Runs a schedule. If anything is wrong, the nodes' logs are left in a file that the report names.
    pub async fn run(seed: u64, blows: &[Blow], duration: Duration, planted_bug: &str) -> Verdict {
        let mut nodes = Nodes::new(seed, planted_bug).await;
        nodes.prepare(blows);
        nodes.endure(&[]);
        nodes.rig.cluster.healthy().await;
        let admin = nodes.rig.cluster.client().admin();
        let kept = NewTopic::new(KEPT).partitions(4);
        let table = NewTopic::new(TABLE)
            .partitions(1)
            .config("cleanup.policy", "compact")
            .config("segment.ms", "200")
            .config("delete.retention.ms", "3000");
        let brief = NewTopic::new(BRIEF)
            .partitions(1)
            .config("retention.bytes", RETENTION_BYTES.to_string());
        for topic in [
            kept,
            brief,
            table,
            NewTopic::new(ELASTIC).config("retention.ms", "-1"),
            NewTopic::new(LEDGER)
                .partitions(2)
                .config("retention.ms", "-1"),
        ] {
            admin.create_topic(topic).await.unwrap();
        }
        let partitions = variable("STORM_PARTITIONS", &NARROW.to_string()).parse();
        let partitions = partitions.expect("STORM_PARTITIONS is a number");
        let mut wide = WideTopic::start(&nodes.rig.cluster, &admin, seed, partitions).await;
        let admin = nodes
            .rig
            .cluster
            .client()
            .with_timeout(Duration::from_secs(2))
            .admin();
        let invitation = watch::Sender::new(false);
        let _operator =
            AbortOnDropHandle::new(tokio::spawn(operate(admin.clone(), invitation.subscribe())));
        let mut storm = Self {
            nodes,
            history: History::begin(),
            ledger: Arc::default(),
            ledger_ends: None,
            sequences: Clients::sequences(),
            admin,
            invitation,
            troubles: Vec::new(),
        };
        let mut clients = Clients::start(
            &storm.nodes.rig.cluster,
            &storm.history,
            &storm.ledger,
            &storm.sequences,
            blows.iter().any(|blow| blow.fault == Fault::Upgrade),
        );
        storm.blow(blows, duration).await;
        wide.stop_writing();
        let calm = storm.history.start.elapsed();
        let offsets = storm.recover(&mut clients, calm, partitions).await;
        let stage = clients.stage.clone();
        drop(clients);
        if let Some(offsets) = &offsets {
            storm
                .troubles
                .extend(wide.audit(&storm.nodes.rig.cluster).await);
            storm.audit(offsets).await;
            storm.audit_table(&stage).await;
        }
        let mut verdict = storm.judge(seed, blows, calm, &stage);
        verdict
            .counts
            .insert("records in the wide topic".into(), wide.records());
        verdict
    }

    async fn blow(&mut self, mut ahead: &[Blow], duration: Duration) {
        let mut present = Vec::<Blow>::new();
        while let now = self.history.start.elapsed()
            && (now < duration || !ahead.is_empty())
        {
            present.retain(|it| now < it.at + it.lasts);
            while let Some((blow, rest)) = ahead.split_first().filter(|(it, _)| it.at <= now) {
                self.nodes.strike(blow);
                present.push(blow.clone());
                ahead = rest;
            }
            self.nodes.endure(&present);
            self.invitation.send_replace(self.nodes.wants_visitor);
            sleep(TICK).await;
        }
        self.nodes.wants_visitor = false;
        self.invitation.send_replace(false);
    }

    /// Waits for the cluster and every client to get on, and returns each partition's offsets.
    async fn recover(
        &mut self,
        clients: &mut Clients,
        calm: Duration,
        partitions: u32,
    ) -> Option<Vec<Range<u64>>> {
        let deadline = Instant::now() + DEADLINE + MOVE_TIME * partitions.saturating_sub(NARROW);
        loop {
            self.nodes.endure(&[]);
            let is_idle = clients.wind_down(&mut self.troubles);
            let (is_wrong, is_level) = {
                // Clients that waited for the lock would block the threads that answer the nodes' machines.
                let operations = self.history.operations.lock().clone();
                (
                    !check(&operations).is_empty() || !self.ledger.lock().check(false).is_empty(),
                    laggards(&operations, calm).is_empty(),
                )
            };
            let is_level = is_level
                && !self
                    .sequences
                    .notes
                    .lock()
                    .flaws()
                    .contains_key(&Flaw::Unprocessed);
            let outcome = match self.is_whole().await {
                Ok(()) if is_idle && is_level => {
                    let ends = self.close_ledger(clients).await;
                    if let (Err(why), true) = (&ends, Instant::now() > deadline) {
                        self.ledger.lock().report(Kind::NeverEnds, why.to_string());
                    }
                    self.ledger_ends = ends.as_ref().ok().cloned();
                    match ends {
                        Ok(_) => self.level_replicas().await.map_err(|it| it.to_string()),
                        Err(why) => Err(why.to_string()),
                    }
                }
                other => other.and(Err(format!(
                    "the readers are behind, or these writers still run: {:?}",
                    clients.unfinished()
                ))),
            };
            match outcome {
                Ok(offsets) => return Some(offsets),
                Err(_) if is_wrong => return None,
                Err(why) if Instant::now() > deadline => {
                    self.troubles
                        .push(format!("no progress after the faults: {why}"));
                    return None;
                }
                Err(_) => sleep(50 * TICK).await,
            }
        }
    }

    /// Whether the founders alone are a healthy cluster. Damage that is not found yet is left for the audit.
    async fn is_whole(&self) -> Result<(), String> {
        for id in FOUNDERS {
            let client = millrace_client::Client::new([self.nodes.rig.cluster.address(id)]);
            let status = client
                .with_timeout(Duration::from_secs(5))
                .admin()
                .cluster_status()
                .await;
            let status = status.map_err(|error| error.to_string())?;
            if !status.healthy || status.nodes.len() > FOUNDERS.len() || self.nodes.has_visitor {
                return Err(format!(
                    "node {id} has {} nodes and says {:?}",
                    status.nodes.len(),
                    status.problems
                ));
            }
        }
        Ok(())
    }

    /// Where the ledger's partitions end, if no transaction is unfinished and every reader has got there.
    async fn close_ledger(&self, clients: &Clients) -> anyhow::Result<Vec<u64>> {
        let unfinished = self.admin.list_transactions(false).await?;
        anyhow::ensure!(
            unfinished.is_empty(),
            "these are unfinished: {unfinished:?}"
        );
        let partitions = self.admin.describe_topic(LEDGER).await?.partitions;
        let ends = Vec::from_iter(
            partitions
                .iter()
                .map(|it| it.end_offset.unwrap_or(u64::MAX)),
        );
        anyhow::ensure!(
            self.ledger.lock().is_read_to(&ends),
            "readers are held up before {ends:?}"
        );
        anyhow::ensure!(clients.stage.look_at_offsets().await, "offsets are pending");
        for page in PAGES {
            self.admin.trim_topic(LEDGER, page, 0).await?;
        }
        Ok(ends)
    }

    /// Stops retention, and has every replica apply all that there is: a trim is answered only once they have.
    async fn level_replicas(&self) -> Result<Vec<Range<u64>>, millrace_client::Error> {
        self.admin
            .alter_topic(BRIEF, ConfigChange::new().set("retention.bytes", "-1"))
            .await?;
        self.admin.trim_topic(TABLE, 0, 0).await?;
        let mut offsets = Vec::new();
        for (topic, partition) in PARTITIONS {
            let start = self.admin.trim_topic(topic, partition, 0).await?;
            let end = self
                .admin
                .find_offset(topic, partition, StartAt::End)
                .await?;
            offsets.push(start..end.offset);
        }
        Ok(offsets)
    }

    /// Checks each stopped node's folder, and then reads each node's own disk, with all cut off from each other.
    async fn audit(&mut self, offsets: &[Range<u64>]) {
        let deadline = Instant::now() + DEADLINE;
        while let Some(damage) = self.find_damage().await {
            // The scrub may not have reached it before the stop.
            self.nodes.endure(&[]);
            sleep(50 * TICK).await;
            while self.is_whole().await.is_err() && Instant::now() < deadline {
                sleep(5 * TICK).await;
            }
            if Instant::now() > deadline {
                return self
                    .troubles
                    .push(format!("damage is not repaired: {damage}"));
            }
        }
        // Longer than any leap, since a node may have noted its last contact by a wrong clock.
        self.nodes.rig.cluster.set(&["stale.reads.max.ms=1000d"]);
        let (at, lasts) = Default::default();
        self.nodes.endure(&[Blow {
            at,
            lasts,
            fault: Fault::Isolate,
            nodes: FOUNDERS.into(),
        }]);
        for id in FOUNDERS {
            for (partition, offsets) in PARTITIONS.into_iter().zip(offsets) {
                self.read_replica(id, partition, offsets.clone()).await;
            }
            for (page, end) in PAGES.into_iter().zip(self.ledger_ends.iter().flatten()) {
                let (api, began, mut next) = (self.nodes.rig.cluster.api(id), Instant::now(), 0);
                while next < *end && began.elapsed() < DEADLINE {
                    let entries;
                    (entries, next) = fetch_entries(&api, page, next)
                        .await
                        .unwrap_or((Vec::new(), next));
                    self.ledger.lock().read(
                        &format!("the replica on node {id}"),
                        page,
                        entries,
                        next,
                    );
                    sleep(TICK).await;
                }
            }
        }
    }

    /// Reads each node's copy of the compacted topic. Nodes that are cut off from each other do not compact.
    async fn audit_table(&mut self, stage: &Stage) {
        for id in FOUNDERS {
            let (api, began) = (self.nodes.rig.cluster.api(id), Instant::now());
            let (reader, end) = (
                format!("the replica on node {id}"),
                stage.table.lock().end(),
            );
            loop {
                match scan(&api, &reader, end).await {
                    Some(scan) => break stage.table.lock().check_replica(&scan),
                    None if began.elapsed() < DEADLINE => sleep(TICK).await,
                    None => {
                        break self
                            .troubles
                            .push(format!("{reader} of {TABLE} cannot be read"));
                    }
                }
            }
        }
        if stage.table.lock().removed == 0 {
            self.troubles.push("nothing has been compacted".into());
        }
    }

    async fn find_damage(&mut self) -> Option<String> {
        self.nodes.stop().await;
        for id in FOUNDERS {
            let mut check = millrace("check")
                .arg(self.nodes.rig.cluster.data_dir(id))
                .spawn();
            if !check.ends().await.success() {
                return Some(check.output().text().into());
            }
        }
        None
    }

    async fn read_replica(&mut self, id: u32, partition: Partition, offsets: Range<u64>) {
        let (api, began, mut records) =
            (self.nodes.rig.cluster.api(id), Instant::now(), Vec::new());
        let mut next = offsets.start;
        while next < offsets.end && began.elapsed() < DEADLINE {
            match fetch(&api, partition, next).await {
                Some(Ok(more)) => records.extend(more),
                _ => sleep(TICK).await,
            }
            next = records.last().map_or(next, |(offset, _)| offset + 1);
        }
        // Retention counts the batches' headers too.
        let bytes: usize = records
            .iter()
            .map(|(_, id)| id.value(partition).len())
            .sum();
        if offsets.start > 0 && bytes < RETENTION_BYTES * 3 / 4 {
            self.troubles.push(format!(
                "retention has left only {bytes} bytes on node {id}"
            ));
        }
        let client = Client {
            kind: "replica on node",
            number: id,
            group: None,
        };
        self.history.note(
            client,
            partition,
            began,
            Told::Holds(offsets.start..next, records),
        );
    }

    fn judge(mut self, seed: u64, blows: &[Blow], calm: Duration, stage: &Stage) -> Verdict {
        let (mut verdict, operations, log) = (
            Verdict::default(),
            self.history.operations.lock(),
            self.nodes.log(),
        );
        let mut anomalies = check(&operations);
        if anomalies.is_empty() {
            anomalies = laggards(&operations, calm);
        }
        let told = operations
            .iter()
            .map(|it| format!("told {}", variant(&it.told)));
        let is_classic = |it: &&Operation| {
            it.client.group == Some(CLASSIC) && matches!(it.told, Told::Committed(_))
        };
        let classic_commits = operations.iter().filter(is_classic).count() as u64;
        for name in blows
            .iter()
            .map(|it| format!("fault {}", variant(&it.fault)))
            .chain(told)
            .chain(self.ledger.lock().counts())
        {
            *verdict.counts.entry(name).or_default() += 1;
        }
        for (name, words) in REPAIRS {
            verdict.counts.insert(
                format!("repaired {name}"),
                log.matches(words).count() as u64,
            );
        }
        for (name, words) in RESIZINGS {
            verdict
                .counts
                .insert(name.into(), log.matches(words).count() as u64);
        }
        let notes = self.sequences.notes.lock();
        verdict.counts.insert(
            "keyed records acknowledged".into(),
            notes.acknowledged.len() as u64,
        );
        let table = stage.table.lock();
        let counts = [
            (
                "bits flipped on links",
                self.nodes.rig.network.tamperer.lock().changes,
            ),
            ("commits of the classic group", classic_commits),
            ("readers stalled", stage.stalls.load(Relaxed)),
            ("records published", stage.published.load(Relaxed)),
            ("transacts committed", stage.transacts.load(Relaxed)),
            ("scans of the compacted topic", table.scans),
            ("records compacted away", table.removed),
        ];
        verdict
            .counts
            .extend(counts.map(|(name, count)| (name.into(), count)));
        let wakings = log.matches(" wakes").count() as u64;
        verdict.counts.insert("wakings".into(), wakings);
        if wakings == 0 {
            self.troubles.push("no replica has hibernated".into());
        }
        let report = &mut verdict.report;
        for (kind, evidence) in anomalies {
            verdict.anomalies.push(kind);
            writeln!(report, "{kind:?}").unwrap();
            evidence
                .iter()
                .for_each(|it| writeln!(report, "{it}").unwrap());
        }
        let of_keys = notes
            .flaws()
            .into_iter()
            .map(|(flaw, words)| (Kind::Key(flaw), words));
        for (kind, words) in self
            .ledger
            .lock()
            .check(self.ledger_ends.is_some())
            .into_iter()
            .chain(of_keys)
            .chain(table.anomalies())
        {
            verdict.anomalies.push(kind);
            writeln!(report, "{kind:?}\n{words}").unwrap();
        }
        self.troubles
            .iter()
            .chain(&self.nodes.failures)
            .for_each(|it| writeln!(report, "{it}").unwrap());
        if !report.is_empty() {
            let path = format!("{}/storm-{seed}.log", env!("CARGO_TARGET_TMPDIR"));
            std::fs::write(&path, log).unwrap();
            let schedule = String::from_iter(blows.iter().map(|it| format!("{it}\n")));
            *report = format!(
                "seed {seed}, with these faults:\n{schedule}\n{report}The nodes' logs are in {path}"
            );
        }
        verdict
    }
}

/// What nodes log when they have repaired something.
const REPAIRS: [(&str, &str); 5] = [
    ("journal files", "nothing is needed from"),
    ("Raft logs", "has been repaired"),
    ("second copies", "is being written again"),
    ("by starting again", "is starting again"),
    ("whole folders", "this node has been refilled"),
];

const RESIZINGS: [(&str, &str); 3] = [
    ("resizes", "has been resized to"),
    ("resizes undone", "is undone"),
    ("freeings", "have drained, and are freed"),
];

/// Gives the visitor its share once it has joined, and decommissions it when it is to go. What fails is asked again.
async fn operate(admin: Admin, invitation: watch::Receiver<bool>) {
    loop {
        sleep(25 * TICK).await;
        let nodes = admin
            .cluster_status()
            .await
            .map(|it| it.nodes)
            .unwrap_or_default();
        let is_invited = *invitation.borrow();
        _ = match nodes.iter().find(|it| it.id == VISITOR && !it.leaving) {
            Some(_) if !is_invited => admin.decommission(VISITOR).await,
            Some(visitor) if visitor.replicas == 0 => admin.balance().await,
            _ => Ok(()),
        };
    }
}
