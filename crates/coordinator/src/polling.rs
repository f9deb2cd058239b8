//! Members that poll for their partitions, as in Kafka's consumer protocol. They share a group with those that stream.
//!
//! Such a member is told its whole assignment, and releases a partition by reporting what it holds without it.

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

    pub fn poll(&mut self, poll: Poll) -> Result<Outcome, Outcome> {
        let claim = poll.claim.unwrap_or_default();
        let (id, joins) = (&claim.member, claim.epoch == 0);
        let predecessor = match joins {
            true => self.find_place(&claim, poll.max_members)?,
            false => self.polling_member(&claim).map(|_| None)?,
        };
        let mut changed = self.learn_of(poll.topics);
        let joined = self.next_epoch();
        self.end_rounds();
        if let Some(member) = predecessor.as_ref().and_then(|it| self.members.remove(it)) {
            self.members.insert(id.clone(), member);
            self.changed
                .extend(predecessor.iter().flat_map(|it| Self::keys_of(it)));
            changed = true;
        }
        self.changed.extend(Self::keys_of(id));
        let member = self.members.entry(id.clone()).or_insert(Member {
            joined,
            epoch: joined,
            ..Member::default()
        });
        let (before, profile) = (
            member.polling.take().unwrap_or_default(),
            poll.profile.unwrap_or_default(),
        );
        if changed | (std::mem::replace(&mut member.profile, profile) != member.profile) {
            self.rebalance();
        }

        // One that joins has nothing, whatever it or its predecessor was told.
        let offered = if joins {
            Partitions::new()
        } else {
            unpack(&before.offered)
        };
        let reported = Partitions::from_iter(poll.reported);
        let may_hold = |it: &_| offered.contains(it) && (!poll.reports || reported.contains(it));
        let revoked = self.members[id].revoked.iter().copied();
        self.hand_on(id, revoked.filter(|it| !may_hold(it)).collect());

        let member = self.members.get_mut(id).expect("it has just been added");
        let last_epoch = before
            .last_epoch
            .saturating_add((joins || member.epoch != before.told).into());
        if joins {
            member.stream = poll.stream;
        }
        member.polling = Some(Polling {
            first_epoch: if joins {
                last_epoch
            } else {
                before.first_epoch
            },
            last_epoch,
            told: member.epoch,
            offered: pack(&member.owned),
            away: false,
            ..poll.polling.unwrap_or_default()
        });
        Ok(Outcome {
            generation: last_epoch,
            ..Outcome::default()
        })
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
        let member = self.members.get_mut(&claim.member);
        if let Some(polling) = member.and_then(|member| member.polling.as_mut()) {
            polling.away = true;
        }
        self.changed.insert(Key::Member(claim.member.clone()));
        Ok(())
    }

    fn holder_of(&self, claim: &Claim) -> Option<(&String, &Polling)> {
        let instance = claim.instance.as_ref()?;
        let members = self.members.iter();
        let mut polling = members.filter_map(|(id, it)| Some((id, it.polling.as_ref()?)));
        polling.find(|(_, polling)| polling.instance.as_ref() == Some(instance))
    }

    fn claimed(&self, claim: &Claim) -> Result<(&Member, &Polling), Refusal> {
        let member = self.members.get(&claim.member);
        match member.and_then(|member| Some((member, member.polling.as_ref()?))) {
            Some(found) => Ok(found),
            None if self.holder_of(claim).is_some() => Err(Refusal::InstanceTaken),
            None => Err(Refusal::NoMember),
        }
    }

    /// Checks that a member may join, and returns the one whose place it takes.
    fn find_place(&self, claim: &Claim, max_members: u32) -> Result<Option<String>, Refusal> {
        let known = self.members.get(&claim.member);
        match self.holder_of(claim).filter(|(id, _)| **id != claim.member) {
            _ if !self.classic.is_empty() => Err(Refusal::OtherProtocol),
            _ if known.is_some_and(|it| it.polling.is_none()) => Err(Refusal::Superseded),
            Some((id, polling)) if polling.away && known.is_none() => Ok(Some(id.clone())),
            Some(_) => Err(Refusal::InstanceTaken),
            None if known.is_none() && self.members.len() >= max_members as usize => {
                Err(Refusal::TooManyMembers)
            }
            None => Ok(None),
        }
    }
}
