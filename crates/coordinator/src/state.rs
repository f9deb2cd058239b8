//! One shard's groups and transactions. No I/O and no clock. `keys` lays them out for the store.

mod keys;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;

use millrace_record::RecentCommits;
use millrace_replication::Unreadable;

use crate::group::{Group, Key};
use crate::member::Member;
use crate::transactions::Transactions;
use crate::wire::command::Kind;
use crate::wire::{
    Claim, Command, Commit, Description, Learn, Mark, Marked, Offset, Outcome, Part, Rebalance,
    Refusal, Sender, Stage, Topic, Until,
};
use crate::{classic, commits, idle, membership, migration, pending, polling, rewinding, waits};

#[derive(Debug, Default)]
pub struct State {
    pub groups: BTreeMap<String, Group>,
    /// The keys that have changed since they were last taken, by group.
    pub changed: BTreeMap<String, BTreeSet<Key>>,
    pub transactions: Transactions,
    /// For each producer id, the markers that any group here has had.
    pub marked: BTreeMap<i64, Marked>,
    pub changed_marks: BTreeSet<i64>,
}

impl Sender {
    /// An attachment, whatever commands it has sent.
    pub fn attachment(member: &str, attachment: u64) -> Self {
        Self {
            member: member.into(),
            attachment,
            sequence: u64::MAX,
        }
    }
}

impl Marked {
    fn commits(&self) -> RecentCommits {
        RecentCommits {
            last: self.last_commit,
            bits: self.commit_bits,
        }
    }
}

impl State {
    /// Applies a command that was appended in `term`.
    pub fn apply(&mut self, command: Command, term: u64) -> Result<Outcome, Unreadable> {
        let unknown = || Unreadable("the coordinator got an unknown command".into());
        let name = command.group;
        let kind = command.kind.ok_or_else(unknown)?;
        match &kind {
            Kind::Transact(command) => {
                let step = command.step.as_ref().ok_or_else(unknown)?;
                let applied = self.transactions.apply(&name, command, step);
                return Ok(applied.unwrap_or_else(Outcome::from));
            }
            Kind::Mark(mark) => self.note_mark(mark),
            Kind::Commit(Commit {
                part: Some(part), ..
            }) if self.has_ended(&name, part) => {
                return Ok(Refusal::Ended.into());
            }
            _ => {}
        }
        let is_new = !self.groups.contains_key(&name);
        let mut outcome = Outcome::default();
        let mut evicted = None;
        if is_new {
            let refusal = match &kind {
                Kind::Learn(_) | Kind::Delete(_) | Kind::Forget(_) | Kind::Mark(_) => {
                    Refusal::NoGroup
                }
                Kind::Join(join) if !join.resume => Refusal::None,
                Kind::Commit(commit) if commit.claim.is_some() => Refusal::NoGroup,
                Kind::Commit(commit) if commit.sender.is_none() => Refusal::None,
                Kind::JoinGroup(join_group) if join_group.is_new => Refusal::None,
                Kind::Poll(_) | Kind::Invite(_) => Refusal::None,
                _ => Refusal::NoMember,
            };
            if refusal != Refusal::None {
                return Ok(refusal.into());
            }
            if self.groups.len() >= command.max_groups as usize {
                evicted = self.group_to_evict().filter(|_| command.time_ms != 0);
                if evicted.is_none() {
                    return Ok(Refusal::TooManyGroups.into());
                }
            }
        }
        let group = self.groups.entry(name.clone()).or_default();
        if is_new && matches!(&kind, Kind::Commit(commit) if commit.from_kafka) {
            group.rebalance = Some(Rebalance::default());
            group.changed.insert(Key::Rebalance);
        }
        let deletes = matches!(kind, Kind::Delete(_));
        let is_use = !matches!(kind, Kind::Learn(_) | Kind::Mark(_));
        let may_remove_members = !matches!(kind, Kind::Commit(_) | Kind::NoteWait(_));
        let done = match kind {
            Kind::Join(join) => membership::join(group, join),
            Kind::Commit(commit) => commits::commit(group, commit),
            Kind::Release(release) => membership::release(group, release),
            Kind::Leave(_) if group.rebalance.is_some() => Err(Refusal::NoMember.into()),
            Kind::Leave(sender) => membership::remove(group, &sender),
            Kind::Expire(expire) if expire.term != term => Err(Refusal::Superseded.into()),
            Kind::Expire(expire) if expire.keeps_place => {
                classic::excuse(group, &expire.member).map_err(Outcome::from)
            }
            Kind::Expire(expire) => membership::remove(
                group,
                &Sender::attachment(&expire.member, expire.attachment),
            ),
            Kind::NoteWait(note) if note.term != term => Err(Refusal::Superseded.into()),
            Kind::NoteWait(note) => waits::note_wait(group, note).map_err(Outcome::from),
            Kind::Abandon(abandon) => rewinding::abandon(group, abandon),
            Kind::Learn(news) => {
                group.learn(news);
                Ok(())
            }
            Kind::Forget(forget) => commits::forget_offsets(group, forget),
            Kind::Poll(poll) => membership::poll(group, poll).map(|polled| {
                group.polled |= command.time_ms != 0;
                outcome = polled;
            }),
            Kind::Quit(quit) => membership::quit(group, &quit.claim.unwrap_or_default(), quit.away),
            Kind::JoinGroup(join_group) if !group.members.is_empty() => {
                migration::join_upgraded_group(group, join_group).map(|joined| outcome = joined)
            }
            Kind::JoinGroup(join_group) => {
                classic::join_group(group, join_group).map(|joined| outcome = joined)
            }
            // Such a group takes any id, and no rebalance waits for the member.
            Kind::Invite(join_group) if !group.members.is_empty() => {
                migration::admit_to_upgraded_group(group, &join_group)
                    .map(drop)
                    .map_err(Outcome::from)
            }
            Kind::Invite(join_group) => classic::invite(group, join_group),
            Kind::EndDelay(generation) => {
                classic::end_delay(group, generation);
                Ok(())
            }
            Kind::SyncGroup(sync_group) => classic::sync_group(group, sync_group),
            Kind::Mark(mark) => {
                pending::mark(group, &mark);
                Ok(())
            }
            Kind::Transact(_) => unreachable!("it is about no group, and has been applied"),
            Kind::Delete(delete) => idle::check_deletion(group, delete).map_err(Outcome::from),
        };
        if let Err(refused) = done {
            if is_new {
                self.groups.remove(&name);
            }
            return Ok(refused);
        }
        if is_use {
            idle::note_use(group, command.time_ms);
        }
        if may_remove_members {
            waits::forget_waits(group);
        }
        let changed = self.changed.entry(name.clone()).or_default();
        changed.extend(std::mem::take(&mut group.changed));
        changed.extend(is_new.then_some(Key::Group));
        if deletes {
            self.remove(&name);
        }
        if let Some(evicted) = &evicted {
            self.remove(evicted);
        }
        Ok(Outcome { evicted, ..outcome })
    }

