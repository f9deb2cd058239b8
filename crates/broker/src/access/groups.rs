//! The rights that joining groups, committing and looking at them need.

use std::collections::BTreeMap;

use bytes::Bytes;
use futures_util::Stream;
use millrace_record::NodeId;
use tokio::sync::mpsc;

use super::Access;
use crate::groups::{
    Claim, Description, Entered, Entrant, Event, Failure, GroupDescription, GroupOffset,
    GroupOffsets, Heartbeat, Join, Refusal, Request, Round, Standing,
};
use crate::{Caller, Error, Resource, Right};

impl Access {
    fn on_group(&self, right: Right, name: &str) -> Result<(), Error> {
        self.require(right, Resource::Group, name)
    }

    pub(super) fn sees_group(&self, name: &str) -> bool {
        self.may(Right::Describe, Resource::Group, name)
    }

    pub(super) fn may_commit(&self, group: &str, offsets: &[GroupOffset]) -> Result<(), Error> {
        self.on_group(Right::Read, group)?;
        offsets
            .iter()
            .try_for_each(|it| self.on_topic(Right::Read, &it.partition.topic.name))
    }

    /// Serves a member until it leaves, is fenced, loses a right, or its requests end. Let it run to its end.
    pub async fn consume(
        self,
        join: Box<Join>,
        caller: Caller,
        requests: impl Stream<Item = Result<Request, Error>>,
        events: mpsc::Sender<Box<Event>>,
    ) -> Result<(), Error> {
        let (join, mut revocation) = (join.checked()?, self.revocation());
        let topics = join.topics.iter().map(|name| (Resource::Topic, name));
        for (resource, name) in [(Resource::Group, &join.group)].into_iter().chain(topics) {
            self.require(Right::Read, resource, name)?;
            revocation.add(Right::Read, resource, name);
        }
        self.attend(join, caller, revocation, requests, events)
            .await
    }

    /// Takes in a polling member's heartbeat. Its pattern matches only topics that the caller has a right on.
    pub async fn heartbeat(&self, group: &str, beat: Heartbeat) -> Result<Standing, Failure> {
        self.on_group(Right::Read, group)?;
        beat.names
            .iter()
            .flatten()
            .try_for_each(|name| self.on_topic(Right::Describe, name))?;
        self.broker
            .heartbeat(group, beat, |name| self.sees_topic(name))
            .await
    }

    /// Gives a new classic member the id with which it is to enter, or `None` if it is to enter without one.
    pub async fn invite(&self, group: &str, entrant: &Entrant) -> Result<Option<String>, Failure> {
        self.on_group(Right::Read, group)?;
        self.broker.invite(group, entrant).await
    }

    /// Enters a classic group's round, and waits until all members have.
    pub async fn enter(&self, group: &str, entrant: &Entrant) -> Result<Entered, Failure> {
        self.on_group(Right::Read, group)?;
        self.broker
            .enter(group, entrant, |name| self.sees_topic(name))
            .await
    }

    /// Hands in the assignments if the member leads, and waits for its own. Its generation must pass `is_meant`.
    pub async fn deal(
        &self,
        group: &str,
        claim: Claim,
        is_meant: impl Fn(&Round) -> bool,
        assignments: BTreeMap<String, Bytes>,
    ) -> Result<(Round, Bytes), Failure> {
        self.on_group(Right::Read, group)?;
        self.broker.deal(group, claim, is_meant, assignments).await
    }

    /// Notes that a classic member is alive, and returns how its generation stands.
    pub async fn round(&self, group: &str, claim: &Claim) -> Result<Round, Failure> {
        self.on_group(Right::Read, group)?;
        self.broker.round(group, claim).await
    }

    /// Removes a polling or classic member. With `away`, a static polling member's place is kept for its successor.
    pub async fn quit(&self, group: &str, claim: Claim, away: bool) -> Result<(), Failure> {
        self.on_group(Right::Read, group)?;
        self.broker.quit(group, claim, away).await
    }

    /// Stores offsets for a group that has no members, all or none.
    pub async fn commit_offsets(
        &self,
        group: &str,
        offsets: Vec<GroupOffset>,
    ) -> Result<(), Error> {
        self.may_commit(group, &offsets)?;
        self.broker.commit_offsets(group, offsets).await
    }

