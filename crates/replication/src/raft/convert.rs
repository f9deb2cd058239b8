//! openraft's types to and from the disk's and the wire's, which must outlive its versions.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use millrace_record::NodeId;
use millrace_store::{self as store, Location, ReplicaId};
use openraft::alias::StoredMembershipOf;
use openraft::raft::{AppendEntriesRequest, VoteRequest, VoteResponse};
use openraft::vote::leader_id_std::CommittedLeaderId;
use openraft::{EntryPayload, LogIdOptionExt, StoredMembership};
use prost::Message;

use super::type_config::{Data, Entry, LogId, Membership, Snapshot, SnapshotMeta, Types, Vote};
use crate::wire::entry_head::Kind;
use crate::wire::{self};
use crate::{Command, GroupPlan, Unreadable};

impl From<store::EntryId> for wire::EntryId {
    fn from(store::EntryId { term, index }: store::EntryId) -> Self {
        Self { term, index }
    }
}

impl From<wire::EntryId> for store::EntryId {
    fn from(wire::EntryId { term, index }: wire::EntryId) -> Self {
        Self { term, index }
    }
}

impl From<LogId> for wire::EntryId {
    fn from(id: LogId) -> Self {
        entry_id(id).into()
    }
}

impl From<wire::EntryId> for LogId {
    fn from(id: wire::EntryId) -> Self {
        log_id(id.into())
    }
}

impl Kind {
    /// The head of the frame that stores an entry of this kind.
    pub fn into_head(self) -> Bytes {
        wire::EntryHead { kind: Some(self) }.encode_to_vec().into()
    }
}

pub fn log_id(id: store::EntryId) -> LogId {
    LogId::new(CommittedLeaderId::new(id.term), id.index)
}

pub fn entry_id(id: LogId) -> store::EntryId {
    store::EntryId {
        term: id.leader_id.term,
        index: id.index,
    }
}

impl From<Vote> for wire::Vote {
    fn from(vote: Vote) -> Self {
        Self {
            term: vote.leader_id.term,
            candidate: vote.leader_id.voted_for.0,
            won: vote.committed,
        }
    }
}

impl From<wire::Vote> for Vote {
    fn from(vote: wire::Vote) -> Self {
        Self {
            committed: vote.won,
            ..Self::new(vote.term, ReplicaId(vote.candidate))
        }
    }
}

impl From<store::Vote> for wire::Vote {
    fn from(vote: store::Vote) -> Self {
        Self {
            term: vote.term,
            candidate: vote.candidate,
            won: vote.won,
        }
    }
}

impl From<wire::Vote> for store::Vote {
    fn from(vote: wire::Vote) -> Self {
        Self {
            term: vote.term,
            candidate: vote.candidate,
            won: vote.won,
        }
    }
}

impl From<&Membership> for wire::Membership {
    fn from(membership: &Membership) -> Self {
        let voters = |set: &BTreeSet<ReplicaId>| wire::Voters {
            replicas: set.iter().map(|replica| replica.0).collect(),
        };
        let nodes = membership.nodes();
        Self {
            voters: membership.get_joint_config().iter().map(voters).collect(),
            nodes: nodes.map(|(replica, node)| (replica.0, node.0)).collect(),
        }
    }
}

impl From<&GroupPlan> for wire::Membership {
    fn from(plan: &GroupPlan) -> Self {
        let members = plan.members.iter().map(|it| (it.replica.0, it.node.0));
        let voters = members.clone().take(plan.voters);
        let replicas = voters.map(|(replica, _)| replica).collect();
        Self {
            voters: vec![wire::Voters { replicas }],
            nodes: members.collect(),
        }
    }
}

impl TryFrom<wire::Membership> for Membership {
    type Error = Unreadable;

    fn try_from(membership: wire::Membership) -> Result<Self, Unreadable> {
        if membership.voters.is_empty() {
            return Ok(Self::default());
        }
        let sets = membership.voters.into_iter();
        let sets = sets.map(|set| set.replicas.into_iter().map(ReplicaId).collect());
        let nodes = membership.nodes.into_iter();
        let nodes = BTreeMap::from_iter(nodes.map(|(id, node)| (ReplicaId(id), NodeId(node))));
        Self::new(sets.collect(), nodes).map_err(|error| Unreadable(error.to_string()))
    }
}

impl wire::Applied {
    pub fn new(last: Option<LogId>, membership: &StoredMembershipOf<Types>) -> Self {
        Self {
            last: last.map(Into::into),
            membership_entry: membership.log_id().map(Into::into),
            membership: Some(membership.membership().into()),
        }
    }
}

impl From<&SnapshotMeta> for wire::Applied {
    fn from(meta: &SnapshotMeta) -> Self {
        Self::new(meta.last_log_id, &meta.last_membership)
    }
}

