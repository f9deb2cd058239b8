//! The metadata's side of a resize. Whoever can reach the partitions seals them, and brings the barriers here.

use std::sync::Arc;
use std::time::Duration;

use millrace_error::Error;
use millrace_record::Offset;
use tokio::time::timeout;

use crate::Freshness::{Current, Local};
use crate::metadata::unconfirmed;
use crate::names::gone;
use crate::terms::last_term;
use crate::wire::command::Kind;
use crate::wire::resize_topic::Step;
use crate::wire::{Begin, Boundary, Free, MetadataRefusal, Moves, Publish, ResizeTopic};
use crate::{Assignment, MetadataClient, Placer, Topic};

/// How long a caller waits for a resize to end. The resize goes on regardless.
const RESIZE_WAIT: Duration = Duration::from_secs(120);
/// How long a request waits for the layout epoch that a partition has been sealed for. The wait outlasts a failed seal.
const LAYOUT_WAIT: Duration = Duration::from_secs(8);

/// Records the steps of resizes in the metadata.
pub struct Layouts {
    pub(crate) metadata: Arc<MetadataClient>,
    pub(crate) placer: Arc<Placer>,
}

impl Layouts {
    /// Begins a resize, with any partitions that it needs. Returns false if the topic has changed meanwhile.
    pub async fn begin_resize(
        &self,
        topic: &Topic,
        count: u32,
        assignment: &Assignment,
    ) -> Result<bool, Error> {
        if !topic.has_epochs_left() {
            let message = format!(
                "topic {:?} has been resized as often as a topic can be; copy it to a new one",
                topic.name
            );
            return Err(Error::invalid(message));
        }
        let catalog = self.metadata.catalog(Local).await?;
        let _placing = self.placer.placing.write().await;
        let partitions = self.placer.place(
            &catalog.state.read(),
            &[],
            &topic.partitions,
            count,
            topic.replica_count() as usize,
            assignment,
        )?;
        let begin = Begin {
            count,
            partitions,
            frees: topic.frees(),
            is_assigned: assignment.is_given(),
        };
        self.step(topic, Step::Begin(begin)).await
    }

    /// Ends the resize under way, and lets go of the boundaries before the epoch `first_needed`.
    pub async fn publish_resize(
        &self,
        topic: &Topic,
        barriers: Vec<Offset>,
        first_needed: u32,
    ) -> Result<bool, Error> {
        let boundary = Some(Boundary {
            layout_epoch: topic.layout_epoch() + 1,
            barriers,
        });
        let publish = Publish {
            boundary,
            first_needed,
        };
        self.step(topic, Step::Publish(publish)).await
    }

    /// Ends the resize under way without a change, in an epoch that the seals let through.
    pub async fn undo_resize(&self, topic: &Topic, why: String) -> Result<bool, Error> {
        self.step(topic, Step::Undo(why)).await
    }

    /// Stops expecting repeats from before an epoch, unless the topic has changed meanwhile.
    pub async fn end_grace(&self, topic: &Topic, layout_epoch: u32) -> Result<bool, Error> {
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
    ) -> Result<bool, Error> {
        let first = (topic.partitions.len() - ends.len()) as u32;
        let last_term = last_term(&self.metadata, &topic.partitions[first as usize..]);
        let free = Free {
            first,
            ends,
            last_term: last_term.filter(|_| are_retired).unwrap_or(0),
        };
        self.step(topic, Step::Free(free)).await
    }

    /// The topic once the resize that follows its present epoch has ended, and every live node knows.
    pub async fn await_resize(&self, topic: &Topic) -> Result<Arc<Topic>, Error> {
        let resized = timeout(RESIZE_WAIT, self.watch_for(topic, topic.layout_epoch() + 1)).await;
        let resized = resized.map_err(|_| unconfirmed())??;
        let added = resized.partitions.get(topic.partitions.len()..);
        let router = &self.metadata.router;
        router.await_leaders(added.unwrap_or_default()).await;
        // This changes nothing, and is answered once the others have applied all before it.
        _ = self.metadata.change(Kind::Moves(Moves::default())).await;
        Ok(resized)
    }

    /// The topic once it has the layout epoch that one of its partitions has been sealed for.
    pub async fn await_layout(
        &self,
        topic: &Topic,
        layout_epoch: u32,
    ) -> Result<Arc<Topic>, Error> {
        if let Ok(reached) = timeout(LAYOUT_WAIT, self.watch_for(topic, layout_epoch)).await {
            return reached;
        }
        let current = self.metadata.topic(&topic.name, Current).await?;
        if current.id == topic.id
            && current.layout_epoch() < layout_epoch
            && current.resize().is_none()
        {
            // Only `cluster recover` can have lost that resize.
            _ = self.step(&current, Step::Reach(layout_epoch)).await;
        }
        let message = format!("topic {:?} is being resized; try again", topic.name);
        Err(Error::unavailable(message))
    }

    async fn watch_for(&self, topic: &Topic, layout_epoch: u32) -> Result<Arc<Topic>, Error> {
        let catalog = self.metadata.catalog(Local).await?;
        loop {
            let version = catalog.version();
            let known = catalog.topic_by_id(topic.id);
            match known.ok_or_else(|| gone(&topic.name))? {
                known if known.layout_epoch() >= layout_epoch => return Ok(known),
                _ => catalog.passes(version).await,
            }
        }
    }

    async fn step(&self, topic: &Topic, step: Step) -> Result<bool, Error> {
        let resize = ResizeTopic {
            id: topic.id.to_string(),
            layout_epoch: topic.layout_epoch(),
            step: Some(step),
        };
        Ok(self.metadata.change(Kind::ResizeTopic(resize)).await? == MetadataRefusal::None)
    }
}
