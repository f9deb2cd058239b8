//! Members that poll for their partitions. Most heartbeats change nothing, and reach no log.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use millrace_cluster::Freshness::{Latest, Local};
use millrace_cluster::{Catalog, Feature, MetadataClient, check_name};
use millrace_coordinator::wire::{
    self, Assignor, Claim, Description, MemberRecord, Partition, Polling, Profile, Refusal, Until,
    command,
};
use millrace_coordinator::{Partitions, unpack};
use millrace_error::Error;
use millrace_record::TopicId;

use crate::{
    Failure, MAX_MEMBERS, MAX_NAME_BYTES, Route, Shards, check_label, check_optional_label,
    check_topic_count, fact, matcher, migration, new_stream,
};

/// What a polling member says. An omitted field keeps its last value.
#[derive(Debug)]
pub struct Heartbeat {
    /// The member's id and epoch. Epoch 0 asks to join.
    pub claim: Claim,
    /// The member's label.
    pub client_id: String,
    /// Where the member connects from.
    pub host: String,
    /// The member's rack, which is only shown.
    pub rack: Option<String>,
    /// The topics that the member names.
    pub names: Option<Vec<String>>,
    /// Unless empty, also subscribes the member to every topic whose whole name matches.
    pub pattern: Option<String>,
    /// The assignor that the member asks for.
    pub assignor: Option<Assignor>,
    /// How long the member may be silent.
    pub session_timeout: Duration,
    /// How long the member may keep a revoked partition.
    pub release_timeout_ms: Option<u32>,
    /// All the partitions that the member holds.
    pub holds: Option<Vec<(TopicId, Vec<u32>)>>,
}

/// What a polling member is told.
#[derive(Debug)]
pub struct HeartbeatReply {
    /// The epoch that the member is to claim from now on.
    pub epoch: i32,
    /// All the partitions that the member may hold.
    pub partitions: Vec<(TopicId, Vec<u32>)>,
    /// The member may not have been told of exactly these partitions.
    pub is_news: bool,
    /// More partitions are on their way to the member.
    pub is_waiting: bool,
}

impl Heartbeat {
    /// Checks that the pattern is valid.
    pub fn check_pattern(&self) -> Result<(), Error> {
        matcher(self.pattern.as_deref()).map(drop)
    }

    /// Fills in what a join leaves out, if the group has the member already.
    async fn recall(&mut self, route: &Route<'_>) {
        let known = route.call(&self.claim, Until::Now).await.ok();
        let Some(member) = known.and_then(|view| view.members.into_values().next()) else {
            return;
        };
        let was = member.polling.unwrap_or_default();
        let had = member.profile.unwrap_or_default();
        self.names.get_or_insert(was.names);
        self.pattern = self.pattern.take().or(was.pattern);
        self.assignor = self.assignor.or((!had.abstains).then(|| had.assignor()));
    }
}

/// The topics that a member subscribes to. A name that no topic could have is passed over.
fn subscription(
    polling: &Polling,
    catalog: &Catalog,
    is_seen: impl Fn(&str) -> bool,
) -> Result<Vec<String>, Error> {
    let mut topics = polling.names.clone();
    topics.retain(|name| check_name(name).is_ok());
    if let Some(matcher) = matcher(polling.pattern.as_deref())? {
        let all = catalog.topics().into_iter();
        let matching = all.filter(|it| matcher.is_match(&it.name) && is_seen(&it.name));
        topics.extend(matching.map(|topic| topic.name.clone()));
    }
    check_topic_count(&mut topics).map(|()| topics)
}

/// Serves the members of Kafka's consumer protocol (KIP-848).
#[allow(missing_docs, reason = "the types say it")]
pub struct ConsumerProtocol {
    pub metadata: Arc<MetadataClient>,
    pub shards: Arc<Shards>,
}

