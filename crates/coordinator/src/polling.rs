//! Members that poll for their partitions, as in Kafka's consumer protocol. They share a group with those that stream.
//!
//! Such a member is told its whole assignment, and releases a partition by reporting what it holds without it.
//! From level 4 on, `reconciling` decides what it is told.

use crate::group::{Group, Key};
use crate::member::{Member, Partitions, pack, unpack};
use crate::wire::{Claim, Outcome, Poll, Polling, Refusal, Sender};

impl Group {
    /// The member, if it polls and the claim is true.
    pub fn polling_member(&self, claim: &Claim) -> Result<(&Member, &Polling), Refusal> {
        let (member, polling) = self.claimed(claim)?;
        if polling.away || !(polling.first_epoch..=polling.last_epoch).contains(&claim.epoch) {
            return Err(Refusal::WrongEpoch);
        }
        Ok((member, polling))
    }

    pub fn poll(&mut self, mut poll: Poll) -> Result<Outcome, Outcome> {
        let claim = poll.claim.take().unwrap_or_default();
        if claim.epoch != 0 {
            self.polling_member(&claim)?;
            return Ok(self.take_poll(&claim, None, poll, false));
        }
        let mut must_rebalance = false;
        let predecessor = match poll.upgrade.take().filter(|_| !self.classic.is_empty()) {
            None => self.find_place(&claim, poll.max_members)?,
            Some(upgrade) => {
                let mut upgraded = self.clone();
                must_rebalance = upgraded.upgrade(upgrade)?;
                let predecessor = upgraded.find_place(&claim, poll.max_members)?;
                *self = upgraded;
                predecessor
            }
        };
        Ok(self.take_poll(&claim, predecessor, poll, must_rebalance))
    }

    /// Adds or updates a member whose claim has been checked, in the place of `predecessor` if it has one.
    pub fn take_poll(
        &mut self,
        claim: &Claim,
        predecessor: Option<String>,
        poll: Poll,
        must_rebalance: bool,
    ) -> Outcome {
        let (id, joins) = (&claim.member, claim.epoch == 0);
        let mut changed = self.learn_of(poll.topics) || must_rebalance;
        let (joined, assignor) = (self.next_epoch(), self.assignor());
        if self.round.is_some() {
            self.assignment_epoch = 0;
            self.end_rounds();
        }
        if let Some(member) = predecessor.as_ref().and_then(|it| self.members.remove(it)) {
            self.members.insert(id.clone(), member);
            self.changed
                .extend(predecessor.iter().flat_map(|it| Self::keys_of(it)));
            self.find_heirs();
        }
        self.changed.extend(Self::keys_of(id));
        let member = self.members.entry(id.clone()).or_insert(Member {
            joined,
            epoch: joined,
            ..Member::default()
        });
        // A node that has yet to hear of level 4 does not take a member back to the earlier rules.
        let reconciles = poll.reconciles || member.reconciles();
        let before = member.polling.take().unwrap_or_default();
        let (last_epoch, said) = (before.last_epoch, poll.polling.unwrap_or_default());
        member.polling = Some(Polling {
            first_epoch: before.first_epoch,
            last_epoch,
            told: before.told,
            offered: before.offered,
            reconciliation: before.reconciliation.or(reconciles.then(Default::default)),
            away: false,
            rack: said.rack.or(before.rack.filter(|_| reconciles)),
            ..said
        });
        if joins {
            member.stream = poll.stream;
        }
        let had = std::mem::replace(&mut member.profile, poll.profile.unwrap_or_default());
        if reconciles {
            changed |= had.topics != member.profile.topics || assignor != self.assignor();
            self.assignment_epoch = self.assignment_epoch.max(last_epoch).max(1);
        } else {
            changed |= had != member.profile || predecessor.is_some();
        }
        if changed {
            self.rebalance();
        } else if self.stale_since.is_some() {
            self.assign();
        }
        // A member that joins holds nothing unless it says so, whatever it or its predecessor was told.
        let holds = (poll.reports || joins).then(|| Partitions::from_iter(poll.reported));
        let generation = match reconciles {
            true => self.reconcile(claim, holds.as_ref()),
            false => self.offer_owned(id, joins, holds.as_ref()),
        };
        Outcome {
            generation,
            ..Outcome::default()
        }
    }

