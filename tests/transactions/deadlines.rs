//! Timeouts run on through restarts, and go by no wall clock.

use std::time::{Duration, Instant};

use super::*;
use crate::storm::rig::Rig;

const TIMEOUT: Duration = Duration::from_secs(4);
/// Shorter than the timeout, so a timeout that started over with each run would never end.
const RUN_TIME: Duration = Duration::from_millis(2500);
const YEAR_SECONDS: i64 = 365 * 24 * 3600;

#[tokio::test]
async fn a_transaction_and_a_session_end_in_time_though_their_node_keeps_restarting_with_a_wrong_clock()
 {
    let mut rig = Rig::start(1, &[]).await;
    let (api, timeout_ms) = (rig.cluster.api(1), TIMEOUT.as_millis() as u32);
    api.create("log", 1).await;
    let join = v1::Join {
        session_timeout_ms: timeout_ms,
        sends_heartbeats: true,
        ..join_request()
    };
    let mut abandoned = Transactor::start_with(&api, "t", timeout_ms).await.unwrap();
    let began = Instant::now();
    let _silent = Member::join(&api, join).await;
    abandoned.write(0, &["abandoned"]).await.unwrap();
    api.append("log", 0, &["behind"]).await;

    for years_ahead in [1, -1, 0, 0, 0] {
        let (api, admin) = (rig.cluster.api(1), rig.cluster.client().admin());
        let have_ended = eventually("the transaction and the session have ended", async || {
            let read = try_read(&api, 0, 0, v1::Isolation::Committed).await?;
            let members = admin.describe_group(GROUP).await.unwrap().members.len();
            let is_either_over = !read.is_empty() || members == 0;
            assert!(
                !is_either_over || began.elapsed() >= TIMEOUT,
                "{read:?}, {members}"
            );
            require((read, members), |it| *it == ("1=behind".into(), 0))
        });
        if tokio::time::timeout(RUN_TIME, have_ended).await.is_ok() {
            return;
        }
        rig.cluster.kill(1);
        rig.set(1, |it| it.clock_ahead_seconds = years_ahead * YEAR_SECONDS);
        rig.launch(1);
        rig.cluster.healthy().await;
    }
    panic!("the timeouts start over with each restart");
}

#[tokio::test]
async fn a_rolling_restart_does_not_start_a_transactions_timeout_over() {
    let (timeout, restart_at) = (Duration::from_secs(6), Duration::from_secs(4));
    let mut cluster = Cluster::with_log(1).await;
    let (api, timeout_ms) = (cluster.api(1), timeout.as_millis() as u32);
    let mut abandoned = Transactor::start_with(&api, "t", timeout_ms).await.unwrap();
    let began = Instant::now();
    abandoned.write(0, &["abandoned"]).await.unwrap();
    api.append("log", 0, &["behind"]).await;

    tokio::time::sleep(restart_at).await;
    let mut first_return = None;
    for id in cluster.ids() {
        cluster.stop(id).await;
        first_return.get_or_insert_with(Instant::now);
        cluster.bring_back(id).await;
    }
    // A restarted node cannot have counted a whole timeout by itself before this, unless the restarts were that slow.
    let latest = (first_return.unwrap() + timeout).max(Instant::now() + Duration::from_secs(2));
    let api = cluster.api(1);
    eventually("the readers get past the transaction", async || {
        let read = try_read(&api, 0, 0, v1::Isolation::Committed).await?;
        require(read, |it| it == "1=behind")
    })
    .await;
    let waited = began.elapsed();
    assert!((timeout..latest - began).contains(&waited), "{waited:?}");
}
