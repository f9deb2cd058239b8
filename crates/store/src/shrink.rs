//! Gives back the space of removed files a little at a time.
//!
//! A disk that discards what is freed takes no writes meanwhile, and a few whole files hold every sync up for a quarter
//! of a second. So a file stays open when it loses its name, and is cut down from its end. A crash frees the rest.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::Receiver;
use std::time::Instant;

use crate::shared::Shared;
use crate::{DiskSpace, File};

const STEP_BYTES: u64 = 1 << 20;

pub type Removed = Box<dyn File>;

/// Whether freeing space may take its time.
pub fn has_time(shared: &Shared) -> bool {
    shared.space() == DiskSpace::Ok && !shared.free_space().closing.load(Relaxed)
}

/// Runs until the sender is gone.
pub fn shrink_each(shared: &Shared, files: Receiver<Removed>) {
    let written_bytes = || shared.journal.written_bytes();
    for file in files {
        // After an error, closing the file frees its space.
        _ = shrink(&*file, || has_time(shared), written_bytes);
    }
}

/// Each step frees more than twice what the journal wrote during the one before, so that it keeps up at any rate.
fn shrink(
    file: &dyn File,
    has_time: impl Fn() -> bool,
    mut written_bytes: impl FnMut() -> u64,
) -> std::io::Result<()> {
    // Another name may be somebody's backup.
    if file.has_name()? {
        return Ok(());
    }
    let mut left = file.size()?;
    let mut before = written_bytes();
    while left > 0 && has_time() {
        let (now, started) = (written_bytes(), Instant::now());
        left = left.saturating_sub(STEP_BYTES + 2 * (now - before));
        before = now;
        file.resize(left)?;
        std::thread::sleep(started.elapsed());
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;

    fn file_of(mebibytes: u64) -> std::fs::File {
        let file = tempfile::tempfile().unwrap();
        file.set_len(mebibytes * MIB).unwrap();
        file
    }

    #[test]
    fn steps_are_small_and_outrun_the_writes() {
        for (writes, expected) in [(0, &[7, 7, 6, 5, 4, 3, 2, 1][..]), (1, &[7, 7, 4, 1])] {
            let (file, mut sizes) = (file_of(7), Vec::new());
            let written_bytes = || {
                sizes.push(file.size().unwrap() / MIB);
                sizes.len() as u64 * writes * MIB
            };
            shrink(&file, || true, written_bytes).unwrap();
            assert_eq!((&sizes[..], file.size().unwrap()), (expected, 0));
        }
    }

    #[test]
    fn it_takes_no_more_steps_once_the_space_is_needed() {
        let file = file_of(7);
        shrink(&file, || file.size().unwrap() > 5 * MIB, || 0).unwrap();
        assert_eq!(file.size().unwrap(), 5 * MIB);
    }

    #[test]
    fn a_file_with_another_name_is_left_whole() {
        let dir = tempfile::tempdir().unwrap();
        let (own, other) = (dir.path().join("own"), dir.path().join("other"));
        let file = std::fs::File::create(&own).unwrap();
        file.write_at(0, b"records").unwrap();
        std::fs::hard_link(&own, &other).unwrap();
        std::fs::remove_file(own).unwrap();
        shrink(&file, || true, || 0).unwrap();
        assert_eq!(std::fs::read(other).unwrap(), b"records");
    }
}
