//! Kafka's classic groups. Every change starts a round: all members enter, and then their leader deals.
//!
//! The coordinator keeps the rounds, and passes the members' metadata and assignments on. `consumers` reads those of consumers.

pub mod consumers;

use std::cmp::Reverse;
use std::collections::BTreeSet;

use bytes::Bytes;

use crate::group::{Group, Key};
use crate::wire::{Claim, ClassicMember, Deal, Enter, Outcome, Refusal, Round, Stage};

impl Round {
    /// Whether its members' metadata and assignments are in the format of Kafka's consumers.
    pub fn is_of_consumers(&self) -> bool {
        self.family == "consumer"
    }
}

impl Enter {
    /// Stored logs replay under the rules of the level that wrote them.
    pub fn is_of_level_4(&self) -> bool {
        self.initial_delay_ms.is_some()
    }
}

impl ClassicMember {
    /// Its metadata for a protocol, if it supports that.
    pub fn metadata(&self, protocol: &str) -> Option<&Bytes> {
        let found = self.protocols.iter().find(|it| it.name == protocol);
        found.map(|found| &found.metadata)
    }

    pub(crate) fn bytes(&self) -> u64 {
        let sizes = self
            .protocols
            .iter()
            .map(|it| it.name.len() + it.metadata.len());
        sizes.sum::<usize>() as u64
    }
}

impl Group {
    /// The member, whatever its generation.
    pub fn classic_member(&self, claim: &Claim) -> Result<(&ClassicMember, &Round), Refusal> {
        let member = self.classic.get(&claim.member);
        if claim.instance.is_some() && member.is_none_or(|it| it.instance != claim.instance) {
            let holder = self.classic_instance(claim.instance.as_ref());
            return Err(holder.map_or(Refusal::NoMember, |_| Refusal::InstanceTaken));
        }
        member.zip(self.round.as_ref()).ok_or(Refusal::NoMember)
    }

    /// The member, if it claims the present generation.
    pub fn present_member(&self, claim: &Claim) -> Result<(&ClassicMember, &Round), Refusal> {
        let found = self.classic_member(claim)?;
        (found.1.generation == claim.epoch)
            .then_some(found)
            .ok_or(Refusal::WrongGeneration)
    }

    /// Notes an id with which a new member is to enter. A round waits for it, as for a member.
    pub fn invite(&mut self, enter: Enter) -> Result<(), Outcome> {
        if self.admit(&enter)?.is_some() {
            return Ok(());
        }
        let entrant = enter.entrant.unwrap_or_default();
        let invited = ClassicMember {
            session_timeout_ms: entrant.session_timeout_ms,
            rebalance_timeout_ms: entrant.rebalance_timeout_ms,
            stream: entrant.stream,
            ..ClassicMember::default()
        };
        self.round.get_or_insert_default();
        self.changed
            .extend([Key::Round, Key::Invited(enter.member.clone())]);
        self.invited.insert(enter.member, invited);
        Ok(())
    }

    pub fn enter(&mut self, enter: Enter) -> Result<Outcome, Outcome> {
        let former = self.admit(&enter)?;
        let is_of_level_4 = enter.is_of_level_4();
        let (id, mut entrant) = (enter.member, enter.entrant.unwrap_or_default());
        let (joined, mut round) = (self.next_epoch(), self.round.take().unwrap_or_default());
        let before = former
            .as_ref()
            .and_then(|former| self.classic.remove(former));
        entrant.joined = before.as_ref().map_or(joined, |it| it.joined);
        let succeeds = former.as_ref().is_some_and(|former| *former != id);
        let unchanged = before
            .as_ref()
            .is_some_and(|it| it.protocols == entrant.protocols);
        let stays = match (round.stage(), &before) {
            // A leader enters again to have the partitions dealt anew.
            (Stage::Stable, _) if !succeeds => unchanged && round.leader != id,
            (Stage::Stable, Some(before)) if is_of_level_4 => {
                self.suits_successor(&round, before, &entrant)
            }
            (Stage::Stable, _) => entrant.metadata(&round.protocol).is_some(),
            (Stage::Dealing, _) => unchanged && !succeeds,
            (Stage::Empty | Stage::Gathering, _) => false,
        };
        let generation = round.generation.saturating_add((!stays).into());
        let replaces_leader = succeeds && former.as_ref() == Some(&round.leader);
        if replaces_leader {
            round.leader = id.clone();
        }
        let before = before.unwrap_or_default();
        (entrant.entered, entrant.assignment) = (generation, before.assignment);
        if is_of_level_4 {
            entrant.instance = entrant.instance.or(before.instance);
            entrant.keeps_place = entrant.instance.is_some();
            let timeouts = self.classic.values().map(|it| it.rebalance_timeout_ms);
            round.rebalance_timeout_ms = timeouts.fold(entrant.rebalance_timeout_ms, u32::max);
        }
        let is_first = round.stage() == Stage::Empty;
        if is_first {
            round.delay_ms = enter.initial_delay_ms.unwrap_or(0);
        }
        round.family = enter.family;
        self.round = Some(round);
        self.withdraw_invitation(&id);
        self.changed
            .extend(former.iter().chain([&id]).cloned().map(Key::Classic));
        self.changed.insert(Key::Round);
        self.classic.insert(id, entrant);
        if !stays {
            self.gather_after(is_first);
        }
        Ok(Outcome {
            generation,
            replaced_leader: former.filter(|_| replaces_leader && stays),
            ..Outcome::default()
        })
    }

