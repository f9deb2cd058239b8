//! The bytes of the journal: files of writes, writes of frames. `docs/format.md` draws them.

use std::fmt;
use std::ops::DerefMut;
use std::path::{Path, PathBuf};

use bytes::{Buf, BufMut, Bytes};
use millrace_record::{Batch, BatchError};
use uuid::Uuid;

use crate::{EntryId, ReplicaId, SECTOR_BYTES, Vote, checksum};

pub const WRITE_HEADER_BYTES: usize = 32;
/// What a frame takes in the journal besides its head and its payload.
pub const FRAME_HEADER_BYTES: usize = 44;
const WRITE_MAGIC: [u8; 4] = *b"MRJW";
const ROLL_FLAG: u32 = 1 << 31;

/// Files from this number on hold frames that were copied forward. They are never replayed.
pub const FIRST_KEPT_FILE: u32 = 1 << 31;

/// A place in the journal.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Position {
    pub file: u32,
    pub offset: u32,
}

impl Position {
    pub fn start_of(file: u32) -> Self {
        Self { file, offset: 0 }
    }

    pub fn plus(mut self, bytes: usize) -> Self {
        self.offset += bytes as u32;
        self
    }

    /// Where the next write starts, after one of `bytes` that starts here.
    pub fn after_write(self, bytes: usize) -> Self {
        self.plus(bytes.next_multiple_of(SECTOR_BYTES))
    }

    pub fn path(self, dir: &Path) -> PathBuf {
        dir.join(match self.file.checked_sub(FIRST_KEPT_FILE) {
            Some(number) => format!("{number:010}.kept"),
            None => format!("{:010}.journal", self.file),
        })
    }
}

impl From<u64> for Position {
    fn from(packed: u64) -> Self {
        Self {
            file: (packed >> 32) as u32,
            offset: packed as u32,
        }
    }
}

impl From<Position> for u64 {
    fn from(position: Position) -> Self {
        u64::from(position.file) << 32 | u64::from(position.offset)
    }
}

impl fmt::Display for Position {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "byte {} of file {}", self.offset, self.file)
    }
}

/// Where a frame lies.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Location {
    pub(crate) position: Position,
    /// The frame's size in bytes.
    pub length: u32,
}

impl Location {
    /// The number of its file.
    pub fn file(self) -> u32 {
        self.position.file
    }

    /// Appends its twelve bytes.
    pub fn put(self, out: &mut impl BufMut) {
        out.put_u64_le(self.position.into());
        out.put_u32_le(self.length);
    }

    /// Takes its twelve bytes off the front.
    pub fn take(input: &mut impl Buf) -> Option<Self> {
        Some(Self {
            position: input.try_get_u64_le().ok()?.into(),
            length: input.try_get_u32_le().ok()?,
        })
    }
}

/// What a frame is. The numbers are on disk.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// A Raft entry.
    Entry = 1,
    /// A vote in `term` for the replica `index`.
    Vote = 2,
    /// A vote that is known to have won.
    WonVote = 3,
    /// The entries from `index` on are void.
    Truncation = 4,
    /// A committed batch from a peer, with base offset `index`.
    Copy = 5,
}

/// One item of the journal.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Frame {
    pub(crate) kind: Kind,
    pub(crate) replica: ReplicaId,
    /// An entry's index, or a copied batch's base offset.
    pub index: u64,
    /// The term in which it was first appended.
    pub term: u64,
    /// The small part, which says what to do.
    pub head: Bytes,
    /// The large part, which is never re-encoded.
    pub payload: Bytes,
}

impl Frame {
    /// A Raft entry.
    pub fn entry(replica: ReplicaId, id: EntryId, head: Bytes, payload: Bytes) -> Self {
        Self {
            head,
            payload,
            ..Self::bare(Kind::Entry, replica, id.index, id.term)
        }
    }

    /// A committed batch fetched from a peer. It lasts only if a checkpointed key points to it.
    pub fn copy(replica: ReplicaId, base_offset: u64, term: u64, payload: Bytes) -> Self {
        Self {
            payload,
            ..Self::bare(Kind::Copy, replica, base_offset, term)
        }
    }

    /// A vote, which replaces the last.
    pub fn vote(replica: ReplicaId, vote: Vote) -> Self {
        let kind = if vote.won { Kind::WonVote } else { Kind::Vote };
        Self::bare(kind, replica, vote.candidate, vote.term)
    }

    /// Voids the entries from `from_index` on.
    pub fn truncation(replica: ReplicaId, from_index: u64) -> Self {
        Self::bare(Kind::Truncation, replica, from_index, 0)
    }

    fn bare(kind: Kind, replica: ReplicaId, index: u64, term: u64) -> Self {
        Self {
            kind,
            replica,
            index,
            term,
            head: Bytes::new(),
            payload: Bytes::new(),
        }
    }

    /// The term and index of the Raft entry that the frame holds.
    pub fn id(&self) -> EntryId {
        let term = self.term;
        let index = self.index;
        EntryId { term, index }
    }

    /// The frame's size in the journal.
    pub fn size(&self) -> usize {
        FRAME_HEADER_BYTES + self.head.len() + self.payload.len()
    }