    /// Before level 4, a member is offered all that it owns, and has an epoch of its own. Returns that epoch.
    fn offer_owned(&mut self, id: &str, joins: bool, holds: Option<&Partitions>) -> i32 {
        let member = &self.members[id];
        let offered = member.polling.iter().flat_map(|it| unpack(&it.offered));
        let offered = Partitions::from_iter(offered.filter(|_| !joins));
        let may_hold = |it: &_| offered.contains(it) && holds.is_none_or(|all| all.contains(it));
        let released = member.revoked.iter().copied().filter(|it| !may_hold(it));
        self.hand_on(id, released.collect());

        let member = self.members.get_mut(id).expect("only members poll");
        let polling = member.polling.get_or_insert_default();
        let has_news = joins || member.epoch != polling.told;
        polling.last_epoch = polling.last_epoch.saturating_add(has_news.into());
        if joins {
            polling.first_epoch = polling.last_epoch;
        }
        (polling.told, polling.offered) = (member.epoch, pack(&member.owned));
        polling.last_epoch
    }

    /// An operator names a static member by its instance alone.
    pub fn stop_polling(&mut self, claim: &Claim, away: bool) -> Result<(), Outcome> {
        let holder = self.holder_of(claim).filter(|_| claim.member.is_empty());
        let member = holder.map_or(&claim.member, |(id, _)| id).clone();
        let claim = &Claim {
            member,
            ..claim.clone()
        };
        let (member, polling) = self.claimed(claim)?;
        if !(away && polling.instance.is_some()) {
            return self.remove(&Sender::attachment(&claim.member, member.attachment));
        }
        if member.reconciles() {
            self.release_for_absent(&claim.member);
        }
        let member = self.members.get_mut(&claim.member);
        if let Some(polling) = member.and_then(|member| member.polling.as_mut()) {
            polling.away = true;
        }
        self.changed.insert(Key::Member(claim.member.clone()));
        Ok(())
    }

    /// The member that has the claim's instance id.
    pub fn holder_of(&self, claim: &Claim) -> Option<(&String, &Polling)> {
        let instance = claim.instance.as_ref()?;
        let members = self.members.iter();
        let mut polling = members.filter_map(|(id, it)| Some((id, it.polling.as_ref()?)));
        polling.find(|(_, polling)| polling.instance.as_ref() == Some(instance))
    }

    /// The member, if it polls, whatever its epoch.
    pub fn claimed(&self, claim: &Claim) -> Result<(&Member, &Polling), Refusal> {
        let member = self.members.get(&claim.member);
        let found = member.and_then(|member| Some((member, member.polling.as_ref()?)));
        let has_instance = |(member, polling): &(&Member, &Polling)| {
            !member.reconciles() || claim.instance.is_none() || claim.instance == polling.instance
        };
        match found.filter(has_instance) {
            Some(found) => Ok(found),
            None if self.holder_of(claim).is_some() => Err(Refusal::InstanceTaken),
            None => Err(Refusal::NoMember),
        }
    }

    /// Checks that a member may join, and returns the one whose place it takes.
    fn find_place(&self, claim: &Claim, max_members: u32) -> Result<Option<String>, Refusal> {
        let known = self.members.get(&claim.member);
        // A classic member that stops does not say so.
        let may_have_stopped = |polling: &Polling| polling.away || polling.classic.is_some();
        match self.holder_of(claim).filter(|(id, _)| **id != claim.member) {
            _ if !self.classic.is_empty() => Err(Refusal::OtherProtocol),
            _ if known.is_some_and(|it| it.polling.is_none()) => Err(Refusal::Superseded),
            Some((id, polling)) if may_have_stopped(polling) && known.is_none() => {
                Ok(Some(id.clone()))
            }
            Some(_) => Err(Refusal::InstanceTaken),
            None if known.is_none() && self.members.len() >= max_members as usize => {
                Err(Refusal::TooManyMembers)
            }
            None => Ok(None),
        }
    }
}
