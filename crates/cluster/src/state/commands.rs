//! Applies a command to the metadata, or hands the command to the module for its subject.

use millrace_record::{NodeId, TopicId};
use millrace_replication::{GroupId, Unreadable};
use millrace_store::ReplicaId;

use super::{Key, State, membership, resizing, topics, users};
use crate::wire::command::Kind;
use crate::wire::{MetadataRefusal, Outcome, ReplicaOrigin};

impl State {
    pub fn apply(&mut self, command: Kind) -> Result<Outcome, Unreadable> {
        let mut outcome = Outcome::default();
        let done = match command {
            Kind::RegisterNode(node) => membership::register(self, node),
            Kind::CreateTopic(create) => topics::create(self, topic_id(&create.id)?, create),
            Kind::AlterTopic(alter) => topics::update(self, topic_id(&alter.id)?, |_, topic| {
                topic.config.alter(alter.set, &alter.reset);
                topic.replicas = alter.replicas.unwrap_or(topic.replicas);
                if alter.chooses_replicas {
                    (topic.replica_origin, topic.is_assigned) = (ReplicaOrigin::Chosen, false);
                }
                Ok(())
            }),
            Kind::GrowTopics(growth) => {
                for id in &growth.ids {
                    // A topic may have been deleted meanwhile.
                    _ = topics::update(self, topic_id(id)?, |_, topic| {
                        if topic.replica_origin != ReplicaOrigin::Chosen {
                            topic.replicas = topic.replicas.max(growth.replicas);
                        }
                        Ok(())
                    });
                }
                Ok(())
            }
            Kind::ResizeTopic(resize) => {
                let unknown = || Unreadable("a resize has an unknown step".into());
                let step = resize.step.ok_or_else(unknown)?;
                topics::update(self, topic_id(&resize.id)?, |state, topic| {
                    match topic.layout_epoch() == resize.layout_epoch {
                        true => resizing::resize(state, topic, step),
                        false => Err(MetadataRefusal::Overtaken),
                    }
                })
            }
            Kind::DeleteTopic(id) => topics::delete(self, topic_id(&id)?, 0),
            Kind::RemoveTopic(it) => topics::delete(self, topic_id(&it.id)?, it.last_term),
            Kind::ReserveProducerIds(count) => {
                outcome.first_producer_id = self.counters.next_producer_id;
                self.counters.next_producer_id += i64::from(count);
                Ok(())
            }
            Kind::ReserveTypedProducerIds(count) => {
                outcome.first_producer_id = self.counters.next_producer_id;
                self.counters.next_producer_id += i64::from(count);
                let first_typed = &mut self.counters.first_typed_producer_id;
                first_typed.get_or_insert(outcome.first_producer_id);
                Ok(())
            }
            Kind::AdmitNode(node) => membership::admit(self, node, None),
            Kind::ReplaceNode(it) => {
                membership::admit(self, it.node.unwrap_or_default(), Some(&it.seen))
            }
            Kind::ReplaceReplica(it) => {
                membership::replace(self, GroupId(it.group), ReplicaId(it.replica))
            }
            Kind::DrainNode(node) => membership::drain(self, NodeId(node)),
            Kind::AbandonNodes(gone) => {
                membership::abandon(self, &gone.nodes);
                Ok(())
            }
            Kind::RenewMemberKey(key) => {
                self.counters.member_key = Some(key);
                Ok(())
            }
            Kind::SetRecovering(is_recovering) => {
                self.counters.is_recovering = is_recovering;
                Ok(())
            }
            Kind::Balance(on) => {
                self.counters.balancing = on;
                Ok(())
            }
            Kind::Moves(all) => {
                all.moves
                    .iter()
                    .for_each(|it| membership::start_move(self, it));
                Ok(())
            }
            Kind::Settled(all) => {
                all.moves.iter().for_each(|it| membership::settle(self, it));
                Ok(())
            }
            Kind::PutUser(put) => users::put_user(self, put),
            Kind::SetCredential(set) => users::set_credential(self, set),
            Kind::DeleteUser(name) => users::delete_user(self, name),
            Kind::AddGrants(all) => users::add_grants(self, all),
            Kind::RemoveGrants(all) => users::remove_grants(self, all.grants),
            Kind::ConfirmRemoved(removed) => {
                for replica in removed.replicas.into_iter().map(ReplicaId) {
                    self.doomed.remove(&replica);
                    self.changed.insert(Key::Doomed(replica));
                }
                Ok(())
            }
        };
        self.changed.insert(Key::Counters);
        outcome.set_refusal(done.err().unwrap_or_default());
        Ok(outcome)
    }
}

fn topic_id(text: &str) -> Result<TopicId, Unreadable> {
    text.parse()
        .map_err(|_| Unreadable(format!("{text:?} is not a topic id")))
}
