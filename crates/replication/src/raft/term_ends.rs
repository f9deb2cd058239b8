//! Lets a replica that is behind its leader's log learn which of its own entries were committed.
//!
//! Raft finds that out by comparing entries, but the leader has purged those. Until the replica knows, it cannot apply
//! or purge its own entries, which keep files that a full disk needs back before the replica can catch up. So replicas
//! remember where recent terms ended.

use millrace_store::{Changes, EntryId, ReplicaId, Space, Store, StoreError};
use prost::Message;

use super::type_config::LogId;
use crate::wire;

/// A term's end is kept for at least this many terms. A prime, so that a recovery's jump in terms lands in another slot.
const TERMS: u64 = 17;

/// Notes the last entry of its term that has been applied.
pub fn note(changes: &mut Changes, end: wire::EntryId) {
    let slot = [(end.term % TERMS) as u8];
    changes.set(Space::Applied, &slot, Some(end.encode_to_vec().into()));
}

/// Takes over the term ends that came with an installed snapshot, unless the replica has later ones.
pub async fn adopt(
    store: &Store,
    replica: ReplicaId,
    mut ends: Vec<wire::EntryId>,
) -> Result<(), StoreError> {
    ends.extend(read(store, replica).await?);
    ends.sort_by_key(|end| (end.term, end.index));
    let mut changes = Changes::new(replica);
    ends.into_iter().for_each(|end| note(&mut changes, end));
    store.commit(changes);
    Ok(())
}

/// What a replica has noted.
pub async fn read(store: &Store, replica: ReplicaId) -> Result<Vec<wire::EntryId>, StoreError> {
    let slots = store.scan(replica, Space::Applied, &[0], TERMS as usize);
    let ends = slots.await?.into_iter();
    Ok(ends.flat_map(|(_, end)| Message::decode(end)).collect())
}

/// The last entry of a log ending in `last` that these committed entries vouch for. One leader wrote all of a term's
/// entries, so two logs that both have some of them agree as far as the shorter goes.
pub fn vouched_for(
    last: EntryId,
    committed: impl IntoIterator<Item = wire::EntryId>,
) -> Option<LogId> {
    let of_its_term = committed.into_iter().filter(|it| it.term == last.term);
    let term = last.term;
    let index = of_its_term.map(|it| it.index).max()?;
    let index = index.min(last.index);
    Some(wire::EntryId { term, index }.into())
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use millrace_record::NodeId;
    use millrace_store::{OsFileSystem, StoreSettings};

    use super::*;

    #[tokio::test]
    async fn adopted_ends_replace_only_earlier_ones_and_are_no_applied_position() {
        let (dir, replica) = (tempfile::tempdir().unwrap(), ReplicaId(1));
        let (fs, settings) = (Arc::new(OsFileSystem), StoreSettings::default());
        let store = Store::open(fs, dir.path(), NodeId(1), settings).unwrap();
        let id = |&(term, index): &_| wire::EntryId { term, index };
        let ids = |ids: &[(u64, u64)]| Vec::from_iter(ids.iter().map(id));
        for ends in [
            ids(&[(1, 5), (2, 7), (3 + TERMS, 90)]),
            ids(&[(1 + TERMS, 80), (2, 9), (3, 20)]),
        ] {
            adopt(&store, replica, ends).await.unwrap();
        }
        let expected = ids(&[(1 + TERMS, 80), (2, 9), (3 + TERMS, 90)]);
        assert_eq!(read(&store, replica).await.unwrap(), expected);
        assert_eq!(store.get(replica, Space::Applied, &[]).await.unwrap(), None);
    }

    #[test]
    fn only_what_its_own_term_committed_is_vouched_for() {
        let id = |(term, index)| wire::EntryId { term, index };
        for (last, expected) in [
            ((2, 7), Some((2, 7))),
            ((2, 12), Some((2, 9))),
            ((3, 12), None),
            ((4, 15), Some((4, 15))),
            ((5, 31), None),
        ] {
            let (term, index) = last;
            let found = vouched_for(EntryId { term, index }, [(4, 30), (2, 9), (4, 10)].map(id));
            assert_eq!(found, expected.map(|it| id(it).into()), "{last:?}");
        }
    }
}