impl ConsumerProtocol {
    /// Takes in a polling member's heartbeat. The member's pattern matches only the topics that pass `is_seen`.
    pub async fn heartbeat(
        &self,
        group: &str,
        mut heartbeat: Heartbeat,
        is_seen: impl Fn(&str) -> bool,
    ) -> Result<HeartbeatReply, Failure> {
        let route = self.shards.route(group).await?;
        check_label("member id", &heartbeat.claim.member)?;
        check_optional_label("instance id", heartbeat.claim.instance.as_deref())?;
        if heartbeat.claim.epoch == 0 {
            heartbeat.recall(&route).await;
        }
        let mut claim = heartbeat.claim;
        check_optional_label("rack", heartbeat.rack.as_deref())?;
        let (view, freshness) = match claim.epoch {
            0 => (Description::default(), Latest),
            _ => (route.call(&claim, Until::Now).await?, Local),
        };
        let catalog = self.metadata.catalog(freshness).await?;
        if view.rebalance.is_some() {
            return Err(Failure::Refused(Refusal::OtherProtocol));
        }
        let member = view.members.values().next().cloned().unwrap_or_default();
        let was = member.polling.clone().unwrap_or_default();
        let had = member.profile.clone().unwrap_or_default();
        let holds = heartbeat.holds.map(|holds| by_serial(&view, holds));
        if !member.takes_epoch(claim.epoch, holds.as_ref()) {
            return Err(Failure::Refused(Refusal::WrongEpoch));
        }
        let joins = claim.epoch == 0;
        let reconciles = self.metadata.supports(Feature::Level4);
        let mut names = heartbeat.names.unwrap_or(was.names.clone());
        names.retain(|name| name.len() <= MAX_NAME_BYTES);
        check_topic_count(&mut names)?;
        let polling = Polling {
            instance: claim.instance.clone().or(was.instance.clone()),
            rack: heartbeat.rack.or(was.rack.clone()),
            host: heartbeat.host,
            names,
            pattern: heartbeat.pattern.or(was.pattern.clone()),
            ..was.clone()
        };
        let release_timeout_ms = heartbeat.release_timeout_ms;
        let profile = Profile {
            client_id: heartbeat.client_id,
            topics: subscription(&polling, catalog, is_seen)?,
            assignor: heartbeat.assignor.map_or(had.assignor, Into::into),
            session_timeout_ms: heartbeat.session_timeout.as_millis() as u32,
            release_timeout_ms: release_timeout_ms.unwrap_or(had.release_timeout_ms),
            abstains: heartbeat.assignor.is_none() && (had.abstains || joins && reconciles),
        };
        let has_news = member.has_news(&view, holds.as_ref());
        if !has_news && polling == was && profile == had {
            return Ok(reply_to(&view, &member, &member));
        }
        let topics = profile.topics.iter().filter_map(|name| catalog.topic(name));
        let poll = wire::Poll {
            claim: Some(claim.clone()),
            topics: topics.map(|topic| fact(&topic)).collect(),
            profile: Some(profile),
            polling: Some(Polling {
                offered: Vec::new(),
                reconciliation: None,
                ..polling
            }),
            stream: new_stream(),
            reports: holds.is_some(),
            reported: holds.into_iter().flatten().collect(),
            max_members: MAX_MEMBERS,
            reconciles,
            upgrade: None,
        };
        claim.epoch = migration::poll(&route, poll).await?.generation;
        let view = route.call(&claim, Until::Now).await?;
        let polled = view.members.values().next();
        let polled = polled.ok_or(Failure::Refused(Refusal::NoMember))?;
        Ok(reply_to(&view, &member, polled))
    }

    /// Removes a polling or classic member. With `away`, a static polling member's place is kept for its successor.
    pub async fn quit(&self, group: &str, claim: Claim, away: bool) -> Result<(), Failure> {
        let route = self.shards.route(group).await?;
        let claim = Some(claim);
        let quit = command::Kind::Quit(wire::Quit { claim, away });
        route.submit(quit).await.map(drop)
    }
}

fn by_serial(view: &Description, holds: Vec<(TopicId, Vec<u32>)>) -> Partitions {
    let serials: HashMap<_, _> = view.topics.iter().map(|it| (&it.id, it.serial)).collect();
    let mut partitions = Partitions::new();
    for (id, indexes) in holds {
        if let Some(&topic) = serials.get(&id.to_string()) {
            partitions.extend(indexes.into_iter().map(|index| Partition { topic, index }));
        }
    }
    partitions
}

/// `before` is the member as its heartbeat found it.
fn reply_to(view: &Description, before: &MemberRecord, member: &MemberRecord) -> HeartbeatReply {
    let polling = member.polling.clone().unwrap_or_default();
    let kept = member.assigned();
    // Before level 4, the coordinator does not keep track of which revocations a member has heard of.
    let earlier = before.polling.as_ref();
    let is_tracked = earlier.is_some_and(|it| it.reconciliation.is_some());
    let partitions = view.topics.iter().filter_map(|topic| {
        let at = |index| Partition {
            topic: topic.serial,
            index,
        };
        let indexes = Vec::from_iter(kept.range(at(0)..=at(u32::MAX)).map(|it| it.index));
        Some((topic.id.parse().ok()?, indexes)).filter(|(_, indexes)| !indexes.is_empty())
    });
    HeartbeatReply {
        epoch: polling.last_epoch,
        partitions: partitions.collect(),
        is_news: !is_tracked || kept != before.assigned(),
        is_waiting: !unpack(&member.target).is_subset(&kept),
    }
}
