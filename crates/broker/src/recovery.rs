//! Joins what the metadata knows of a partition to the command with which it goes on after a loss.

use bytes::Bytes;
use millrace_cluster::PartitionLoss;
use millrace_partition::Seal;

/// The command that a partition applies in place of what it has lost.
///
/// The partition may have missed the seal of the present layout. Without it a draining partition would take writes, and
/// a new one would start below the end of the freed one whose number it has.
pub fn resumption(it: PartitionLoss<'_>) -> Bytes {
    if !it.is_at_level_4 {
        return millrace_partition::resumption_at_level_3();
    }
    let (topic, partition) = (it.topic, it.partition);
    let is_sealed = topic.layout_epoch() > 1 && (partition as usize) < topic.partitions.len();
    let seal = Seal {
        layout_epoch: if is_sealed { topic.layout_epoch() } else { 0 },
        closes: is_sealed && partition >= topic.partition_count(),
        floor: topic.floor(partition),
        former_producers: it.next_producer_id,
    };
    millrace_partition::resumption(it.loss, topic.id.created_ms(), seal)
}
