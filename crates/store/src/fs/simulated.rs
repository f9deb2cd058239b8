//! A disk in memory, whose power can be cut.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};

use crate::{File, FileSystem};

/// What the simulated disk writes all or none of. It is smaller than the store's sector, as on many real disks.
const BLOCK_BYTES: usize = 512;

#[derive(Default)]
struct Contents {
    current: Vec<u8>,
    durable: Vec<u8>,
}

#[derive(Default)]
struct Disk {
    contents: Vec<Contents>,
    names: BTreeMap<PathBuf, usize>,
    durable_names: BTreeMap<PathBuf, usize>,
    /// Changes that may still be made before everything fails.
    fuse: Option<u32>,
    ignores_journal_syncs: bool,
}

#[derive(Clone, Default)]
pub struct SimulatedFileSystem(Arc<Mutex<Disk>>);

struct SimulatedFile {
    fs: SimulatedFileSystem,
    id: usize,
    is_journal: bool,
}

impl SimulatedFileSystem {
    /// A disk on which the journal behaves as if its sync had been taken out.
    pub fn ignoring_journal_syncs() -> Self {
        let fs = Self::default();
        fs.0.lock().ignores_journal_syncs = true;
        fs
    }

    /// Lets `changes` more changes through and fails the rest; `None` lets all through.
    pub fn fail_after(&self, changes: Option<u32>) {
        self.0.lock().fuse = changes;
    }

    /// Keeps, drops or garbles each block and folder entry that was not synced.
    pub fn cut_power(&self, rng: &mut fastrand::Rng) {
        let disk = &mut *self.0.lock();
        let files = disk.contents.iter_mut();
        for Contents { current, durable } in files.filter(|file| file.current != file.durable) {
            let lost_in_eight = [0, 1, 4, 8][rng.usize(..4)];
            let size = [
                durable.len(),
                current.len(),
                rng.usize(..=current.len()).max(durable.len()),
            ][rng.usize(..3)];
            durable.resize(size, 0);
            let blocks = durable.chunks_mut(BLOCK_BYTES);
            for (old, new) in blocks.zip(current.chunks(BLOCK_BYTES)) {
                let shared = old.len().min(new.len());
                if old[..shared] == new[..shared] || rng.u8(..8) >= lost_in_eight {
                    old[..shared].copy_from_slice(&new[..shared]);
                } else if rng.bool() {
                    rng.fill(old);
                }
            }
            current.clone_from(durable);
        }
        disk.durable_names
            .retain(|path, _| disk.names.contains_key(path) || rng.bool());
        disk.durable_names
            .extend(disk.names.clone().into_iter().filter(|_| rng.bool()));
        disk.names.clone_from(&disk.durable_names);
    }

    /// Changes a file's durable bytes, as rot does.
    pub fn rot(&self, path: &Path, change: impl FnOnce(&mut Vec<u8>)) {
        let disk = &mut *self.0.lock();
        let file = &mut disk.contents[disk.names[path]];
        change(&mut file.current);
        file.durable.clone_from(&file.current);
    }

    fn change(&self) -> io::Result<MutexGuard<'_, Disk>> {
        let mut disk = self.0.lock();
        if let Some(fuse) = &mut disk.fuse {
            let left = fuse.checked_sub(1);
            *fuse = left.ok_or_else(|| io::Error::other("the power is off"))?;
        }
        Ok(disk)
    }

    fn file(&self, path: &Path, id: usize) -> Box<dyn File> {
        Box::new(SimulatedFile {
            fs: self.clone(),
            id,
            is_journal: path.extension().is_some_and(|end| end == "journal"),
        })
    }
}

impl FileSystem for SimulatedFileSystem {
    fn create_dir(&self, _: &Path) -> io::Result<()> {
        Ok(())
    }

    fn list(&self, dir: &Path) -> io::Result<Vec<String>> {
        let disk = self.0.lock();
        let name = |path: &PathBuf| Some(path.strip_prefix(dir).ok()?.to_str()?.into());
        Ok(disk.names.keys().filter_map(name).collect())
    }

    fn create(&self, path: &Path) -> io::Result<Box<dyn File>> {
        let mut disk = self.change()?;
        let id = disk.contents.len();
        disk.contents.push(Contents::default());
        disk.names.insert(path.into(), id);
        Ok(self.file(path, id))
    }

    fn open(&self, path: &Path) -> io::Result<Option<Box<dyn File>>> {
        Ok(self.0.lock().names.get(path).map(|&id| self.file(path, id)))
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        let mut disk = self.change()?;
        let id = disk.names.remove(from).ok_or(io::ErrorKind::NotFound)?;
        disk.names.insert(to.into(), id);
        Ok(())
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        let removed = self.change()?.names.remove(path);
        removed.map(drop).ok_or(io::ErrorKind::NotFound.into())
    }

    fn capacity(&self, _: &Path) -> io::Result<super::Capacity> {
        Ok(super::Capacity {
            total_bytes: 1 << 40,
            free_bytes: 1 << 40,
        })
    }

    fn occupy(&self, _: &Path, _: u64) -> io::Result<()> {
        Ok(())
    }

    fn sync_dir(&self, dir: &Path) -> io::Result<()> {
        let disk = &mut *self.change()?;
        let is_inside = |path: &Path| path.parent() == Some(dir);
        disk.durable_names.retain(|path, _| !is_inside(path));
        let mut inside = disk.names.clone();
        inside.retain(|path, _| is_inside(path));
        disk.durable_names.extend(inside);
        Ok(())
    }

    fn lock(&self, _: &Path) -> io::Result<Option<Box<dyn Send + Sync>>> {
        Ok(Some(Box::new(())))
    }
}

impl SimulatedFile {
    fn contents<'a>(&self, disk: MutexGuard<'a, Disk>) -> MappedMutexGuard<'a, Contents> {
        MutexGuard::map(disk, |disk| &mut disk.contents[self.id])
    }
}

impl File for SimulatedFile {
    fn size(&self) -> io::Result<u64> {
        Ok(self.contents(self.fs.0.lock()).current.len() as u64)
    }

    fn read_at(&self, offset: u64, length: usize) -> io::Result<Option<Vec<u8>>> {
        let contents = self.contents(self.fs.0.lock());
        let range = offset as usize..offset as usize + length;
        Ok(contents.current.get(range).map(Vec::from))
    }

    fn write_at(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        let current = &mut self.contents(self.fs.change()?).current;
        let end = offset as usize + bytes.len();
        current.resize(end.max(current.len()), 0);
        current[offset as usize..end].copy_from_slice(bytes);
        Ok(())
    }

    fn resize(&self, bytes: u64) -> io::Result<()> {
        let mut contents = self.contents(self.fs.change()?);
        contents.current.resize(bytes as usize, 0);
        Ok(())
    }

    fn sync(&self) -> io::Result<()> {
        let disk = self.fs.change()?;
        if !(self.is_journal && disk.ignores_journal_syncs) {
            let file = &mut *self.contents(disk);
            file.durable.clone_from(&file.current);
        }
        Ok(())
    }
}
