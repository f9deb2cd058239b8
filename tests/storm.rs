//! The fault harness: real nodes and clients under a seeded schedule of faults, and a checker of what they were told.
//!
//! `STORM_SEEDS=1-20 STORM_DURATION=3m cargo test --test cluster storm::mixed -- --nocapture` runs it for longer.
//! `STORM_FAULTS=Kill,PowerCut` picks kinds of fault, and `STORM_BUG` plants one of the bugs below.
//! `STORM_PARTITIONS` sizes the wide topic, and `STORM_BUSY` threads compete for the processors. Start with [`run`].

mod checker;
mod clients;
mod disk;
mod failing_disk;
mod history;
mod hung_runtime;
mod isolation;
mod ledger;
pub mod machine;
pub mod network;
mod nodes;
pub mod rig;
mod run;
mod schedule;
mod table;
mod upgrade;
mod wide;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use checker::Kind;
use run::Storm;
use schedule::{Blow, FOUNDERS, Fault, schedule};

fn variable(name: &str, default: &str) -> String {
    std::env::var(name).unwrap_or_else(|_| default.into())
}

fn names(list: &str) -> Vec<String> {
    list.split_terminator(',').map(Into::into).collect()
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn mixed_faults_show_no_anomaly() {
    let seeds = variable("STORM_SEEDS", "1");
    let (first, last) = seeds.split_once('-').unwrap_or((&seeds, &seeds));
    let [first, last] = [first, last].map(|it| {
        it.parse()
            .expect("STORM_SEEDS is a number, or two as in 1-20")
    });
    let duration = humantime::parse_duration(&variable("STORM_DURATION", "15s"));
    let duration = duration.expect("STORM_DURATION is a time, as in 3m");
    let busy = variable("STORM_BUSY", "0").parse();
    let running = Arc::new(());
    for _ in 0..busy.expect("STORM_BUSY is a number") {
        let test = Arc::downgrade(&running);
        std::thread::spawn(move || {
            while test.strong_count() > 0 {
                std::hint::spin_loop();
            }
        });
    }
    let (mut totals, mut reports) = (BTreeMap::<_, u64>::new(), Vec::new());
    for seed in first..=last {
        let blows = schedule(seed, duration, &names(&variable("STORM_FAULTS", "")));
        let verdict = Storm::run(seed, &blows, duration, &variable("STORM_BUG", "")).await;
        match verdict.report.is_empty() {
            true => println!("seed {seed}: {} faults and no anomaly", blows.len()),
            false => {
                println!("seed {seed}: an anomaly, which is reported at the end");
                reports.push(verdict.report);
            }
        }
        verdict
            .counts
            .into_iter()
            .for_each(|(name, count)| *totals.entry(name).or_default() += count);
    }
    totals
        .iter()
        .for_each(|(name, count)| println!("{count:>9} {name}"));
    assert!(!totals.is_empty(), "STORM_SEEDS names no seed");
    // Reports come last, because the end of the output is often all that is kept.
    assert!(reports.is_empty(), "{}", reports.join("\n\n"));
}

/// Searches for a planted bug with the faults that can show it, as a longer run would, one seed after another.
async fn is_caught(bug: &str, faults: &str, sync_time: Duration, kinds: &[Kind]) {
    let duration = Duration::from_secs(12);
    for seed in 1001..=1010 {
        let (fault, nodes) = (Fault::SlowDisk(sync_time), FOUNDERS.into());
        let throughout = Blow {
            at: Duration::ZERO,
            lasts: duration,
            fault,
            nodes,
        };
        let blows = [vec![throughout], schedule(seed, duration, &names(faults))].concat();
        let verdict = Storm::run(seed, &blows, duration, bug).await;
        if verdict.anomalies.iter().any(|kind| kinds.contains(kind)) {
            assert!(
                verdict
                    .report
                    .starts_with(&format!("seed {seed}, with these faults"))
            );
            return println!("{}", verdict.report);
        }
    }
    panic!("the bug {bug} went unnoticed");
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[cfg_attr(not(debug_assertions), ignore = "a release build has no planted bugs")]
async fn acknowledging_before_the_sync_is_caught() {
    is_caught(
        "early-acknowledgement",
        "PowerCut",
        Duration::from_millis(50),
        &[Kind::Lost, Kind::TwoAtOneOffset],
    )
    .await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[cfg_attr(not(debug_assertions), ignore = "a release build has no planted bugs")]
async fn no_deduplication_after_a_leader_change_is_caught() {
    is_caught(
        "forgotten-producers",
        "Kill,Freeze",
        Duration::ZERO,
        &[Kind::Doubled],
    )
    .await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[cfg_attr(not(debug_assertions), ignore = "a release build has no planted bugs")]
async fn no_fencing_of_commits_is_caught() {
    is_caught(
        "unfenced-commits",
        "ClockJump",
        Duration::ZERO,
        &[Kind::TwoOwners, Kind::CommitGoesBack],
    )
    .await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[cfg_attr(not(debug_assertions), ignore = "a release build has no planted bugs")]
async fn a_late_request_that_ends_the_next_transaction_is_caught() {
    is_caught(
        "late-ends",
        "SlowLinks",
        Duration::ZERO,
        &[Kind::AbortedRead, Kind::PartlyVisible, Kind::WrongVerdict],
    )
    .await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[cfg_attr(not(debug_assertions), ignore = "a release build has no planted bugs")]
async fn a_group_that_passes_a_barrier_is_caught() {
    let kinds = [Kind::Key(crate::harness::Flaw::OutOfOrder)];
    is_caught("no-barrier", "Kill,Freeze", Duration::ZERO, &kinds).await;
}