    /// Stores offsets for a member without a stream, or from outside, and returns the outcome of each.
    pub async fn commit_as(
        &self,
        group: &str,
        claim: Option<Claim>,
        offsets: &[GroupOffset],
    ) -> Result<Vec<Result<(), Refusal>>, Failure> {
        self.may_commit(group, offsets)?;
        self.broker.commit_as(group, claim, offsets).await
    }

    /// Removes a group's offsets in some partitions of a topic that none of its members reads.
    pub async fn forget_offsets(
        &self,
        group: &str,
        topic: &str,
        indexes: Vec<u32>,
    ) -> Result<(), Failure> {
        self.on_group(Right::Delete, group)?;
        self.on_topic(Right::Read, topic)?;
        self.broker.forget_offsets(group, topic, indexes).await
    }

    /// Deletes a group that has no members, and its offsets.
    pub async fn delete_group(&self, group: &str) -> Result<(), Error> {
        self.on_group(Right::Delete, group)?;
        self.broker.delete_group(group).await
    }

    /// The node that leads a group's shard.
    pub async fn coordinator(&self, group: &str) -> Result<NodeId, Error> {
        self.on_group(Right::Describe, group)?;
        self.broker.coordinator(group).await
    }

    /// What the coordinator has of a group, if it exists. It names only topics that the caller has a right on.
    pub async fn group(&self, group: &str) -> Result<Option<Description>, Error> {
        self.on_group(Right::Describe, group)?;
        let mut found = self.broker.group(group).await?;
        if let Some(group) = &mut found {
            group.topics.retain(|topic| self.sees_topic(&topic.name));
            for member in group.members.values_mut() {
                let streamed = member.profile.as_mut().map(|it| &mut it.topics);
                let polled = member.polling.as_mut().map(|it| &mut it.names);
                for names in streamed.into_iter().chain(polled) {
                    names.retain(|name| self.sees_topic(name));
                }
                if let Some(classic) = member.polling.as_mut().and_then(|it| it.classic.as_mut()) {
                    classic.hide_topics(|name| self.sees_topic(name));
                }
            }
            if group.round.as_ref().is_some_and(Round::is_of_consumers) {
                for member in group.classic_members.values_mut() {
                    member.hide_topics(|name| self.sees_topic(name));
                }
            }
        }
        Ok(found)
    }

    /// A group's offsets in the topics that the caller has a right on, in order.
    pub async fn group_offsets(&self, group: &str) -> Result<GroupOffsets, Error> {
        self.on_group(Right::Describe, group)?;
        let mut offsets = self.broker.group_offsets(group).await?;
        for offsets in [
            &mut offsets.committed,
            &mut offsets.pending,
            &mut offsets.negative,
        ] {
            offsets.retain(|it| self.sees_topic(&it.partition.topic.name));
        }
        Ok(offsets)
    }

    /// A group's members, with their partitions and its progress in the topics that the caller has a right on. Unless `confirmed`, the end
    /// offsets may be a moment old.
    pub async fn describe_group(
        &self,
        group: &str,
        confirmed: bool,
    ) -> Result<GroupDescription, Error> {
        self.on_group(Right::Describe, group)?;
        let mut described = self.broker.describe_group(group, confirmed).await?;
        described
            .progress
            .retain(|it| self.sees_topic(&it.partition.topic.name));
        for member in &mut described.members {
            member.topics.retain(|name| self.sees_topic(name));
            member
                .partitions
                .retain(|it| self.sees_topic(&it.topic.name));
        }
        Ok(described)
    }

    /// Up to `limit` of the groups that the caller has a right on, whose names come after `after`, in order.
    pub async fn groups(&self, after: &str, limit: usize) -> Result<Vec<Description>, Error> {
        self.require_login()?;
        let (mut seen, mut after) = (Vec::new(), Some(after.to_owned()));
        while let Some(start) = after.filter(|_| seen.len() < limit) {
            let page = self.broker.groups(&start, limit).await?;
            after = page.get(limit - 1).map(|last| last.name.clone());
            seen.extend(page.into_iter().filter(|it| self.sees_group(&it.name)));
        }
        seen.truncate(limit);
        Ok(seen)
    }

    /// Those of them in the shards that this node leads. It fails while any shard has no leader.
    pub async fn groups_led_here(&self) -> Result<Vec<Description>, Error> {
        self.require_login()?;
        let mut groups = self.broker.groups_led_here().await?;
        groups.retain(|it| self.sees_group(&it.name));
        Ok(groups)
    }
}
