//! Damage to the files in a data folder.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use fastrand::Rng;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Rot {
    Flip,
    Truncate,
    Delete,
}

impl Rot {
    pub const ALL: [Self; 3] = [Self::Flip, Self::Truncate, Self::Delete];

    /// Damages a file, and returns the byte that it flipped or cut at. `None` if the file is gone or has nothing in it.
    pub fn strike(self, path: &Path, rng: &mut Rng) -> Option<u64> {
        let bytes = fs::read(path).ok()?;
        let end = bytes.iter().rposition(|&byte| byte != 0)? + 1;
        let (at, file) = (
            rng.usize(..end),
            File::options().write(true).open(path).ok()?,
        );
        let struck = match self {
            Self::Flip => file.write_all_at(&[bytes[at] ^ (1 << rng.u8(..8))], at as u64),
            Self::Truncate => file.set_len(at as u64),
            Self::Delete => fs::remove_file(path),
        };
        struck.ok().and(Some(at as u64))
    }
}

/// The files in a data folder that hold anything, by kind, each kind in order of name.
pub fn files_by_kind(dir: &Path) -> [(&'static str, Vec<PathBuf>); 6] {
    let list = |folder: &str, test: &dyn Fn(&str) -> bool| {
        let entries = fs::read_dir(dir.join(folder))
            .into_iter()
            .flatten()
            .flatten();
        let mut paths: Vec<_> = entries
            .filter(|it| test(it.file_name().to_str().unwrap()))
            .map(|it| it.path())
            .collect();
        paths.retain(|path| path.is_file());
        paths.sort();
        paths
    };
    let mut journal = list("journal", &|name| name.ends_with(".journal"));
    [
        (
            "identity",
            [
                list("", &|name| name == "identity"),
                list("checkpoints", &|name| name == "identity"),
            ]
            .concat(),
        ),
        ("checkpoints", list("checkpoints", &|name| name.len() == 1)),
        (
            "sled",
            [
                list("sled", &|_| true),
                list("", &|name| name == "sled.seal"),
            ]
            .concat(),
        ),
        ("last journal", Vec::from_iter(journal.pop())),
        ("older journal", journal),
        ("kept", list("journal", &|name| name.ends_with(".kept"))),
    ]
}

/// Flips a bit wherever `text` is in a folder's journal. It must be somewhere.
pub fn garble(dir: &Path, text: &str) {
    let mut flips = 0;
    for entry in fs::read_dir(dir.join("journal")).unwrap() {
        let path = entry.unwrap().path();
        // A running node may have removed it.
        let Ok((bytes, file)) =
            fs::read(&path).and_then(|it| Ok((it, File::options().write(true).open(&path)?)))
        else {
            continue;
        };
        for (at, _) in bytes
            .windows(text.len())
            .enumerate()
            .filter(|(_, it)| *it == text.as_bytes())
        {
            file.write_all_at(&[bytes[at] ^ 1], at as u64).unwrap();
            flips += 1;
        }
    }
    assert!(flips > 0, "{text:?} is not in {}", dir.display());
}
