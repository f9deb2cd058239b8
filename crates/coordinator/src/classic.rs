//! Kafka's classic groups. Every change starts a round: all members enter, and then their leader deals.
//!
//! The coordinator keeps the rounds, and passes the members' metadata and assignments on without acting on them.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use bytes::{Buf, BufMut, Bytes};

use crate::group::{Group, Key};
use crate::wire::{Claim, ClassicMember, Deal, Enter, Outcome, Refusal, Round, Stage};

impl Round {
    /// Whether its members' metadata and assignments are in the format of Kafka's consumers.
    pub fn is_of_consumers(&self) -> bool {
        self.family == "consumer"
    }
}

impl ClassicMember {
    /// Its metadata for a protocol, if it supports that.
    pub fn metadata(&self, protocol: &str) -> Option<&Bytes> {
        let found = self.protocols.iter().find(|it| it.name == protocol);
        found.map(|found| &found.metadata)
    }

    /// The topics that a consumer subscribes to.
    pub fn topics(&self) -> Vec<String> {
        let subscription = self.protocols.first().and_then(|it| it.metadata.get(2..));
        list(&mut subscription.unwrap_or_default(), text).unwrap_or_default()
    }

    /// The partitions that a consumer was dealt, by topic.
    pub fn partitions(&self) -> Vec<(String, Vec<u32>)> {
        let topic =
            |input: &mut &[u8]| Some((text(input)?, list(input, |it| it.try_get_u32().ok())?));
        list(&mut self.assignment.get(2..).unwrap_or_default(), topic).unwrap_or_default()
    }

    /// Leaves a consumer's metadata and assignment with only the topics that are `shown`, if they name any other.
    pub fn hide_topics(&mut self, shown: impl Fn(&str) -> bool) {
        let (mut topics, mut dealt) = (self.topics(), self.partitions());
        let named = topics.len() + dealt.len();
        topics.retain(|name| shown(name));
        dealt.retain(|(name, _)| shown(name));
        if topics.len() + dealt.len() == named {
            return;
        }
        let subscription = encode(&topics, |output, name| put_text(output, name));
        for protocol in &mut self.protocols {
            protocol.metadata = subscription.clone();
        }
        self.assignment = encode(&dealt, |output, (name, indexes)| {
            put_text(output, name);
            output.put_u32(indexes.len() as u32);
            indexes.iter().for_each(|&index| output.put_u32(index));
        });
    }

    fn bytes(&self) -> u64 {
        let sizes = self
            .protocols
            .iter()
            .map(|it| it.name.len() + it.metadata.len());
        sizes.sum::<usize>() as u64
    }
}

fn text(input: &mut &[u8]) -> Option<String> {
    let length = input.try_get_u16().ok()?.into();
    String::from_utf8(input.split_off(..length)?.to_vec()).ok()
}

/// A consumer's subscription and assignment each begin with a version and such a list.
fn list<T>(input: &mut &[u8], item: impl Fn(&mut &[u8]) -> Option<T>) -> Option<Vec<T>> {
    let count = input.try_get_u32().ok().filter(|&count| count <= 100_000)?;
    (0..count).map(|_| item(input)).collect()
}

fn put_text(output: &mut Vec<u8>, text: &str) {
    output.put_u16(text.len() as u16);
    output.put_slice(text.as_bytes());
}

