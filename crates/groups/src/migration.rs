//! Looks up the topics that the coordinator needs, to move a group between Kafka's two group protocols.
//!
//! The coordinator does not track the topics that a classic group names. So a join is first tried without topics, and
//! is sent again with them if the group turns out to use the other protocol.

use std::collections::BTreeSet;

use millrace_cluster::Freshness::Latest;
use millrace_coordinator::wire::{
    self, ClassicMember, JoinGroup, Migration, Outcome, Poll, Refusal, Upgrade, command,
};
use millrace_error::Error;

use crate::{Failure, Route, check_topic_count, fact};

fn is_other_protocol<T>(result: &Result<T, Failure>) -> bool {
    matches!(result, Err(Failure::Refused(Refusal::OtherProtocol)))
}

/// Commits a poll. A poll that joins a classic group upgrades the group.
pub async fn poll(route: &Route<'_>, mut poll: Poll) -> Result<Outcome, Failure> {
    let polled = route.submit(command::Kind::Poll(poll.clone())).await;
    if !(poll.reconciles && is_other_protocol(&polled)) {
        return polled;
    }
    let group = route.shards.group(route.group).await?.unwrap_or_default();
    let rebalance = group.rebalance.unwrap_or_default();
    let members = group.classic_members.values();
    let names = Vec::from_iter(BTreeSet::from_iter(
        members.flat_map(ClassicMember::named_topics),
    ));
    // The topics are looked up after the rebalance, so no topic that the rebalance has assigned can be missed.
    poll.upgrade = Some(Upgrade {
        generation: rebalance.generation,
        is_synced: rebalance.is_synced,
        topics: look_up(route, &names).await?,
        names,
    });
    route.submit(command::Kind::Poll(poll)).await
}

/// Commits a classic member's join. Where the coordinator assigns, the member gets only topics that pass `is_seen`.
pub async fn join_group(
    route: &Route<'_>,
    mut join_group: JoinGroup,
    is_seen: impl Fn(&str) -> bool,
) -> Result<Outcome, Failure> {
    let first_try = command::Kind::JoinGroup(join_group.clone());
    let joined = route.submit(first_try).await;
    if !(join_group.is_of_level_4() && is_other_protocol(&joined)) {
        return joined;
    }
    let mut names = Vec::from_iter(join_group.joiner.iter().flat_map(ClassicMember::topics));
    check_topic_count(&mut names)?;
    names.retain(|name| is_seen(name));
    join_group.migration = Some(Migration {
        topics: look_up(route, &names).await?,
        names,
    });
    route.submit(command::Kind::JoinGroup(join_group)).await
}

async fn look_up(route: &Route<'_>, names: &[String]) -> Result<Vec<wire::Topic>, Error> {
    let catalog = route.shards.metadata.catalog(Latest).await?;
    let topics = names.iter().filter_map(|name| catalog.topic(name));
    Ok(topics.map(|topic| fact(&topic)).collect())
}