    fn remove(&mut self, name: &str) {
        if let Some((name, group)) = self.groups.remove_entry(name) {
            self.changed.entry(name).or_default().extend(group.keys());
        }
    }

    fn has_ended(&self, group: &str, part: &Part) -> bool {
        let group = self.groups.get(group);
        let pending = group.and_then(|it| it.pending.get(&part.producer_id));
        self.marked.get(&part.producer_id).map(|it| it.serial) >= Some(part.serial)
            || pending.is_some_and(|it| it.serial() > part.serial)
    }

    /// Whether any group has had a transaction's commit marker.
    pub fn has_committed(&self, part: &Part) -> bool {
        let marked = self.marked.get(&part.producer_id);
        marked.is_some_and(|it| it.commits().contains(part.serial))
    }

    fn note_mark(&mut self, mark: &Mark) {
        if !self.marked.contains_key(&mark.producer_id)
            && self.marked.len() >= mark.max_producers as usize
        {
            // Ids rise with time.
            self.changed_marks
                .extend(self.marked.pop_first().map(|(id, _)| id));
        }
        let marked = self.marked.entry(mark.producer_id).or_default();
        marked.serial = mark.serial.max(marked.serial);
        // Commits are noted from level 4 on, which is when markers rewind.
        if mark.commits && mark.rewinds {
            let RecentCommits { last, bits } = marked.commits().with(mark.serial);
            (marked.last_commit, marked.commit_bits) = (last, bits);
        }
        self.changed_marks.insert(mark.producer_id);
    }

    /// A member, if this is its present attachment.
    pub fn member(&self, group: &str, sender: &Sender) -> Option<&Member> {
        self.groups.get(group)?.member(sender).ok()
    }

    /// What one attachment needs to know: its partitions, their topics and their offsets.
    pub fn view(&self, name: &str, sender: &Sender) -> Option<Description> {
        let group = self.groups.get(name)?;
        let member = self.member(name, sender)?;
        let serials: BTreeSet<_> = member.owned.iter().map(|owned| owned.topic).collect();
        let topics = group.topics.values();
        let topics = topics.filter(|topic| serials.contains(&topic.serial));
        let offsets = member.owned.iter();
        let offsets = offsets.filter_map(|partition| group.offset(partition));
        let owned = &member.owned;
        let is_own = |offset: &&Offset| offset.partition.is_some_and(|it| owned.contains(&it));
        Some(Description {
            pending: group.pending_offsets().filter(is_own).cloned().collect(),
            topics: topics.cloned().collect(),
            members: [(sender.member.clone(), member.record())].into(),
            offsets: offsets.cloned().collect(),
            ..Description::default()
        })
    }

