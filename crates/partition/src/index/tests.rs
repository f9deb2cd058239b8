use std::path::Path;
use std::time::Duration;

use millrace_record::NodeId;
use millrace_store::{Frame, OsFileSystem, SparseFiles, StoreSettings};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

const ID: ReplicaId = ReplicaId(1);
const FILE_BYTES: usize = 12 << 10;

/// An index, and the rows that it should have. Each frame names its row's base offset.
struct Subject {
    store: Arc<Store>,
    index: Index,
    rows: Vec<Row>,
    local_start: Offset,
}

impl Subject {
    async fn open(dir: &Path, settings: StoreSettings) -> Self {
        let store = Store::open(Arc::new(OsFileSystem), dir, NodeId(1), settings).unwrap();
        Self {
            index: Index::open(store.clone(), ID).await.unwrap(),
            store,
            rows: Vec::new(),
            local_start: 0,
        }
    }

    /// The next offset that the index should need.
    fn end(&self) -> Offset {
        self.rows.last().map_or(0, Row::end).max(self.local_start)
    }

    /// Adds rows, along with a few that it has had before.
    fn add(&mut self, batches: &[(u32, i64)]) {
        let repeated = self.rows.len().saturating_sub(3);
        for &(last_offset_delta, jitter) in batches {
            let base_offset = self.end();
            let frame = Frame::copy(ID, base_offset, 1, vec![0; 56].into());
            self.rows.push(Row {
                base_offset,
                last_offset_delta,
                max_timestamp: base_offset as i64 / 2 + jitter,
                time_ms: 0,
                location: self.store.append(frame).unwrap(),
            });
        }
        self.index.extend(self.rows[repeated..].iter().copied());
    }

    /// Copies forward all that the marks lead to in a file, or only the first few rows of each.
    async fn empty(&mut self, file: u32, is_whole: bool) {
        for (_, mut offset) in SparseFiles(&self.store).marks(file).await.unwrap() {
            while let rows = self.index.rows_in(file, offset, 700).await.unwrap()
                && !rows.is_empty()
            {
                let locations: Vec<_> = rows.iter().map(|row| row.location).collect();
                let frames = self.store.frames().read(&locations).await.unwrap();
                let copies = self.store.copy_forward(frames).await.unwrap();
                // The file that copies go into is never emptied.
                if copies[0].file() == file {
                    return;
                }
                offset = if is_whole {
                    rows[rows.len() - 1].end()
                } else {
                    Offset::MAX - 1
                };
                let moves: Vec<_> = rows.into_iter().zip(copies).collect();
                let edits = Vec::from_iter(moves.iter().map(|&(row, copy)| row.moved_to(copy)));
                assert!(self.index.replace(&edits).await.unwrap());
                for (old, copy) in moves {
                    let row = self.rows.iter_mut().find(|row| **row == old);
                    row.unwrap().location = copy;
                }
            }
        }
        assert!(!is_whole || self.live().iter().all(|row| row.location.file() != file));
    }

    /// Removes stretches of rows, but never the last row.
    async fn thin(&mut self, choice: usize) {
        let live = self.live().iter().rev().skip(1).rev().enumerate();
        let gone = live.filter(|(n, _)| (n / (1 + choice % 140) + choice / 140).is_multiple_of(2));
        let edits: Vec<_> = gone.map(|(_, &row)| (row, None)).collect();
        assert!(self.index.replace(&edits).await.unwrap());
        assert_eq!(self.index.replace(&edits).await.unwrap(), edits.is_empty());
        self.index.thin_times().await.unwrap();
        self.rows.retain(|row| !edits.contains(&(*row, None)));
    }

    fn live(&self) -> &[Row] {
        let is_dead = |row: &Row| row.end() <= self.local_start;
        &self.rows[self.rows.partition_point(is_dead)..]
    }

