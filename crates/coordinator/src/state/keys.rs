//! The state as keys and values: one for each member, topic, offset and transactional id, so that a commit stores only itself.

use bytes::Bytes;
use millrace_replication::{StateKeys, Unreadable};
use prost::Message;

use super::State;
use crate::group::{Group, Key};
use crate::wire::{
    GroupRecord, MemberRecord, Offset, Pending, Rebalance, Topic, TransactionalId, Wait,
};

/// Ends a group's name, which holds no control character.
const SEPARATOR: u8 = 0;

fn encode(group: &str, key: &Key) -> Bytes {
    let (kind, rest) = match key {
        Key::Rebalance => (b'c', Vec::new()),
        Key::Group => (b'g', Vec::new()),
        Key::Invited(id) => (b'i', id.clone().into()),
        Key::Classic(id) => (b'k', id.clone().into()),
        Key::Member(id) => (b'm', id.clone().into()),
        Key::Offset(partition) => {
            let topic = partition.topic.to_be_bytes();
            let index = partition.index.to_be_bytes();
            (b'o', [&topic[..], &index].concat())
        }
        Key::Pending(id) => (b'p', id.to_be_bytes().into()),
        Key::Sequence(id) => (b's', id.clone().into()),
        Key::Topic(name) => (b't', name.clone().into()),
        Key::Wait(id) => (b'w', id.clone().into()),
    };
    join(group, kind, &rest)
}

fn join(name: &str, kind: u8, rest: &[u8]) -> Bytes {
    [name.as_bytes(), &[SEPARATOR, kind], rest].concat().into()
}

fn decode(key: &[u8]) -> Option<(&str, u8, &[u8])> {
    let (name, rest) = key.split_at(key.iter().position(|&byte| byte == SEPARATOR)?);
    Some((str::from_utf8(name).ok()?, *rest.get(1)?, &rest[2..]))
}

fn value(group: &Group, key: &Key) -> Option<Bytes> {
    let value = match key {
        Key::Group => GroupRecord {
            epoch: group.epoch,
            idle_since_ms: group.idle_since_ms,
            polled: group.polled,
            assignment_epoch: group.assignment_epoch,
            stale_since: group.stale_since,
        }
        .encode_to_vec(),
        Key::Rebalance => group.rebalance.as_ref()?.encode_to_vec(),
        Key::Invited(id) => group.invited.get(id)?.encode_to_vec(),
        Key::Classic(id) => group.classic.get(id)?.encode_to_vec(),
        Key::Member(id) => group.members.get(id)?.record().encode_to_vec(),
        Key::Offset(partition) => group.offsets.get(partition)?.encode_to_vec(),
        Key::Pending(id) => group.pending.get(id)?.encode_to_vec(),
        Key::Sequence(id) => group.members.get(id)?.sequence.encode_to_vec(),
        Key::Topic(name) => group.topics.get(name)?.encode_to_vec(),
        Key::Wait(id) => group.waits.get(id)?.encode_to_vec(),
    };
    Some(value.into())
}

impl State {
    /// Whether a key lasts for as long as its group or transactional id does.
    pub fn is_name_key(key: &[u8]) -> bool {
        matches!(decode(key), Some((_, b'g' | b'x', _)))
    }

    /// The keys that have changed since the last call, with `None` for those that are gone.
    pub fn take_changes(&mut self) -> Vec<(Bytes, Option<Bytes>)> {
        let mut changes = Vec::new();
        for (name, keys) in std::mem::take(&mut self.changed) {
            let group = self.groups.get(&name);
            let change = |key| (encode(&name, key), group.and_then(|it| value(it, key)));
            changes.extend(keys.iter().map(change));
        }
        let ids = std::mem::take(&mut self.transactions.changed);
        let marks = std::mem::take(&mut self.changed_marks);
        changes.extend(self.transaction_keys(ids.iter(), marks.iter()));
        changes
    }

    fn transaction_keys<'a>(
        &self,
        ids: impl Iterator<Item = &'a String>,
        marks: impl Iterator<Item = &'a i64>,
    ) -> impl Iterator<Item = (Bytes, Option<Bytes>)> {
        let ids = ids.map(|id| {
            let value = self.transactions.ids.get(id).map(Message::encode_to_vec);
            (join(id, b'x', &[]), value)
        });
        let marks = marks.map(|id| {
            let value = self.marked.get(id).map(Message::encode_to_vec);
            (join("", b'z', &id.to_be_bytes()), value)
        });
        ids.chain(marks)
            .map(|(key, value)| (key, value.map(Bytes::from)))
    }

    pub fn export(&self) -> StateKeys {
        let groups = self.groups.iter().flat_map(|(name, group)| {
            let entry = move |key| Some((encode(name, &key), value(group, &key)?));
            group.keys().filter_map(entry)
        });
        let others = self.transaction_keys(self.transactions.ids.keys(), self.marked.keys());
        groups
            .chain(others.filter_map(|(key, value)| Some((key, value?))))
            .collect()
    }

    pub fn restore(keys: &StateKeys) -> Result<Self, Unreadable> {
        let mut state = Self::default();
        for (key, value) in keys {
            let unknown = || Unreadable(format!("the coordinator has the unknown key {key:?}"));
            let (name, kind, rest) = decode(key).ok_or_else(unknown)?;
            let value = &value[..];
            let producer = || {
                rest.try_into()
                    .map(i64::from_be_bytes)
                    .map_err(|_| unknown())
            };
            if kind == b'x' {
                let id = TransactionalId::decode(value)?;
                state.transactions.ids.insert(name.into(), id);
                state.transactions.file(name);
                continue;
            } else if kind == b'z' {
                state.marked.insert(producer()?, Message::decode(value)?);
                continue;
            }
            let group = state.groups.entry(name.into()).or_default();
            let id = || str::from_utf8(rest).map_err(|_| unknown());
            match kind {
                b'g' => {
                    let record = GroupRecord::decode(value)?;
                    (group.epoch, group.idle_since_ms) = (record.epoch, record.idle_since_ms);
                    (group.polled, group.assignment_epoch) =
                        (record.polled, record.assignment_epoch);
                    group.stale_since = record.stale_since;
                }
                b'c' => group.rebalance = Some(Rebalance::decode(value)?),
                b'i' => drop(group.invited.insert(id()?.into(), Message::decode(value)?)),
                b'k' => drop(group.classic.insert(id()?.into(), Message::decode(value)?)),
                b'm' => {
                    let member = MemberRecord::decode(value)?.into();
                    group.members.insert(id()?.into(), member);
                }
                b'o' => {
                    let offset = Offset::decode(value)?;
                    let partition = offset.partition.ok_or_else(unknown)?;
                    group.offsets.insert(partition, offset);
                }
                b'p' => drop(group.pending.insert(producer()?, Pending::decode(value)?)),
                // A sequence's key sorts after its member's.
                b's' => {
                    let member = group.members.get_mut(id()?).ok_or_else(unknown)?;
                    member.sequence = u64::decode(value)?;
                }
                b't' => drop(group.topics.insert(id()?.into(), Topic::decode(value)?)),
                b'w' => drop(group.waits.insert(id()?.into(), Wait::decode(value)?)),
                _ => return Err(unknown()),
            }
        }
        state.groups.values_mut().for_each(Group::find_heirs);
        Ok(state)
    }
}
