//! A leader that is cut off from its peers, while its clients still reach it.

use std::time::Duration;

use kafka_protocol::ResponseError;
use millrace_proto::v1::ErrorCode;
use millrace_record::Compression;

use super::nodes::Nodes;
use super::schedule::{Blow, Fault};
use crate::harness::*;
use crate::kafka::Wire;

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_cut_off_leader_stops_answering_and_its_return_disturbs_no_leader() {
    for fault in [Fault::Isolate, Fault::Mute, Fault::Deafen] {
        let mut nodes = Nodes::new(0, "").await;
        nodes.rig.cluster.set(&["leader.return.ms=1h"]);
        nodes.endure(&[]);
        nodes.rig.cluster.healthy().await;
        nodes.rig.cluster.api(1).create("log", 1).await;
        let old = nodes.rig.cluster.api(1).leader("log").await;
        let (cut_off, other) = (
            nodes.rig.cluster.api(old),
            nodes.rig.cluster.api(nodes.rig.cluster.others(old)[0]),
        );
        cut_off.append("log", 0, &["before"]).await;

        nodes.endure(&[Blow {
            at: Duration::ZERO,
            lasts: Duration::ZERO,
            fault,
            nodes: vec![old],
        }]);
        other
            .partitions_when("log", "another leads", |it| {
                it.leader.is_some_and(|it| it != old)
            })
            .await;
        assert_eq!(other.append("log", 0, &["during"]).await, 1);
        cut_off
            .status_when("it leads nothing", |it| {
                it.nodes.iter().all(|it| it.leaders == 0)
            })
            .await;
        assert_eq!(
            cut_off.describe("log").await.unwrap().partitions[0].end_offset,
            None
        );
        assert_refused(
            cut_off.fetch(fetch_request("log", 0, 1)).await,
            ErrorCode::Unavailable,
        );
        assert_refused(
            cut_off
                .produce(to_partition("log", 0, text_records(&["no"])))
                .await,
            ErrorCode::Unavailable,
        );
        let refused = Wire::to(&nodes.rig.cluster, old)
            .await
            .append(batch(text_records(&["no"]), Compression::None, None))
            .await;
        assert_eq!(refused, Err(ResponseError::NotLeaderOrFollower.code()));

        nodes.endure(&[]);
        nodes.rig.cluster.healthy().await;
        assert_eq!(cut_off.append("log", 0, &["after"]).await, 2);
        let leader = nodes.rig.cluster.api(other.leader("log").await);
        let terms = leader.terms("log", 1).await;
        assert!(
            matches!(terms[..], [during, after] if during == after),
            "{fault:?}: terms {terms:?}"
        );
        // Or the calls that it forwards would hang for as long as it hears its peers.
        assert!(fault != Fault::Mute || nodes.log().contains("is down: it does not answer"));
    }
}