    async fn check(&self) {
        let (index, live, end) = (&self.index, self.live(), self.end());
        assert_eq!(
            (index.local_start(), index.end(), index.bytes()),
            (self.local_start, end, 100 * live.len() as u64)
        );
        for (n, row) in live.iter().enumerate() {
            let gap = live[..n].last().map_or(self.local_start, Row::end);
            assert_eq!(index.rows(gap, end, 1).await.unwrap(), [*row]);
            let found = index.rows(row.end() - 1, end, 350).await.unwrap();
            assert!((1..=3).contains(&found.len()) && live[n..].starts_with(&found));
            let found = index.rows(row.base_offset, row.end(), 350).await.unwrap();
            assert_eq!(found, [*row]);
            let frames = self.store.frames().read(&[row.location]).await.unwrap();
            assert_eq!(frames[0].index, row.base_offset);
        }
        for timestamp in (-250..900).step_by(13).chain([i64::MIN, i64::MAX]) {
            let reaches = |row: &Row| row.max_timestamp >= timestamp;
            let expected = live.iter().copied().find(reaches);
            assert_eq!(index.first_reaching(timestamp, 0).await.unwrap(), expected);
        }
        let latest = live.iter().map(|row| row.max_timestamp).max();
        assert_eq!(index.latest().await.unwrap(), latest.unwrap_or(i64::MIN));
    }
}

/// Batches to add, what to do then, and a choice for it.
type Step = (Vec<(u32, i64)>, u8, usize);

async fn run(steps: Vec<Step>) {
    let dir = tempfile::tempdir().unwrap();
    let settings = StoreSettings {
        journal_file_bytes: FILE_BYTES,
        cache_bytes: 0,
        checkpoint_interval: Duration::from_secs(3600),
        ..StoreSettings::default()
    };
    let mut subject = Subject::open(dir.path(), settings).await;
    let store = subject.store.clone();
    for (batches, step, choice) in steps {
        subject.add(&batches);
        let live = subject.live();
        match (step, live.get(choice % live.len().max(1))) {
            (0, _) => store.checkpoint().await.unwrap(),
            (1, _) => subject.index = Index::open(store.clone(), ID).await.unwrap(),
            (2, _) => {
                subject.local_start = (subject.local_start + choice as u64).min(subject.end() + 5);
                subject.index.trim(subject.local_start).await.unwrap();
            }
            (3 | 4, Some(row)) => subject.empty(row.location.file(), step == 3).await,
            (5, _) => subject.thin(choice).await,
            _ => {}
        }
    }
    store.checkpoint().await.unwrap();
    store.checkpoint().await.unwrap();
    subject.check().await;

    subject.index.trim(Offset::MAX).await.unwrap();
    store.checkpoint().await.unwrap();
    // Files are let go of by the checkpoint after the one that moved replay past them.
    store.checkpoint().await.unwrap();
    let files = std::fs::read_dir(dir.path().join("journal")).unwrap();
    let files: Vec<_> = files.map(|file| file.unwrap().file_name()).collect();
    // The one that replay starts in, perhaps one that was begun since, and one for copies.
    assert!(files.len() <= 3, "{files:?}");
    assert!(store.scan(ID, Space::Offsets, &[], 9).await.unwrap().len() <= 1);
    assert!(store.scan(ID, Space::Times, &[], 9).await.unwrap().len() <= 1);
}

#[tokio::test]
async fn a_run_that_has_gone_missing_is_an_error_and_never_a_gap() {
    for key in [64, 128, 192] {
        let dir = tempfile::tempdir().unwrap();
        let mut subject = Subject::open(dir.path(), StoreSettings::default()).await;
        let store = subject.store.clone();
        subject.add(&[(0, 0); 200]);
        let index = Index::open(store.clone(), ID).await.unwrap();
        let mut loss = Changes::new(ID);
        loss.set(Space::Offsets, &u64::to_be_bytes(key), None);
        store.commit(loss);
        let read = index.rows(key - 10, 200, usize::MAX).await;
        assert!(
            matches!(read, Err(StoreError::MissingRows { .. })),
            "{read:?}"
        );
        let rest = index.rows(key, 200, usize::MAX).await.unwrap();
        assert_eq!(rest[0].base_offset, key);
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 40, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn every_offset_and_time_is_found_through_repeats_trims_moves_removals_checkpoints_and_reopening(
        steps in prop::collection::vec((prop::collection::vec((0..4u32, -200..200i64), 0..80), 0..6u8, 0..400usize), 0..16),
    ) {
        tokio::runtime::Runtime::new().unwrap().block_on(run(steps));
    }
}
