//! An operator who cannot decide how many partitions a topic should have.

use std::sync::Arc;
use std::time::Duration;

use super::publishers::COPIERS;
use super::{PAUSE, Stage};

/// The topic that is resized, and the group that reads it.
pub const ELASTIC: &str = "elastic";
pub const FOLLOWERS: &str = "followers";
/// Its members fall behind by this much. If they kept up, they would have each key in order even with no barrier.
pub const NAP: Duration = Duration::from_millis(1500);

/// It also trims what the groups have committed in draining partitions, so that those are freed.
pub async fn resize(stage: Arc<Stage>) {
    let admin = stage.library.admin();
    while !stage.calm.is_cancelled() {
        // It stays small for long enough that the others can go.
        let most = if stage.history.start.elapsed().as_secs() % 40 < 15 {
            7
        } else {
            3
        };
        _ = admin.resize_topic(ELASTIC, fastrand::u32(1..=most)).await;
        let (Ok(topic), Ok(offsets), Ok(copied)) = (
            admin.describe_topic(ELASTIC).await,
            admin.committed_offsets(FOLLOWERS).await,
            admin.committed_offsets(COPIERS).await,
        ) else {
            tokio::time::sleep(PAUSE).await;
            continue;
        };
        for (it, offset) in offsets
            .into_iter()
            .filter(|(it, _)| it.partition >= topic.topic.partition_count)
        {
            let offset = match stage.has_release {
                true => offset,
                false => offset.min(copied.get(&it).copied().unwrap_or(0)),
            };
            _ = admin.trim_topic(ELASTIC, it.partition, offset).await;
        }
        // Often too short for the clients to have heard of the last one.
        let rest = Duration::from_secs(6).mul_f32(fastrand::f32().powi(2));
        stage
            .calm
            .run_until_cancelled(tokio::time::sleep(rest))
            .await;
    }
}
