//! The least that any replicated log must do with a byte: three copies over TCP, three synced writes, one delivery.
//!
//! There are no records, checksums, indexes or elections. Like Millrace's journal, each process syncs once for all that
//! is waiting, and writes from huge pages past the page cache where it can. Each sends a third of the chunks on, as a
//! leader of a third of the partitions would.

use std::fs::File;
use std::io::{self, IoSlice, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::thread::{self, ScopedJoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use bytes::BytesMut;
use millrace_store::direct_buffer;

const PROCESSES: usize = 3;
const CHUNK_BYTES: usize = 1 << 20;
/// How many chunks a process holds at most, between its socket, its disk and its reader.
const CHUNKS_HELD: usize = 16;

/// The options of a benchmark that runs the relay, whose processes are that same program.
#[derive(clap::Args)]
#[group(skip)]
pub struct Role {
    /// Let the relay write through the page cache, which Millrace's journal bypasses
    #[arg(long)]
    pub buffered: bool,
    #[arg(long, hide = true, requires = "relay_file")]
    relay_index: Option<usize>,
    #[arg(long, hide = true)]
    relay_file: Option<PathBuf>,
}

impl Role {
    /// Runs as one of the three processes, if it has been started as one.
    pub fn play(&self) -> Option<Result<()>> {
        Some(serve(
            self.relay_index?,
            self.relay_file.as_ref()?,
            self.buffered,
        ))
    }
}

/// Relays random bytes for `duration`, and returns the megabytes per second that were synced and delivered.
pub fn measure(parent: &Path, duration: Duration, buffered: bool) -> Result<f64> {
    let dir = tempfile::tempdir_in(parent)?;
    let mut processes = (0..PROCESSES)
        .map(|index| Process::start(index, dir.path(), buffered))
        .collect::<Result<Vec<_>>>()?;
    let mut chunk = vec![0; CHUNK_BYTES];
    fastrand::fill(&mut chunk);

    let started = Instant::now();
    let (sent, delivered) = thread::scope(|scope| {
        let readers: Vec<_> = processes
            .iter()
            .map(|process| scope.spawn(|| count_delivered(&process.socket)))
            .collect();
        let sent = send_until(started + duration, &chunk, &processes);
        for process in &processes {
            // This fails only if the process has died, which its exit status tells below.
            let _ = process.socket.shutdown(Shutdown::Write);
        }
        (sent, readers.into_iter().map(join).sum::<io::Result<u64>>())
    });
    let elapsed = started.elapsed();

    for process in &mut processes {
        let status = process.child.wait()?;
        ensure!(status.success(), "a relay process ended with {status}");
    }
    let (sent, delivered) = (sent?, delivered?);
    ensure!(
        sent == delivered,
        "the relay was sent {sent} bytes and delivered {delivered}"
    );
    for process in &processes {
        let stored = process.file.metadata()?.len();
        ensure!(
            sent == stored,
            "the relay was sent {sent} bytes and stored {stored}"
        );
    }
    Ok(sent as f64 / 1e6 / elapsed.as_secs_f64())
}

fn send_until(deadline: Instant, chunk: &[u8], processes: &[Process]) -> io::Result<u64> {
    let mut sent = 0;
    while Instant::now() < deadline {
        for process in processes {
            (&process.socket).write_all(chunk)?;
        }
        sent += chunk.len() as u64;
    }
    Ok(sent)
}

fn count_delivered(socket: &TcpStream) -> io::Result<u64> {
    let mut reader = io::BufReader::with_capacity(CHUNK_BYTES, socket);
    io::copy(&mut reader, &mut io::sink())
}

/// One of the three. It has a loopback connection as its standard input, so it ends when this process does.
struct Process {
    child: Child,
    socket: TcpStream,
    file: PathBuf,
}

impl Process {
    fn start(index: usize, dir: &Path, buffered: bool) -> Result<Self> {
        let listener = TcpListener::bind("127.0.0.1:0")?;
        let socket = TcpStream::connect(listener.local_addr()?)?;
        socket.set_nodelay(true)?;
        let (far_end, _) = listener.accept()?;
        let file = dir.join(format!("relay-{index}"));
        let child = Command::new(std::env::current_exe()?)
            .args(["--relay-index", &index.to_string(), "--relay-file"])
            .arg(&file)
            .args(buffered.then_some("--buffered"))
            .stdin(OwnedFd::from(far_end))
            .spawn()
            .context("cannot start a relay process")?;
        Ok(Self {
            child,
            socket,
            file,
        })
    }
}

/// Runs one of the three processes, until the connection on its standard input is closed.
fn serve(index: usize, path: &Path, buffered: bool) -> Result<()> {
    let socket = TcpStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    socket.set_nodelay(true)?;
    let file = File::create(path).with_context(|| format!("cannot create {}", path.display()))?;
    if !buffered {
        bypass_page_cache(&file)?;
    }
    let (to_reuse, empty) = sync_channel(CHUNKS_HELD);
    let (to_store, received) = sync_channel(CHUNKS_HELD);
    let (to_deliver, synced) = sync_channel(CHUNKS_HELD);
    let mut memory = direct_buffer(CHUNKS_HELD * CHUNK_BYTES);
    memory.resize(CHUNKS_HELD * CHUNK_BYTES, 0);
    for _ in 0..CHUNKS_HELD {
        to_reuse.send(memory.split_to(CHUNK_BYTES))?;
    }
    thread::scope(|scope| {
        let storing = scope.spawn(|| store(&file, received, to_deliver));
        let delivering = scope.spawn(|| deliver(index, &socket, synced, to_reuse));
        let receiving = receive(&socket, empty, to_store);
        join(storing).with_context(|| format!("cannot write {}", path.display()))?;
        join(delivering).and(receiving)
    })
}

fn receive(
    mut socket: &TcpStream,
    empty: Receiver<BytesMut>,
    to_store: SyncSender<BytesMut>,
) -> Result<()> {
    for mut chunk in empty {
        match socket.read_exact(&mut chunk) {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => break,
            read => read?,
        }
        to_store.send(chunk)?;
    }
    Ok(())
}

fn store(
    mut file: &File,
    received: Receiver<BytesMut>,
    to_deliver: SyncSender<BytesMut>,
) -> Result<()> {
    while let Ok(first) = received.recv() {
        // Half are left to the other threads, so that the network is busy while the disk is.
        let waiting = received.try_iter().take(CHUNKS_HELD / 2 - 1);
        let chunks: Vec<_> = std::iter::once(first).chain(waiting).collect();
        let mut slices: Vec<_> = chunks.iter().map(|chunk| IoSlice::new(chunk)).collect();
        let mut unwritten = &mut slices[..];
        while !unwritten.is_empty() {
            let written = file.write_vectored(unwritten)?;
            IoSlice::advance_slices(&mut unwritten, written);
        }
        file.sync_data()?;
        chunks
            .into_iter()
            .try_for_each(|chunk| to_deliver.send(chunk))?;
    }
    Ok(())
}

fn deliver(
    index: usize,
    mut socket: &TcpStream,
    synced: Receiver<BytesMut>,
    to_reuse: SyncSender<BytesMut>,
) -> Result<()> {
    for (number, chunk) in synced.into_iter().enumerate() {
        if number % PROCESSES == index {
            socket.write_all(&chunk)?;
        }
        // Nothing takes chunks back once the input has ended.
        let _ = to_reuse.send(chunk);
    }
    Ok(())
}

#[cfg(target_os = "linux")]
fn bypass_page_cache(file: &File) -> io::Result<()> {
    match rustix::fs::fcntl_setfl(file, rustix::fs::OFlags::DIRECT) {
        // The journal also does without, on a file system that lacks it.
        Ok(()) | Err(rustix::io::Errno::INVAL) => Ok(()),
        Err(error) => Err(error.into()),
    }
}

#[cfg(not(target_os = "linux"))]
fn bypass_page_cache(_: &File) -> io::Result<()> {
    Ok(())
}

fn join<T>(thread: ScopedJoinHandle<'_, T>) -> T {
    thread
        .join()
        .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}
