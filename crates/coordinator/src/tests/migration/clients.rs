//! Models of Kafka's consumers, which make one request at a time and know only what they are answered.

use bytes::BufMut;

use super::*;
use crate::wire::{
    ClassicMember, Description, JoinGroup, Migration, Poll, Protocol, Stage, SyncGroup, Until,
    Upgrade,
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Style {
    /// A classic member that gives everything up before it joins.
    Eager,
    /// A classic member that holds on through a rebalance, and then gives up what it was not assigned.
    Cooperative,
    /// A member of the consumer protocol.
    Polling,
}

#[derive(Debug)]
enum Next {
    Join,
    /// It waits for this generation.
    AwaitRebalance(i32),
    /// With the members, if it leads.
    Sync(BTreeMap<String, ClassicMember>),
    /// It has been told to hold these, and has yet to act.
    Hold(Partitions),
    Heartbeat,
}

#[derive(Debug)]
pub struct Client {
    pub claim: Claim,
    pub style: Style,
    pub holds: Partitions,
    is_new: bool,
    next: Next,
}

/// A subscription to the topic "a" in version 1.
fn subscription(owned: &Partitions) -> Vec<u8> {
    let mut bytes = b"\0\x01\0\0\0\x01\0\x01a\xff\xff\xff\xff\0\0\0\x01\0\x01a".to_vec();
    bytes.put_u32(owned.len() as u32);
    owned.iter().for_each(|it| bytes.put_u32(it.index));
    bytes
}

impl Leader {
    /// A poll that upgrades a classic group.
    pub(super) fn upgrading(&mut self, claim: Claim, holds: &Partitions) -> Poll {
        let rebalance = self
            .state
            .groups
            .get(GROUP)
            .and_then(|it| it.rebalance.as_ref());
        Poll {
            upgrade: rebalance.map(|rebalance| Upgrade {
                generation: rebalance.generation,
                is_synced: rebalance.is_synced,
                names: vec!["a".into()],
                topics: vec![self.topics["a"].clone()],
            }),
            ..self.reconciling(claim, holds)
        }
    }

    /// Deals the partitions in turn, but withholds any that another member still owns.
    fn assign_cooperatively(&mut self, claim: &Claim, members: &BTreeMap<String, ClassicMember>) {
        let owns = |member: &ClassicMember, index| {
            member.subscription().unwrap().owned[0].1.contains(&index)
        };
        let assignments = members.iter().zip(0..).map(|((id, member), rank)| {
            let share = (rank..self.topics["a"].partitions).step_by(members.len());
            let is_free = |&index: &u32| {
                members
                    .iter()
                    .all(|(other, it)| other == id || !owns(it, index))
            };
            let mut member = member.clone();
            member.set_assignment(&[("a".into(), share.filter(is_free).collect())]);
            (id.clone(), member.assignment)
        });
        self.send(Kind::SyncGroup(SyncGroup {
            claim: Some(claim.clone()),
            assignments: assignments.collect(),
        }));
    }
}

impl Client {
    pub fn new(member: String, instance: Option<String>, style: Style) -> Self {
        Self {
            claim: Claim {
                member,
                instance,
                epoch: 0,
                is_classic: false,
            },
            style,
            holds: Partitions::new(),
            is_new: true,
            next: Next::Join,
        }
    }

    /// A client commits nothing until its join is answered.
    pub fn awaits_rebalance(&self) -> bool {
        matches!(self.next, Next::AwaitRebalance(_))
    }

    /// A static classic member says nothing.
    pub fn close(self, leader: &mut Leader) {
        if self.style == Style::Polling || self.claim.instance.is_none() {
            leader.quit(self.claim, true);
        }
    }

    pub fn advance(&mut self, leader: &mut Leader, loses_answer: bool) {
        self.next = match std::mem::replace(&mut self.next, Next::Join) {
            Next::Hold(partitions) => {
                let gives_up = !self.holds.is_subset(&partitions);
                self.holds = partitions;
                if gives_up {
                    Next::Join
                } else {
                    Next::Heartbeat
                }
            }
            _ if self.style == Style::Polling => self.poll(leader, loses_answer),
            Next::Join => self.join(leader),
            Next::AwaitRebalance(generation) => self.await_rebalance(leader, generation),
            Next::Sync(members) => self.sync(leader, members),
            Next::Heartbeat => self.heartbeat(leader),
        };
        if loses_answer && matches!(self.next, Next::Hold(_)) && self.style != Style::Polling {
            self.next = Next::Join;
        }
    }

    fn poll(&mut self, leader: &mut Leader, loses_answer: bool) -> Next {
        let (epoch, holds) = (self.claim.epoch, Some(&self.holds));
        let mut has_news = true;
        if epoch != 0 {
            let view = self.ask(leader, Until::Now).unwrap();
            let member = &view.members[&self.claim.member];
            if !member.takes_epoch(epoch, holds) {
                (self.claim.epoch, self.holds) = (0, Partitions::new());
                return Next::Join;
            }
            has_news = member.has_news(&view, holds);
        }
        if has_news {
            let poll = leader.upgrading(self.claim.clone(), &self.holds);
            match leader.send(Kind::Poll(poll)) {
                // Its predecessor has yet to expire.
                Refusal::InstanceTaken if epoch == 0 => return Next::Join,
                refusal => assert_eq!(refusal, Refusal::None),
            }
        }
        if loses_answer {
            return Next::Heartbeat;
        }
        let member = leader.member(&self.claim.member).unwrap().record();
        self.claim.epoch = member.polling.as_ref().unwrap().last_epoch;
        Next::Hold(member.assigned())
    }

    fn join(&mut self, leader: &mut Leader) -> Next {
        if self.style == Style::Eager {
            self.holds.clear();
        }
        let join_group = JoinGroup {
            member: self.claim.member.clone(),
            is_new: std::mem::take(&mut self.is_new),
            family: "consumer".into(),
            joiner: Some(ClassicMember {
                instance: self.claim.instance.clone(),
                session_timeout_ms: SESSION.as_millis() as u32,
                rebalance_timeout_ms: RELEASE.as_millis() as u32,
                protocols: vec![Protocol {
                    name: "turns".into(),
                    metadata: subscription(&self.holds).into(),
                }],
                stream: leader.count(),
                ..ClassicMember::default()
            }),
            max_members: 32,
            max_bytes: 10_000,
            initial_delay_ms: Some(0),
            migration: Some(Migration {
                names: vec!["a".into()],
                topics: vec![leader.topics["a"].clone()],
            }),
        };
        let outcome = leader.outcome(Command::about(GROUP, Kind::JoinGroup(join_group)));
        assert_eq!(outcome.refusal(), Refusal::None);
        Next::AwaitRebalance(outcome.generation)
    }

    fn await_rebalance(&mut self, leader: &Leader, generation: i32) -> Next {
        let claim = Claim {
            epoch: generation,
            ..self.claim.clone()
        };
        match leader.state.answer(GROUP, &claim, Until::Gathered) {
            Ok((_, false)) => Next::AwaitRebalance(generation),
            Ok((answer, true)) => {
                self.claim.epoch = answer.rebalance.unwrap().generation;
                Next::Sync(answer.classic_members)
            }
            Err(refusal) => {
                assert_eq!(refusal, Refusal::Rebalancing);
                Next::Join
            }
        }
    }

    fn sync(&mut self, leader: &mut Leader, members: BTreeMap<String, ClassicMember>) -> Next {
        let rebalance = self.ask(leader, Until::Now).unwrap().rebalance.unwrap();
        if rebalance.stage() == Stage::Gathering {
            return Next::Join;
        } else if rebalance.stage() == Stage::Syncing && rebalance.leader == self.claim.member {
            leader.assign_cooperatively(&self.claim, &members);
        }
        let Some(answer) = self.ask(leader, Until::Synced) else {
            return Next::Sync(members);
        };
        let assigned = answer.classic_members[&self.claim.member].partitions();
        let indexes = assigned.into_iter().flat_map(|(_, indexes)| indexes);
        Next::Hold(
            indexes
                .map(|index| leader.partition(&format!("a{index}")))
                .collect(),
        )
    }

    fn heartbeat(&self, leader: &Leader) -> Next {
        let rebalance = self.ask(leader, Until::Now).unwrap().rebalance.unwrap();
        // A leader watches the topic, and joins again if the topic has partitions that nobody was assigned.
        let assigned = leader
            .group()
            .classic
            .values()
            .flat_map(ClassicMember::partitions);
        let assigned: usize = assigned.map(|(_, indexes)| indexes.len()).sum();
        let has_more = rebalance.leader == self.claim.member
            && assigned < leader.topics["a"].partitions as usize;
        match rebalance.stage() == Stage::Gathering || rebalance.must_rejoin || has_more {
            true => Next::Join,
            false => Next::Heartbeat,
        }
    }

    /// `None` if what it waits for has yet to happen. It fails if the client is fenced.
    fn ask(&self, leader: &Leader, until: Until) -> Option<Description> {
        let answer = leader.state.answer(GROUP, &self.claim, until);
        let (answer, has_happened) =
            answer.unwrap_or_else(|refusal| panic!("{refusal:?}: {self:?}"));
        has_happened.then_some(answer)
    }
}
