//! The commands with which partitions and the coordinator go on after a loss.

use std::collections::BTreeSet;

use bytes::Bytes;
use futures_util::future::try_join_all;
use millrace_cluster::Freshness::Local;
use millrace_cluster::{Feature, Lost, NodeAdmin, PartitionLoss};
use millrace_coordinator::Shard;
use millrace_coordinator::wire::command::Kind;
use millrace_coordinator::wire::transact::Step;
use millrace_error::Error;
use millrace_groups::Shards;
use millrace_partition::Seal;
use millrace_record::{NodeId, is_planted};

/// Goes on without the `gone` nodes, and returns how many Raft groups have been restarted.
pub async fn recover(
    nodes: &NodeAdmin,
    shards: &Shards,
    gone: &BTreeSet<NodeId>,
) -> Result<u32, Error> {
    let recovered = nodes.recover(gone, resumption).await?;
    if is_planted("cut-short-recovery") {
        return Err(Error::stopping());
    }
    if recovered.may_lack_records && shards.metadata.supports(Feature::Level4) {
        let plans = shards.metadata.catalog(Local).await?.shards();
        let aborts = plans.into_iter().map(|plan| async move {
            let route = shards.route_in(plan, "");
            route.propose(Kind::upkeep(Step::AbortAll(true))).await
        });
        try_join_all(aborts).await?;
    }
    nodes.finish_recovery().await?;
    Ok(recovered.restarted)
}

/// The command that a Raft group applies in place of what it has lost.
pub fn resumption(lost: Lost<'_>) -> Bytes {
    match lost {
        Lost::Partition(loss) => partitions_resumption(loss),
        Lost::Shard => Shard::resumption(),
    }
}

/// The partition may have missed the seal of the present layout. Without the seal a draining partition would take
/// writes, and a new partition would start below the end of the freed partition whose number it reuses.
fn partitions_resumption(it: PartitionLoss<'_>) -> Bytes {
    if !it.is_at_level_4 {
        return millrace_partition::resumption_at_level_3();
    }
    let topic = it.topic;
    let partition = it.partition;
    let is_sealed = topic.layout_epoch() > 1 && (partition as usize) < topic.partitions.len();
    let seal = Seal {
        layout_epoch: if is_sealed { topic.layout_epoch() } else { 0 },
        closes: is_sealed && partition >= topic.partition_count(),
        initial_offset: topic.initial_offset(partition),
        former_producers: it.next_producer_id,
        retires: false,
    };
    millrace_partition::resumption(it.loss, topic.id.created_ms(), seal)
}
