//! The members of classic groups, whose calls wait for one another.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use millrace_cluster::{Feature, MetadataClient};
use millrace_coordinator::wire::{
    self, Claim, ClassicMember, Rebalance, Refusal, Stage, Until, command,
};
use millrace_error::{Error, ErrorKind};
use uuid::Uuid;
use uuid::fmt::Hyphenated;

use crate::{
    Failure, MAX_MEMBERS, MAX_NAME_BYTES, Shards, check_label, check_optional_label, migration,
    new_stream,
};

const MAX_PROTOCOLS: usize = 32;
/// For all members' metadata, and again for all their assignments.
const MAX_GROUP_BYTES: usize = 32 << 20;

/// A request to be in a classic group's next generation.
#[derive(Debug)]
pub struct JoinRequest {
    /// The member's id, or empty if the member has no id yet.
    pub id: String,
    /// The kind of client, such as "consumer".
    pub family: String,
    /// The member's names, timeouts and protocols.
    pub member: ClassicMember,
    /// If the group is empty, the rebalance waits for more members until none has come for this long.
    pub initial_delay: Duration,
}

/// The generation that a member has joined.
#[derive(Debug)]
pub struct JoinReply {
    /// The member's id.
    pub id: String,
    /// The generation's number, protocol and leader.
    pub rebalance: Rebalance,
    /// Every member, if the joining member leads.
    pub members: BTreeMap<String, ClassicMember>,
    /// The former leader whose place the joining member takes. The former leader's assignments stand.
    pub replaced_leader: Option<String>,
}

impl JoinRequest {
    /// As in Kafka, an id begins with the name of the instance or the client, which decides its place in an assignment.
    fn new_id(&self) -> String {
        let name = self.member.instance.as_ref();
        let name = name.unwrap_or(&self.member.client_id);
        let max_bytes = MAX_NAME_BYTES - "-".len() - Hyphenated::LENGTH;
        let name = &name[..name.floor_char_boundary(max_bytes)];
        format!("{name}-{}", Uuid::new_v4())
    }

    /// The command for this request. A member without an id gets a fresh id.
    fn command(&self, is_at_level_4: bool) -> Result<wire::JoinGroup, Failure> {
        let protocols = &self.member.protocols;
        if protocols.len() > MAX_PROTOCOLS || check_label("protocol type", &self.family).is_err() {
            return Err(Failure::Refused(Refusal::OtherProtocol));
        } else if self.id.len() > MAX_NAME_BYTES {
            return Err(Failure::Refused(Refusal::NoMember));
        }
        check_optional_label("instance id", self.member.instance.as_deref())?;
        check_size(protocols.iter().map(|it| it.name.len() + it.metadata.len()))?;
        let is_new = self.id.is_empty();
        Ok(wire::JoinGroup {
            member: match is_new {
                true => self.new_id(),
                false => self.id.clone(),
            },
            is_new,
            family: self.family.clone(),
            joiner: Some(ClassicMember {
                stream: new_stream(),
                ..self.member.clone()
            }),
            max_members: MAX_MEMBERS,
            max_bytes: MAX_GROUP_BYTES as u64,
            migration: None,
            initial_delay_ms: is_at_level_4.then_some(self.initial_delay.as_millis() as u32),
        })
    }
}

/// Serves the members of Kafka's classic group protocol.
#[allow(missing_docs, reason = "the types say it")]
pub struct ClassicProtocol {
    pub metadata: Arc<MetadataClient>,
    pub shards: Arc<Shards>,
}

impl ClassicProtocol {
    /// Gives a new member the id to join with, if the group would accept the member. Below level 4 there is no such id.
    ///
    /// A client that gives up on joining and tries again then leaves no second member behind.
    pub async fn invite(
        &self,
        group: &str,
        joiner: &JoinRequest,
    ) -> Result<Option<String>, Failure> {
        if !self.metadata.supports(Feature::Level4) {
            return Ok(None);
        }
        let route = self.shards.route(group).await?;
        let join_group = joiner.command(true)?;
        let id = join_group.member.clone();
        route.submit(command::Kind::Invite(join_group)).await?;
        Ok(Some(id))
    }

    /// Joins a rebalance, and waits until all members have. The coordinator assigns only topics that pass `is_seen`.
    pub async fn join_group(
        &self,
        group: &str,
        joiner: &JoinRequest,
        is_seen: impl Fn(&str) -> bool,
    ) -> Result<JoinReply, Failure> {
        let route = self.shards.route(group).await?;
        let join_group = joiner.command(self.metadata.supports(Feature::Level4))?;
        let member = join_group.member.clone();
        let outcome = migration::join_group(&route, join_group, is_seen).await?;
        let claim = Claim {
            member,
            instance: joiner.member.instance.clone(),
            epoch: outcome.generation,
            is_classic: false,
        };
        let answer = route.call(&claim, Until::Gathered).await?;
        let no_member = Failure::Refused(Refusal::NoMember);
        Ok(JoinReply {
            id: claim.member,
            rebalance: answer.rebalance.ok_or(no_member)?,
            members: answer.classic_members,
            replaced_leader: outcome.replaced_leader,
        })
    }

    /// Stores the leader's assignments, and waits for the member's own. The member's generation must pass `is_meant`.
    pub async fn sync_group(
        &self,
        group: &str,
        claim: Claim,
        is_meant: impl Fn(&Rebalance) -> bool,
        assignments: BTreeMap<String, Bytes>,
    ) -> Result<(Rebalance, Bytes), Failure> {
        let route = self.shards.route(group).await?;
        let rebalance = self.rebalance(group, &claim).await?;
        // While the coordinator assigned, each member was told its own first protocol.
        let follows_downgrade = rebalance.is_synced
            && rebalance.leader.is_empty()
            && rebalance.stage() == Stage::Gathering;
        if !is_meant(&rebalance) && !follows_downgrade {
            return Err(Failure::Refused(Refusal::OtherProtocol));
        } else if rebalance.stage() == Stage::Gathering {
            return Err(Failure::Refused(Refusal::Rebalancing));
        }
        if rebalance.stage() == Stage::Syncing && rebalance.leader == claim.member {
            check_size(assignments.iter().map(|(id, it)| id.len() + it.len()))?;
            let claim = Some(claim.clone());
            let sync = wire::SyncGroup { claim, assignments };
            route.submit(command::Kind::SyncGroup(sync)).await?;
        }
        let mut answer = route.call(&claim, Until::Synced).await?;
        let synced = answer.rebalance.filter(|rebalance| rebalance.is_synced);
        let synced = synced.zip(answer.classic_members.remove(&claim.member));
        let (rebalance, member) = synced.ok_or(Failure::Refused(Refusal::Rebalancing))?;
        Ok((rebalance, member.assignment))
    }

    /// Takes in a member's heartbeat, and returns the state of the member's generation.
    pub async fn rebalance(&self, group: &str, claim: &Claim) -> Result<Rebalance, Failure> {
        let route = self.shards.route(group).await?;
        let answer = route.call(claim, Until::Now).await?;
        answer.rebalance.ok_or(Failure::Refused(Refusal::NoMember))
    }
}

fn check_size(sizes: impl Iterator<Item = usize>) -> Result<(), Error> {
    if sizes.sum::<usize>() <= MAX_GROUP_BYTES {
        return Ok(());
    }
    let message =
        format!("a group's metadata and assignments may each have {MAX_GROUP_BYTES} bytes");
    Err(Error::new(ErrorKind::TooLarge, message))
}