    /// What a member without a stream needs to know, and whether what it waits for has happened.
    pub fn answer(
        &self,
        name: &str,
        claim: &Claim,
        until: Until,
    ) -> Result<(Description, bool), Refusal> {
        let group = self.groups.get(name).ok_or(Refusal::NoMember)?;
        let id = claim.member.clone();
        let mut answer = Description::default();
        if migration::is_classic_in_upgraded_group(group, &id) {
            return Ok((migration::answer_classic_member(group, claim, until)?, true));
        } else if group.rebalance.is_none() {
            // A member that is about to join again asks what it said before.
            let (member, _) = match claim.epoch {
                0 => polling::claimed(group, claim)?,
                _ => polling::polling_member(group, claim)?,
            };
            answer.assignment_epoch = group.assignment_epoch;
            answer.stale_since = group.stale_since;
            let topics = member.profile.topics.iter();
            let mut serials: BTreeSet<_> = member.owned.iter().map(|owned| owned.topic).collect();
            serials.extend(topics.filter_map(|name| Some(group.topics.get(name)?.serial)));
            let topics = group.topics.values();
            let topics = topics.filter(|it| serials.contains(&it.serial));
            answer.topics = topics.cloned().collect();
            answer.members = [(id, member.record())].into();
            return Ok((answer, true));
        }
        let (member, rebalance) = match until {
            Until::Gathered => classic::classic_member(group, claim)?,
            Until::Now | Until::Synced => classic::present_member(group, claim)?,
        };
        let has_happened = match until {
            Until::Now => true,
            Until::Gathered => rebalance.generation >= claim.epoch,
            Until::Synced => rebalance.stage() != Stage::Syncing,
        };
        answer.classic_members = match until {
            Until::Gathered if has_happened && rebalance.leader == id => group.classic.clone(),
            Until::Synced => [(id, member.clone())].into(),
            _ => BTreeMap::new(),
        };
        answer.rebalance = Some(rebalance.clone());
        Ok((answer, has_happened))
    }

    pub fn describe(&self, name: &str) -> Option<Description> {
        let group = self.groups.get(name)?;
        let members = group.members.iter();
        let offsets = group.offsets.values().cloned();
        let (offsets, negative_offsets) = offsets.partition(|it| it.negative.is_none());
        Some(Description {
            topics: group.topics.values().cloned().collect(),
            members: members
                .map(|(id, member)| (id.clone(), member.record()))
                .collect(),
            offsets,
            negative_offsets,
            pending: group.pending_offsets().cloned().collect(),
            classic_members: group.classic.clone(),
            ..group.summary(name)
        })
    }

    pub fn list(&self, after: &str, limit: usize) -> Vec<Description> {
        let later = (Bound::Excluded(after), Bound::Unbounded);
        let groups = self.groups.range::<str, _>(later).take(limit);
        groups.map(|(name, group)| group.summary(name)).collect()
    }

    /// The commands that bring the groups up to date with a copy of the metadata.
    ///
    /// The copy may be behind, so a missing topic counts as deleted only if `is_deleted` says so of its name and serial.
    pub fn news(
        &self,
        look_up: impl Fn(&str) -> Option<Topic>,
        is_deleted: impl Fn(&str, u64) -> bool,
    ) -> Vec<Command> {
        let news = self.groups.iter().filter_map(|(name, group)| {
            let members = group.members.values();
            let names = members.flat_map(|member| &member.profile.topics);
            let mut learn = Learn::default();
            for name in BTreeSet::from_iter(names.chain(group.topics.keys())) {
                match (look_up(name), group.topics.get(name)) {
                    (Some(topic), None) => learn.topics.push(topic),
                    (Some(topic), Some(known)) if topic.is_newer_than(known) => {
                        learn.topics.push(topic);
                    }
                    (None, Some(known)) if is_deleted(name, known.serial) => {
                        learn.deleted.push(known.serial);
                    }
                    _ => {}
                }
            }
            (learn != Learn::default()).then(|| Command::about(name, Kind::Learn(learn)))
        });
        news.collect()
    }

    /// The group that a full shard evicts for a new group: the longest idle, but first any without offsets to lose.
    pub fn group_to_evict(&self) -> Option<String> {
        let groups = self.groups.iter();
        let idle = groups
            .filter_map(|(name, group)| Some((!group.is_vacant(), group.idle_since_ms()?, name)));
        idle.min().map(|(_, _, name)| name.clone())
    }

    /// The groups that have been idle since before `offsets_ms` if they have offsets, or else since before `vacant_ms`.
    pub fn idle_groups(&self, offsets_ms: i64, vacant_ms: i64) -> Vec<Description> {
        let idle = self.groups.iter().filter(|(_, group)| {
            let is_vacant = group.is_vacant();
            idle::is_idle_before(group, if is_vacant { vacant_ms } else { offsets_ms })
        });
        idle.filter_map(|(name, _)| self.describe(name)).collect()
    }
}