/// A subscription or an assignment in version 0. It has none of the assignor's own data, which may name topics too.
fn encode<T>(items: &[T], put: impl Fn(&mut Vec<u8>, &T)) -> Bytes {
    let (version, no_user_data, mut output) = (0, -1, Vec::new());
    output.put_u16(version);
    output.put_u32(items.len() as u32);
    items.iter().for_each(|item| put(&mut output, item));
    output.put_i32(no_user_data);
    output.into()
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

    pub fn enter(&mut self, enter: Enter) -> Result<Outcome, Outcome> {
        let former = self.admit(&enter)?;
        let (id, mut entrant) = (enter.member, enter.entrant.unwrap_or_default());
        let (joined, mut round) = (self.next_epoch(), self.round.take().unwrap_or_default());
        let before = former
            .as_ref()
            .and_then(|former| self.classic.remove(former));
        let succeeds = former.as_ref().is_some_and(|former| *former != id);
        let unchanged = before
            .as_ref()
            .is_some_and(|it| it.protocols == entrant.protocols);
        let stays = match round.stage() {
            // A leader enters again to have the partitions dealt anew.
            Stage::Stable if !succeeds => unchanged && round.leader != id,
            Stage::Stable => entrant.metadata(&round.protocol).is_some(),
            Stage::Dealing => unchanged && !succeeds,
            Stage::Empty | Stage::Gathering => false,
        };
        let generation = round.generation.saturating_add((!stays).into());
        let replaces_leader = succeeds && former.as_ref() == Some(&round.leader);
        if replaces_leader {
            round.leader = id.clone();
        }
        (entrant.joined, entrant.entered) =
            (before.as_ref().map_or(joined, |it| it.joined), generation);
        entrant.assignment = before.map(|it| it.assignment).unwrap_or_default();
        round.family = enter.family;
        self.round = Some(round);
        self.changed
            .extend(former.iter().chain([&id]).cloned().map(Key::Classic));
        self.changed.insert(Key::Round);
        self.classic.insert(id, entrant);
        if !stays {
            self.gather();
        }
        Ok(Outcome {
            generation,
            replaced_leader: former.filter(|_| replaces_leader && stays),
            ..Outcome::default()
        })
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
            _ => self.classic_member(claim).map(|_| claim.member.clone())?,
        };
        self.drop_classic(&id);
        Ok(())
    }

    pub fn drop_classic(&mut self, id: &str) {
        self.classic.remove(id);
        self.changed.extend([Key::Round, Key::Classic(id.into())]);
        self.gather();
    }

    /// An empty classic group becomes the other kind.
    pub fn end_rounds(&mut self) {
        self.changed.extend(self.round.take().map(|_| Key::Round));
    }

    fn classic_instance(&self, instance: Option<&String>) -> Option<&String> {
        let (instance, mut members) = (instance?, self.classic.iter());
        let holder = members.find(|(_, member)| member.instance.as_ref() == Some(instance));
        holder.map(|(id, _)| id)
    }

    /// Checks that a member may enter, and returns the id under which it or its predecessor is in the group.
    fn admit(&self, enter: &Enter) -> Result<Option<String>, Refusal> {
        let entrant = enter.entrant.as_ref().ok_or(Refusal::OtherProtocol)?;
        let former = if enter.is_new && !self.classic.contains_key(&enter.member) {
            self.classic_instance(entrant.instance.as_ref())
        } else {
            self.classic_member(&Claim {
                member: enter.member.clone(),
                instance: entrant.instance.clone(),
                epoch: 0,
            })?;
            Some(&enter.member)
        };
        let others = self.classic.iter().filter(|(id, _)| Some(*id) != former);
        let others: Vec<_> = others.map(|(_, member)| member).collect();
        let is_shared = |name: &str| others.iter().all(|it| it.metadata(name).is_some());
        let is_alike = others.is_empty() || self.round.iter().all(|it| it.family == enter.family);
        let bytes = others.iter().map(|it| it.bytes()).sum::<u64>() + entrant.bytes();
        if !self.members.is_empty()
            || !is_alike
            || !entrant.protocols.iter().any(|it| is_shared(&it.name))
        {
            Err(Refusal::OtherProtocol)
        } else if others.len() >= enter.max_members as usize || bytes > enter.max_bytes {
            Err(Refusal::TooManyMembers)
        } else {
            Ok(former.cloned())
        }
    }

    /// Starts a round, if none is under way, and ends it if every member has entered.
    fn gather(&mut self) {
        let Some(round) = &mut self.round else {
            return;
        };
        let (members, next) = (&self.classic, round.generation.saturating_add(1));
        if members.values().any(|member| member.entered != next) {
            return round.set_stage(Stage::Gathering);
        }
        (round.generation, round.dealt) = (next, false);
        round.protocol = elect_protocol(members).unwrap_or_default().into();
        if !members.contains_key(&round.leader) {
            let oldest = members.iter().min_by_key(|(_, member)| member.joined);
            round.leader = oldest.map(|(id, _)| id.clone()).unwrap_or_default();
        }
        round.set_stage(if members.is_empty() {
            Stage::Empty
        } else {
            Stage::Dealing
        });
    }
}

/// Of the protocols that all support, the first choice of the most. The oldest member's order breaks a tie.
fn elect_protocol(members: &BTreeMap<String, ClassicMember>) -> Option<&str> {
    let oldest = members.values().min_by_key(|member| member.joined)?;
    let names = oldest.protocols.iter().map(|it| it.name.as_str());
    let shared = names.filter(|name| members.values().all(|it| it.metadata(name).is_some()));
    let mut votes: Vec<_> = shared.map(|name| (name, 0)).collect();
    for member in members.values() {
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