    /// Whether its payload is a batch that fails its own checksum. The frame's checksum holds over a batch that was
    /// damaged before it was stored.
    pub(crate) fn has_damaged_batch(&self) -> bool {
        let parsed = Batch::parse(self.payload.clone());
        matches!(parsed, Err(BatchError::Checksum { .. }))
    }

    /// Splits the frame at the front of `bytes`, without checking it.
    pub(crate) fn split(bytes: &Bytes) -> Option<Self> {
        let mut header = bytes.get(8..FRAME_HEADER_BYTES)?;
        use Kind::{Copy, Entry, Truncation, Vote, WonVote};
        let kinds = [Entry, Vote, WonVote, Truncation, Copy];
        let number = header.get_u32_le();
        let kind = kinds.into_iter().find(|&kind| kind as u32 == number)?;
        let payload_at = FRAME_HEADER_BYTES + header.get_u32_le() as usize;
        let end = payload_at + header.get_u32_le() as usize;
        (end <= bytes.len()).then(|| Self {
            kind,
            replica: ReplicaId(header.get_u64_le()),
            index: header.get_u64_le(),
            term: header.get_u64_le(),
            head: bytes.slice(FRAME_HEADER_BYTES..payload_at),
            payload: bytes.slice(payload_at..end),
        })
    }
}

/// What opens each write.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WriteHeader {
    /// The write's size with this header, without the padding.
    pub length: usize,
    /// The journal rolls: this file ends here, and the next file exists.
    pub rolls: bool,
    /// The end of the write before, which was synced before this one began.
    pub synced: Position,
    /// The last checkpoint that was synced before this one began.
    pub checkpoint: u64,
}

/// Ties checksums to a folder and a position, so that bytes which are stale, misplaced or made up by a producer never
/// pass for a header.
#[derive(Clone, Copy)]
pub struct Salt(pub Uuid);

impl Salt {
    pub fn checksum(self, position: u64, bytes: &[u8]) -> [u8; 4] {
        checksum(&[self.0.as_bytes(), &position.to_le_bytes(), bytes]).to_le_bytes()
    }

    /// Fills in the four bytes at `start` with the checksum of the rest of `out`.
    fn sign(self, position: Position, out: &mut [u8], start: usize) {
        let checksum = self.checksum(position.into(), &out[start + 4..]);
        out[start..start + 4].copy_from_slice(&checksum);
    }

    fn is_signed(self, position: Position, header: &[u8]) -> bool {
        header[..4] == self.checksum(position.into(), &header[4..])
    }

    pub fn put_write_header(
        self,
        position: Position,
        header: WriteHeader,
        out: &mut (impl BufMut + DerefMut<Target = [u8]>),
    ) {
        let start = out.len();
        out.put_u32_le(0);
        out.put_slice(&WRITE_MAGIC);
        out.put_u32_le(header.length as u32);
        out.put_u32_le(if header.rolls { ROLL_FLAG } else { 0 });
        out.put_u64_le(header.synced.into());
        out.put_u64_le(header.checkpoint);
        self.sign(position, out, start);
    }

    pub fn write_header(self, position: Position, bytes: &[u8]) -> Option<WriteHeader> {
        let header = bytes.get(..WRITE_HEADER_BYTES)?;
        let mut fields = &header[8..];
        (header[4..8] == WRITE_MAGIC && self.is_signed(position, header)).then(|| WriteHeader {
            length: fields.get_u32_le() as usize,
            rolls: fields.get_u32_le() == ROLL_FLAG,
            synced: fields.get_u64_le().into(),
            checkpoint: fields.get_u64_le(),
        })
    }

    pub fn put_frame(
        self,
        position: Position,
        frame: &Frame,
        out: &mut (impl BufMut + DerefMut<Target = [u8]>),
    ) {
        let start = out.len();
        out.put_u32_le(0);
        out.put_u32_le(checksum(&[&frame.head, &frame.payload]));
        out.put_u32_le(frame.kind as u32);
        out.put_u32_le(frame.head.len() as u32);
        out.put_u32_le(frame.payload.len() as u32);
        out.put_u64_le(frame.replica.0);
        out.put_u64_le(frame.index);
        out.put_u64_le(frame.term);
        self.sign(position, out, start);
        out.put_slice(&frame.head);
        out.put_slice(&frame.payload);
    }

    /// The size of the frame whose header is at the front of `bytes`, if that is intact.
    pub fn frame_size(self, position: Position, bytes: &[u8]) -> Option<usize> {
        let header = bytes.get(..FRAME_HEADER_BYTES)?;
        let mut lengths = &header[12..];
        self.is_signed(position, header).then(|| {
            FRAME_HEADER_BYTES + lengths.get_u32_le() as usize + lengths.get_u32_le() as usize
        })
    }

    /// The frame at the front of `bytes` if its header is intact, and whether its body is.
    pub fn inspect(self, position: Position, bytes: &Bytes) -> Option<(Frame, bool)> {
        self.frame_size(position, bytes)?;
        let frame = Frame::split(bytes)?;
        let is_whole = bytes[4..8] == checksum(&[&frame.head, &frame.payload]).to_le_bytes();
        Some((frame, is_whole))
    }

    /// The frame at the front of `bytes`, if both its checksums hold.
    pub fn frame(self, position: Position, bytes: &Bytes) -> Option<Frame> {
        let (frame, is_whole) = self.inspect(position, bytes)?;
        is_whole.then_some(frame)
    }
}