    /// Lets the round that follows `generation` end without waiting for more members.
    pub fn end_delay(&mut self, generation: i32) {
        let round = self.round.as_mut();
        if let Some(round) = round.filter(|it| it.generation == generation && it.delay_ms > 0) {
            round.delay_ms = 0;
            self.gather_after(true);
        }
    }

    /// Lets a round end without a static member, which gets its share as if it had entered.
    pub fn excuse(&mut self, id: &str) -> Result<(), Refusal> {
        let found = self.classic.get_mut(id).zip(self.round.as_ref());
        let (member, round) = found.ok_or(Refusal::NoMember)?;
        if round.stage() == Stage::Gathering && member.entered <= round.generation {
            (member.entered, member.absent) = (round.generation.saturating_add(1), true);
            self.changed.insert(Key::Classic(id.into()));
            self.gather();
        }
        Ok(())
    }

    /// From any member but the leader of a generation that waits for it, it changes nothing.
    pub fn deal(&mut self, mut deal: Deal) -> Result<(), Outcome> {
        let claim = deal.claim.unwrap_or_default();
        let (_, round) = self.present_member(&claim)?;
        if round.stage() != Stage::Dealing || round.leader != claim.member {
            return Ok(());
        }
        self.round = Some(Round {
            stage: Stage::Stable.into(),
            dealt: true,
            skipped_deal: false,
            ..round.clone()
        });
        for (id, member) in &mut self.classic {
            member.assignment = deal.assignments.remove(id).unwrap_or_default();
            self.changed.insert(Key::Classic(id.clone()));
        }
        self.changed.insert(Key::Round);
        Ok(())
    }

    /// An operator names a static member by its instance alone.
    pub fn leave_rounds(&mut self, claim: &Claim) -> Result<(), Outcome> {
        let id = match self.classic_instance(claim.instance.as_ref()) {
            Some(holder) if claim.member.is_empty() => holder.clone(),
            _ if self.invited.contains_key(&claim.member) => claim.member.clone(),
            _ => self.classic_member(claim).map(|_| claim.member.clone())?,
        };
        self.drop_classic(&id);
        Ok(())
    }

    /// Removes a member, or one that has only been invited.
    pub fn drop_classic(&mut self, id: &str) {
        if self.withdraw_invitation(id) && !self.is_gathering() {
            return;
        }
        self.classic.remove(id);
        self.changed.insert(Key::Classic(id.into()));
        let timeouts = self.classic.values().map(|it| it.rebalance_timeout_ms);
        if let Some(round) = &mut self.round {
            round.rebalance_timeout_ms =
                round.rebalance_timeout_ms.min(timeouts.max().unwrap_or(0));
        }
        self.gather();
    }

    /// An empty classic group becomes the other kind.
    pub fn end_rounds(&mut self) {
        self.changed.extend(self.round.take().map(|_| Key::Round));
        let invited = std::mem::take(&mut self.invited).into_keys();
        self.changed.extend(invited.map(Key::Invited));
    }

    /// Whether a round is waiting for members to enter.
    pub fn is_gathering(&self) -> bool {
        let stage = self.round.as_ref().map(Round::stage);
        stage == Some(Stage::Gathering)
    }

    /// Returns whether there was one.
    fn withdraw_invitation(&mut self, id: &str) -> bool {
        let was_invited = self.invited.remove(id).is_some();
        self.changed
            .extend(was_invited.then(|| Key::Invited(id.into())));
        was_invited
    }

    /// Whether a static member's assignment will do for its successor. Neither of the two is in the group.
    fn suits_successor(
        &self,
        round: &Round,
        before: &ClassicMember,
        successor: &ClassicMember,
    ) -> bool {
        let topics = |member: &ClassicMember| BTreeSet::from_iter(member.topics());
        let members = Vec::from_iter(self.classic.values().chain([successor]));
        elect_protocol(&members) == Some(&round.protocol)
            && (!round.is_of_consumers() || topics(before) == topics(successor))
    }