impl TryFrom<wire::Applied> for SnapshotMeta {
    type Error = Unreadable;

    fn try_from(applied: wire::Applied) -> Result<Self, Unreadable> {
        let membership = applied.membership.unwrap_or_default().try_into()?;
        let membership_entry = applied.membership_entry.map(Into::into);
        Ok(Self {
            last_log_id: applied.last.map(Into::into),
            last_membership: StoredMembership::new(membership_entry, membership),
        })
    }
}

/// A snapshot from a replica whose vote is `vote`.
pub fn pack_snapshot(vote: Vote, snapshot: Snapshot) -> wire::Snapshot {
    let pair = |(key, value)| wire::Pair { key, value };
    wire::Snapshot {
        vote: Some(vote.into()),
        applied: Some((&snapshot.meta).into()),
        state: snapshot.snapshot.into_iter().map(pair).collect(),
        ..wire::Snapshot::default()
    }
}

/// The inverse of [`pack_snapshot`].
pub fn unpack_snapshot(packed: wire::Snapshot) -> Option<(wire::Vote, Snapshot)> {
    let pairs = packed.state.into_iter();
    let snapshot = Snapshot {
        meta: packed.applied.unwrap_or_default().try_into().ok()?,
        snapshot: pairs.map(|pair| (pair.key, pair.value)).collect(),
    };
    Some((packed.vote?, snapshot))
}

/// An entry's head and payload.
pub fn split(entry: Entry) -> (wire::EntryHead, Bytes) {
    let (kind, payload) = match entry.payload {
        EntryPayload::Blank => (None, Bytes::new()),
        EntryPayload::Normal(Data { command, .. }) => {
            (Some(Kind::Command(command.head)), command.payload)
        }
        EntryPayload::Membership(membership) => {
            (Some(Kind::Membership((&membership).into())), Bytes::new())
        }
    };
    (wire::EntryHead { kind }, payload)
}

/// The inverse of [`split`].
pub fn join(
    id: store::EntryId,
    head: wire::EntryHead,
    payload: Bytes,
    location: Option<Location>,
) -> Result<Entry, Unreadable> {
    let payload = match head.kind {
        None => EntryPayload::Blank,
        Some(Kind::Command(head)) => EntryPayload::Normal(Data {
            command: Command { head, payload },
            location,
        }),
        Some(Kind::Membership(membership)) => EntryPayload::Membership(membership.try_into()?),
    };
    let log_id = log_id(id);
    Ok(Entry { log_id, payload })
}

impl From<AppendEntriesRequest<Types>> for wire::Append {
    fn from(request: AppendEntriesRequest<Types>) -> Self {
        let entries = request.entries.into_iter().map(|entry| {
            let term = entry.log_id.leader_id.term;
            let (head, payload) = split(entry);
            wire::Entry {
                term,
                head: Some(head),
                payload,
            }
        });
        Self {
            vote: Some(request.vote.into()),
            previous: request.prev_log_id.map(Into::into),
            committed: request.leader_commit.map(Into::into),
            entries: entries.collect(),
        }
    }
}

impl TryFrom<wire::Append> for AppendEntriesRequest<Types> {
    type Error = Unreadable;

    fn try_from(append: wire::Append) -> Result<Self, Unreadable> {
        let vote = append.vote.filter(|vote| vote.won);
        let vote = vote.ok_or_else(|| Unreadable("an append has no leader".into()))?;
        let previous = append.previous.map(LogId::from);
        let numbered = append.entries.into_iter().zip(previous.next_index()..);
        let entries = numbered.map(|(entry, index)| {
            let term = entry.term;
            let head = entry.head.unwrap_or_default();
            join(store::EntryId { term, index }, head, entry.payload, None)
        });
        Ok(Self {
            vote: vote.into(),
            prev_log_id: previous,
            leader_commit: append.committed.map(Into::into),
            entries: entries.collect::<Result<_, _>>()?,
        })
    }
}

impl From<VoteRequest<Types>> for wire::Candidacy {
    fn from(request: VoteRequest<Types>) -> Self {
        Self {
            vote: Some(request.vote.into()),
            last: request.last_log_id.map(Into::into),
        }
    }
}

impl From<VoteResponse<Types>> for wire::Ballot {
    fn from(response: VoteResponse<Types>) -> Self {
        Self {
            vote: Some(response.vote.into()),
            last: response.last_log_id.map(Into::into),
            granted: response.vote_granted,
        }
    }
}

impl From<wire::Ballot> for VoteResponse<Types> {
    fn from(ballot: wire::Ballot) -> Self {
        let vote = Vote::from(ballot.vote.unwrap_or_default());
        Self::new(vote, ballot.last.map(Into::into), ballot.granted)
    }
}
