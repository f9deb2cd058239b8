//! A cluster of the last release is upgraded under the harness's clients. `tests/upgrade/run` runs these.

use std::time::Duration;

use super::run::Storm;
use super::schedule::{Blow, FOUNDERS, Fault, schedule};
use super::{names, variable};

const STEP: Duration = Duration::from_secs(15);

/// Upgrades one founder at each step, and goes on for two steps more.
async fn upgrade(faults: &str) {
    let seed = variable("STORM_SEEDS", "1")
        .parse()
        .expect("STORM_SEEDS is one number");
    let duration = STEP * (FOUNDERS.len() as u32 + 2);
    let mut blows = Vec::from_iter(FOUNDERS.map(|id| Blow {
        at: STEP * id,
        lasts: Duration::ZERO,
        fault: Fault::Upgrade,
        nodes: vec![id],
    }));
    if !faults.is_empty() {
        blows.extend(schedule(seed, duration, &names(faults)));
        blows.sort_by_key(|blow| blow.at);
    }
    let verdict = Storm::run(seed, &blows, duration, "").await;
    for (name, count) in &verdict.counts {
        println!("{count:>9} {name}");
    }
    assert!(verdict.report.is_empty(), "{}", verdict.report);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs the released binary"]
async fn a_rolling_upgrade_loses_nothing_and_stops_no_client() {
    upgrade("").await;
}

/// Nodes of both releases then catch up from each other, and elect each other.
#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs the released binary"]
async fn a_rolling_upgrade_survives_crashes_and_partitions() {
    upgrade("Kill,Freeze,Isolate,PowerCut").await;
}