    fn classic_instance(&self, instance: Option<&String>) -> Option<&String> {
        let (instance, mut members) = (instance?, self.classic.iter());
        let holder = members.find(|(_, member)| member.instance.as_ref() == Some(instance));
        holder.map(|(id, _)| id)
    }

    /// Checks that a member may enter, and returns the id under which it or its predecessor is in the group.
    fn admit(&self, enter: &Enter) -> Result<Option<String>, Refusal> {
        let entrant = enter.entrant.as_ref().ok_or(Refusal::OtherProtocol)?;
        let is_of_family = self.round.iter().all(|it| it.family == enter.family);
        let suits_all = (is_of_family || self.is_empty())
            && shares_protocol(&Vec::from_iter(self.classic.values()), enter);
        if enter.is_of_level_4() && !suits_all {
            return Err(Refusal::OtherProtocol);
        }
        let is_invited = self.invited.contains_key(&enter.member);
        let former = if (enter.is_new || is_invited) && !self.classic.contains_key(&enter.member) {
            self.classic_instance(entrant.instance.as_ref())
        } else {
            self.classic_member(&Claim {
                member: enter.member.clone(),
                instance: entrant.instance.clone(),
                epoch: 0,
                is_classic: false,
            })?;
            Some(&enter.member)
        };
        let others = self.classic.iter().filter(|(id, _)| Some(*id) != former);
        let others: Vec<_> = others.map(|(_, member)| member).collect();
        let is_alike = others.is_empty() || is_of_family;
        let bytes = others.iter().map(|it| it.bytes()).sum::<u64>() + entrant.bytes();
        let count = others.len() + self.invited.len() - usize::from(is_invited);
        if !is_alike || !shares_protocol(&others, enter) {
            Err(Refusal::OtherProtocol)
        } else if count >= enter.max_members as usize || bytes > enter.max_bytes {
            Err(Refusal::TooManyMembers)
        } else {
            Ok(former.cloned())
        }
    }

    /// Starts a round, if none is under way, and ends it if it has nobody to wait for.
    fn gather(&mut self) {
        self.gather_after(false);
    }

    /// An empty group's round waits for those who have only been invited no longer than its `initial_delay` lasts.
    fn gather_after(&mut self, initial_delay: bool) {
        let Some(round) = &mut self.round else {
            return;
        };
        self.changed.insert(Key::Round);
        let is_of_level_4 = round.rebalance_timeout_ms > 0;
        round.skipped_deal |= is_of_level_4 && round.stage() == Stage::Dealing;
        let (members, next) = (&self.classic, round.generation.saturating_add(1));
        let present = members.iter().filter(|(_, member)| !member.absent);
        let oldest = present.min_by_key(|(_, member)| member.joined);
        let is_complete = members.values().all(|member| member.entered == next);
        let may_begin = oldest.is_some() && round.delay_ms == 0;
        let awaits_invited = !self.invited.is_empty() && !initial_delay;
        if awaits_invited || !(members.is_empty() || is_complete && may_begin) {
            return round.set_stage(Stage::Gathering);
        }
        (round.generation, round.dealt, round.delay_ms) = (next, false, 0);
        let protocol = elect_protocol(&Vec::from_iter(members.values()));
        round.protocol = protocol.unwrap_or_default().into();
        if members.get(&round.leader).is_none_or(|it| it.absent) {
            round.leader = oldest.map(|(id, _)| id.clone()).unwrap_or_default();
        }
        round.set_stage(if members.is_empty() {
            Stage::Empty
        } else {
            Stage::Dealing
        });
    }
}

/// Whether the entrant has a protocol that all of `members` support.
pub fn shares_protocol(members: &[&ClassicMember], enter: &Enter) -> bool {
    let mut protocols = enter.entrant.iter().flat_map(|it| &it.protocols);
    protocols.any(|protocol| {
        members
            .iter()
            .all(|it| it.metadata(&protocol.name).is_some())
    })
}

/// Of the protocols that all support, the first choice of the most. The oldest member's order breaks a tie.
pub fn elect_protocol<'a>(members: &[&'a ClassicMember]) -> Option<&'a str> {
    let oldest = members.iter().min_by_key(|member| member.joined)?;
    let names = oldest.protocols.iter().map(|it| it.name.as_str());
    let shared = names.filter(|name| members.iter().all(|it| it.metadata(name).is_some()));
    let mut votes: Vec<_> = shared.map(|name| (name, 0)).collect();
    for member in members {
        let mut ranks = member
            .protocols
            .iter()
            .filter_map(|it| votes.iter().position(|(name, _)| *name == it.name));
        let first = ranks.next()?;
        votes[first].1 += 1;
    }
    let winner = votes.into_iter().min_by_key(|&(_, count)| Reverse(count));
    winner.map(|(name, _)| name)
}
