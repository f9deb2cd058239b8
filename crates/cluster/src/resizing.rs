//! The metadata's side of a resize. Whoever can reach the partitions seals them, and brings the barriers here.

use std::sync::Arc;
use std::time::Duration;

use millrace_record::Offset;
use tokio::time::timeout;

use crate::admin::gone;
use crate::machine::GROUP;
use crate::wire::command::Kind;
use crate::wire::resize_topic::Step;
use crate::wire::{Begin, Boundary, Free, Moves, Publish, Refusal, ResizeTopic};
use crate::{Assignment, Cluster, ClusterError, Topic};

/// How long a caller waits for a resize to end. It goes on regardless.
const RESIZE_WAIT: Duration = Duration::from_secs(120);
/// How long a request waits for the layout epoch that a partition has been sealed for. That outlasts a failed sealing.
const LAYOUT_WAIT: Duration = Duration::from_secs(8);

impl Cluster {
    /// Whether this node leads the metadata.
    pub fn leads_metadata(&self) -> bool {
        self.replication
            .leader(GROUP)
            .is_some_and(|it| it.member.node == self.replication.node())
    }

    /// Begins a resize, with any partitions that it needs. Returns false if the topic has changed meanwhile.
    pub async fn begin_resize(
        &self,
        topic: &Topic,
        count: u32,
        assignment: &Assignment,
    ) -> Result<bool, ClusterError> {
        if !topic.has_epochs_left() {
            let message = format!(
                "topic {:?} has been resized as often as a topic can be; copy it to a new one",
                topic.name
            );
            return Err(ClusterError::Invalid(message));
        }
        let (metadata, _placing) = (self.metadata().await?, self.placing.lock().await);
        let partitions = self.place(
            &metadata.state.read(),
            &topic.partitions,
            count,
            topic.replica_count() as usize,
            assignment,
        )?;
        self.step(
            topic,
            Step::Begin(Begin {
                count,
                partitions,
                frees: topic.frees(),
                is_assigned: assignment.is_given(),
            }),
        )
        .await
    }

    /// Ends the resize under way, and lets go of the boundaries before the epoch `first_needed`.
    pub async fn publish_resize(
        &self,
        topic: &Topic,
        barriers: Vec<Offset>,
        first_needed: u32,
    ) -> Result<bool, ClusterError> {
        let boundary = Some(Boundary {
            layout_epoch: topic.layout_epoch() + 1,
            barriers,
        });
        self.step(
            topic,
            Step::Publish(Publish {
                boundary,
                first_needed,
            }),
        )
        .await
    }

    /// Ends it without a change, in an epoch that the seals let through.
    pub async fn undo_resize(&self, topic: &Topic, why: String) -> Result<bool, ClusterError> {
        self.step(topic, Step::Undo(why)).await
    }

    /// Stops expecting repeats from before an epoch, unless the topic has changed meanwhile.
    pub async fn end_grace(&self, topic: &Topic, layout_epoch: u32) -> Result<bool, ClusterError> {
        self.step(topic, Step::EndGrace(layout_epoch)).await
    }

    /// Removes a topic's last partitions, which have these ends, unless a resize has begun meanwhile.
    ///
    /// From level 4 on Kafka's clients write to draining partitions, so those that are not retired stay.
    pub async fn free_partitions(
        &self,
        topic: &Topic,
        ends: Vec<Offset>,
        are_retired: bool,
    ) -> Result<bool, ClusterError> {
        let first = (topic.partitions.len() - ends.len()) as u32;
        let last_term = self.last_term(&topic.partitions[first as usize..]);
        let free = Free {
            first,
            ends,
            last_term: last_term.filter(|_| are_retired).unwrap_or(0),
        };
        self.step(topic, Step::Free(free)).await
    }

    /// The topic once the resize that follows its present epoch has ended, and every live node knows.
    pub async fn await_resize(&self, topic: &Topic) -> Result<Arc<Topic>, ClusterError> {
        let resized = timeout(RESIZE_WAIT, self.watch_for(topic, topic.layout_epoch() + 1)).await;
        let resized = resized.map_err(|_| ClusterError::Unknown)??;
        self.await_leaders(
            resized
                .partitions
                .get(topic.partitions.len()..)
                .unwrap_or_default(),
        )
        .await;
        // This changes nothing, and is answered once the others have applied all before it.
        _ = self.change(Kind::Moves(Moves::default())).await;
        Ok(resized)
    }

    /// The topic once it has the layout epoch that one of its partitions has been sealed for.
    pub async fn await_layout(
        &self,
        topic: &Topic,
        layout_epoch: u32,
    ) -> Result<Arc<Topic>, ClusterError> {
        if let Ok(reached) = timeout(LAYOUT_WAIT, self.watch_for(topic, layout_epoch)).await {
            return reached;
        }
        let current = self.current_topic(&topic.name).await?;
        if current.id == topic.id
            && current.layout_epoch() < layout_epoch
            && current.resize().is_none()
        {
            // Only `cluster recover` can have lost that resize.
            _ = self.step(&current, Step::Reach(layout_epoch)).await;
        }
        Err(ClusterError::Unavailable(format!(
            "topic {:?} is being resized; try again",
            topic.name
        )))
    }

    async fn watch_for(
        &self,
        topic: &Topic,
        layout_epoch: u32,
    ) -> Result<Arc<Topic>, ClusterError> {
        let catalog = self.catalog().await?;
        loop {
            let version = catalog.version();
            match catalog
                .topic_by_id(topic.id)
                .ok_or_else(|| gone(&topic.name))?
            {
                known if known.layout_epoch() >= layout_epoch => return Ok(known),
                _ => catalog.passes(version).await,
            }
        }
    }

    async fn step(&self, topic: &Topic, step: Step) -> Result<bool, ClusterError> {
        let resize = ResizeTopic {
            id: topic.id.to_string(),
            layout_epoch: topic.layout_epoch(),
            step: Some(step),
        };
        Ok(self.change(Kind::ResizeTopic(resize)).await? == Refusal::None)
    }
}
