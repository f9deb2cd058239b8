//! Consumer groups, from outside.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use millrace_proto::v1;

use super::{Admin, Subject};
use crate::node::Node;
use crate::{Error, ErrorCode, Offset, TopicPartition};

/// Whether a group's partitions are where they should be. It prints in lower case.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum GroupState {
    /// It has no members.
    Empty,
    /// Some partitions wait for their owners to release them. The others flow.
    Rebalancing,
    /// Every partition is with its owner.
    Stable,
    /// A state that this release of the client does not know.
    Other,
}

impl fmt::Display for GroupState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

/// A consumer group.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Group {
    /// Its name.
    pub name: String,
    /// Its state.
    pub state: GroupState,
    /// How many members it has.
    pub member_count: u32,
}

/// A group in detail.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct GroupDescription {
    /// The group.
    pub group: Group,
    /// The node that leads its shard of the coordinator.
    pub coordinator: u32,
    /// In the order in which they joined.
    pub members: Vec<GroupMember>,
    /// Every partition of the topics that it subscribes to or has an offset in, in order.
    pub offsets: Vec<GroupProgress>,
}

/// One member of a group.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct GroupMember {
    /// Its id.
    pub id: String,
    /// Its label.
    pub client_id: String,
    /// The topics that it subscribes to.
    pub topics: Vec<String>,
    /// The partitions that it owns, in order, with those that it has yet to release.
    pub partitions: Vec<TopicPartition>,
    /// Rises whenever its partitions change.
    pub epoch: u64,
}

/// How far a group has got in one partition.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct GroupProgress {
    /// The partition.
    pub partition: TopicPartition,
    /// The next offset to read, if the group has committed one.
    pub committed: Option<Offset>,
    /// The next offset to be written, if the partition has a leader.
    pub end_offset: Option<Offset>,
    /// The records that the group has yet to read, and can, if the partition has a leader. Without a commit, that is all of them.
    pub lag: Option<u64>,
    /// How many offsets were removed, by retention or a trim, before the group got to them.
    pub removed_unread: u64,
    /// Since a resize, its records are held back until the group has committed earlier ones in this partition of its topic.
    pub waiting_for: Option<u32>,
}

impl Group {
    fn from_node(group: v1::Group) -> Self {
        Self {
            state: match group.state() {
                v1::GroupState::Empty => GroupState::Empty,
                v1::GroupState::Rebalancing => GroupState::Rebalancing,
                v1::GroupState::Stable => GroupState::Stable,
                v1::GroupState::Unspecified => GroupState::Other,
            },
            name: group.name,
            member_count: group.member_count,
        }
    }
}

impl GroupMember {
    fn from_node(member: v1::GroupMember) -> Self {
        let partitions = member.partitions.iter().map(TopicPartition::from_node);
        let mut partitions: Vec<_> = partitions.collect();
        partitions.sort_unstable();
        Self {
            id: member.id,
            client_id: member.client_id,
            topics: member.topics,
            partitions,
            epoch: member.epoch,
        }
    }
}

fn by_partition(offsets: Vec<v1::GroupOffset>) -> BTreeMap<TopicPartition, Offset> {
    let entry = |committed: v1::GroupOffset| {
        let partition = committed.partition.unwrap_or_default();
        (TopicPartition::from_node(&partition), committed.offset)
    };
    offsets.into_iter().map(entry).collect()
}

impl Admin {
    /// Every group, in order of name.
    pub async fn list_groups(&self) -> Result<Vec<Group>, Error> {
        let groups = self.pool.ask_pages(|node, page_token| async move {
            let request = v1::ListGroupsRequest { page_token };
            let page = node.answer(node.groups().list_groups(request).await)?;
            Ok((page.groups, page.next_page_token))
        });
        Ok(groups.await?.into_iter().map(Group::from_node).collect())
    }

    /// A group's members, and how far behind it is in each partition.
    pub async fn describe_group(&self, name: &str) -> Result<GroupDescription, Error> {
        let response = self.pool.ask(|node| async move {
            let request = v1::DescribeGroupRequest {
                group: name.into(),
                page_token: None,
            };
            node.answer(node.groups().describe_group(request).await)
        });
        let response = response.await?;
        let offsets = response.offsets.into_iter().map(|it| GroupProgress {
            partition: TopicPartition::from_node(&it.partition.unwrap_or_default()),
            committed: it.committed,
            end_offset: it.end_offset,
            lag: it.lag,
            removed_unread: it.removed_unread,
            waiting_for: it.waiting_for,
        });
        let members = response.members.into_iter().map(GroupMember::from_node);
        Ok(GroupDescription {
            group: Group::from_node(response.group.unwrap_or_default()),
            coordinator: response.coordinator,
            members: members.collect(),
            offsets: offsets.collect(),
        })
    }

    /// The next offset that a group reads in each partition where it has committed one. It is never stale.
    ///
    /// Offsets in a transaction count once it has finished committing.
    pub async fn committed_offsets(
        &self,
        group: &str,
    ) -> Result<BTreeMap<TopicPartition, Offset>, Error> {
        let ask = |node: Arc<Node>| async move { node.group_offsets(group).await };
        Ok(by_partition(self.pool.ask(ask).await?.offsets))
    }

    /// Like [`committed_offsets`](Self::committed_offsets), once no transaction has offsets for the group. It fails if a
    /// transaction still has some at the timeout.
    pub async fn settled_offsets(
        &self,
        group: &str,
    ) -> Result<BTreeMap<TopicPartition, Offset>, Error> {
        let found = self.pool.ask(|node| async move {
            let found = node.group_offsets(group).await?;
            let message = format!("group {group:?} has offsets in an unfinished transaction; see `millrace transaction list`");
            found.pending.is_empty().then_some(found.offsets).ok_or(Error::retriable(ErrorCode::Unavailable, message))
        });
        found.await.map(by_partition)
    }

    /// Sets where a group reads next, all or none. It creates the group if need be, and fails if it has members.
    pub async fn commit_offsets(
        &self,
        group: &str,
        offsets: impl IntoIterator<Item = (TopicPartition, Offset)>,
    ) -> Result<(), Error> {
        let offsets = offsets.into_iter().map(|(named, offset)| named.at(offset));
        let request = &v1::CommitOffsetsRequest {
            group: group.into(),
            offsets: offsets.collect(),
        };
        let change = self.change(Subject::Group(group), |node, _| async move {
            node.answer(node.groups().commit_offsets(request.clone()).await)
        });
        change.await.map(drop)
    }

    /// Deletes a group and its offsets. It fails if the group has members.
    pub async fn delete_group(&self, name: &str) -> Result<(), Error> {
        let change = self.change(Subject::Group(name), |node, in_doubt| async move {
            let request = v1::DeleteGroupRequest { group: name.into() };
            match node.answer(node.groups().delete_group(request).await) {
                Err(error) if in_doubt && error.code() == ErrorCode::GroupNotFound => Ok(()),
                answer => answer.map(drop),
            }
        });
        change.await
    }
}
