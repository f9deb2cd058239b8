//! Follows what a node has synced in its real folder, so that a power cut can drop or tear the rest.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::ffi::OsString;
use std::fs::{self, File};
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use fastrand::Rng;

/// What the disk writes all or none of.
const BLOCK_BYTES: u64 = 512;

type Entries = BTreeMap<OsString, u64>;

/// A file or a folder. It is held open, so that it can come back after it has been removed.
struct Inode {
    file: File,
    synced_bytes: u64,
    unsynced: Vec<Range<u64>>,
    synced_entries: Entries,
}

impl Inode {
    fn path(&self) -> PathBuf {
        format!("/proc/self/fd/{}", self.file.as_raw_fd()).into()
    }

    fn is_dir(&self) -> bool {
        self.file.metadata().unwrap().is_dir()
    }

    /// What a power cut leaves of a file: any size since the last sync, and each later block kept, blank or garbled.
    fn torn(&self, rng: &mut Rng) -> Vec<u8> {
        let mut bytes = fs::read(self.path()).unwrap();
        let (synced, size) = (self.synced_bytes, bytes.len() as u64);
        let lost_in_eight = [0, 1, 4, 8][rng.usize(..4)];
        // Plain appends are not asked about, so whatever is beyond the synced size and not a hole counts too.
        for range in self.unsynced.iter().cloned().chain(Some(synced..size)) {
            let blocks = bytes.get_mut(range.start as usize..range.end.min(size) as usize);
            for block in blocks.unwrap_or_default().chunks_mut(BLOCK_BYTES as usize) {
                if rng.u8(..8) < lost_in_eight && block.iter().any(|&byte| byte != 0) {
                    if rng.bool() {
                        block.fill(0)
                    } else {
                        rng.fill(block)
                    }
                }
            }
        }
        let sizes = [synced, size, rng.u64(synced.min(size)..=synced.max(size))];
        bytes.resize(sizes[rng.usize(..3)] as usize, 0);
        bytes
    }
}

pub struct Disk {
    root: PathBuf,
    inodes: HashMap<u64, Inode>,
}

impl Disk {
    /// Creates the folder if need be. All that is in it counts as synced.
    pub fn new(root: &Path) -> Self {
        fs::create_dir_all(root).unwrap();
        let mut disk = Self {
            root: root.into(),
            inodes: HashMap::new(),
        };
        let mut left = vec![disk.track(File::open(root).unwrap())];
        while let Some(number) = left.pop() {
            disk.settle(number);
            left.extend(disk.inodes[&number].synced_entries.values());
        }
        disk
    }

    pub fn write(&mut self, file: File, range: Range<u64>) {
        let number = self.track(file);
        self.inode(number).unsynced.push(range);
    }

    pub fn sync(&mut self, file: File) {
        let number = self.track(file);
        self.settle(number);
        if self.inode(number).is_dir() {
            let named = self
                .inodes
                .values()
                .flat_map(|it| it.synced_entries.values());
            let named: HashSet<_> = named.copied().collect();
            self.inodes.retain(|number, it| {
                named.contains(number) || it.file.metadata().unwrap().nlink() > 0
            });
        }
    }

    /// Notes that a file has lost its end to rot, which no power cut brings back.
    pub fn shorten(&mut self, file: File, bytes: u64) {
        let number = self.track(file);
        let synced = &mut self.inode(number).synced_bytes;
        *synced = bytes.min(*synced);
    }

    /// Replaces the folder with what might be found after a power cut. The node must have stopped.
    pub fn cut_power(&mut self, rng: &mut Rng) {
        let (root, draft) = (self.root.clone(), self.root.with_extension("cut"));
        let number = self.track(File::open(&root).unwrap());
        self.salvage(number, &draft, &mut HashSet::new(), rng);
        fs::remove_dir_all(&root).unwrap();
        fs::rename(draft, &root).unwrap();
        *self = Self::new(&root);
    }

    pub fn wipe(&mut self) {
        fs::remove_dir_all(&self.root).unwrap();
        *self = Self::new(&self.root);
    }

    /// Each entry of a folder is as it is now, or as it was last synced. A folder that was moved is in only one place.
    fn salvage(&mut self, number: u64, to: &Path, placed: &mut HashSet<u64>, rng: &mut Rng) {
        if !self.inode(number).is_dir() {
            return fs::write(to, self.inode(number).torn(rng)).unwrap();
        }
        if !placed.insert(number) {
            return;
        }
        fs::create_dir(to).unwrap();
        let versions = [self.list(number), self.inode(number).synced_entries.clone()];
        for name in BTreeSet::from_iter(versions.iter().flat_map(Entries::keys)) {
            if let Some(&entry) = versions[rng.usize(..2)].get(name) {
                self.salvage(entry, &to.join(name), placed, rng);
            }
        }
    }

    fn settle(&mut self, number: u64) {
        if self.inode(number).is_dir() {
            self.inode(number).synced_entries = self.list(number);
        }
        let inode = self.inode(number);
        inode.synced_bytes = inode.file.metadata().unwrap().len();
        inode.unsynced.clear();
    }

    /// Entries may go while it looks.
    fn list(&mut self, number: u64) -> Entries {
        let entries = fs::read_dir(self.inode(number).path())
            .into_iter()
            .flatten()
            .flatten();
        let open = |entry: fs::DirEntry| {
            Some((
                entry.file_name(),
                self.track(File::open(entry.path()).ok()?),
            ))
        };
        entries.filter_map(open).collect()
    }

    fn track(&mut self, file: File) -> u64 {
        let number = file.metadata().unwrap().ino();
        self.inodes.entry(number).or_insert(Inode {
            file,
            synced_bytes: 0,
            unsynced: Vec::new(),
            synced_entries: Entries::new(),
        });
        number
    }

    fn inode(&mut self, number: u64) -> &mut Inode {
        self.inodes.get_mut(&number).unwrap()
    }
}

#[test]
fn a_power_cut_keeps_what_was_synced_and_may_lose_anything_else() {
    let outcomes = (0..200).map(|seed| {
        let folder = tempfile::tempdir().unwrap();
        let path = |name| folder.path().join("node").join(name);
        let (mut disk, open) = (
            Disk::new(&path(".").components().collect::<PathBuf>()),
            |name| File::open(path(name)).unwrap(),
        );
        for name in ["synced", "removed"] {
            fs::write(path(name), name).unwrap();
            disk.sync(open(name));
        }
        fs::write(path("written"), "written").unwrap();
        disk.sync(open("."));
        fs::remove_file(path("removed")).unwrap();
        fs::write(path("unnamed"), "unnamed").unwrap();
        disk.sync(open("unnamed"));
        disk.cut_power(&mut Rng::with_seed(seed));
        let is_intact = |name| fs::read(path(name)).is_ok_and(|bytes| bytes == name.as_bytes());
        assert!(is_intact("synced") && path("written").exists());
        ["written", "removed", "unnamed"].map(is_intact)
    });
    assert_eq!(HashSet::<_>::from_iter(outcomes).len(), 8);
}
