//! Looks up the topics that the coordinator needs, to move a group between Kafka's two group protocols.
//!
//! A classic group names topics without the coordinator knowing of them. So a join is first tried as it is, and sent
//! again with those topics if the group turns out to be of the other protocol.

use std::collections::BTreeSet;

use millrace_coordinator::wire::{
    self, ClassicMember, Enter, Migration, Outcome, Poll, Refusal, Upgrade, command,
};

use super::{Failure, Route, check_topic_count, fact};
use crate::Error;

fn is_other_protocol<T>(result: &Result<T, Failure>) -> bool {
    matches!(result, Err(Failure::Refused(Refusal::OtherProtocol)))
}

impl Route<'_> {
    /// Commits a poll. One that joins a classic group upgrades the group.
    pub(super) async fn poll(&self, mut poll: Poll) -> Result<Outcome, Failure> {
        let polled = self.submit(command::Kind::Poll(poll.clone())).await;
        if !(poll.reconciles && is_other_protocol(&polled)) {
            return polled;
        }
        let group = self.broker.group(self.group).await?.unwrap_or_default();
        let round = group.round.unwrap_or_default();
        let members = group.classic_members.values();
        let names = BTreeSet::from_iter(members.flat_map(ClassicMember::named_topics));
        let names = Vec::from_iter(names);
        // The topics are looked up after the round was, so none that the round has dealt can be missed.
        poll.upgrade = Some(Upgrade {
            generation: round.generation,
            dealt: round.dealt,
            topics: self.look_up(&names).await?,
            names,
        });
        self.submit(command::Kind::Poll(poll)).await
    }

    /// Commits a classic member's join. Where the coordinator assigns, it gets only the topics that pass `is_seen`.
    pub(super) async fn enter(
        &self,
        mut enter: Enter,
        is_seen: impl Fn(&str) -> bool,
    ) -> Result<Outcome, Failure> {
        let entered = self.submit(command::Kind::Enter(enter.clone())).await;
        if !(enter.is_of_level_4() && is_other_protocol(&entered)) {
            return entered;
        }
        let mut names = Vec::from_iter(enter.entrant.iter().flat_map(ClassicMember::topics));
        check_topic_count(&mut names)?;
        names.retain(|name| is_seen(name));
        enter.migration = Some(Migration {
            topics: self.look_up(&names).await?,
            names,
        });
        self.submit(command::Kind::Enter(enter)).await
    }

    async fn look_up(&self, names: &[String]) -> Result<Vec<wire::Topic>, Error> {
        let catalog = self.broker.cluster.latest_catalog().await?;
        let topics = names.iter().filter_map(|name| catalog.topic(name));
        Ok(topics.map(|topic| fact(&topic)).collect())
    }
}
