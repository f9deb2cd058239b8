//! The links between nodes. Bytes on a cut link wait, as TCP would keep them, and arrive late when it is repaired.

use std::collections::{BTreeMap, HashMap};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::JoinSet;

use crate::harness::{Listener, Ports};

/// From one node to another.
pub type Direction = (u32, u32);
/// How long each direction that is not sound holds bytes back, or `None` if it is cut.
pub type Troubles = BTreeMap<Direction, Option<Duration>>;

/// How bytes change on a link, as in a faulty network card that TCP's checksum misses.
#[derive(Clone, Copy, Debug)]
pub enum Tampering {
    /// The next time that the first text passes, the second arrives in its place. They are equally long.
    Replace(&'static str, &'static str),
    /// One bit is flipped in one of so many reads from the socket.
    FlipBits(u32),
}

/// Changes bytes on the links.
#[derive(Default)]
pub struct Tamperer {
    pub plans: BTreeMap<Direction, Tampering>,
    /// How many changes it has made.
    pub changes: u64,
}

impl Tamperer {
    fn pass(&mut self, direction: Direction, bytes: &mut [u8]) -> Option<()> {
        match *self.plans.get(&direction)? {
            Tampering::Replace(sent, arriving) => {
                let at = (bytes.windows(sent.len())).position(|text| text == sent.as_bytes())?;
                bytes[at..at + sent.len()].copy_from_slice(arriving.as_bytes());
                self.plans.remove(&direction);
            }
            Tampering::FlipBits(one_in) if fastrand::u32(..one_in) == 0 => {
                bytes[fastrand::usize(..bytes.len())] ^= 1 << fastrand::u8(..8);
            }
            Tampering::FlipBits(_) => return None,
        }
        self.changes += 1;
        Some(())
    }
}

#[derive(Default)]
pub struct Network {
    pub troubles: watch::Sender<Troubles>,
    pub tamperer: Arc<Mutex<Tamperer>>,
    links: JoinSet<()>,
}

impl Network {
    /// Opens links from one node to others, and returns the port to use in place of each of theirs.
    pub async fn connect(
        &mut self,
        ports: &Ports,
        from: u32,
        others: impl Iterator<Item = u32>,
    ) -> HashMap<u16, u16> {
        let mut routes = HashMap::new();
        for to in others {
            let (entrance, exit) = (
                TcpListener::bind("127.0.0.1:0").await.unwrap(),
                ports.address(to, Listener::Peer),
            );
            routes.insert(exit.port(), entrance.local_addr().unwrap().port());
            let (troubles, tamperer) = (self.troubles.subscribe(), self.tamperer.clone());
            self.links.spawn(async move {
                let mut connections = JoinSet::new();
                loop {
                    let caller = entrance.accept().await.unwrap().0;
                    connections.spawn(relay(
                        caller,
                        exit,
                        (from, to),
                        troubles.clone(),
                        tamperer.clone(),
                    ));
                    while connections.try_join_next().is_some() {}
                }
            });
        }
        routes
    }
}

async fn relay(
    caller: TcpStream,
    exit: SocketAddr,
    (from, to): Direction,
    mut troubles: watch::Receiver<Troubles>,
    tamperer: Arc<Mutex<Tamperer>>,
) -> Option<()> {
    cross((from, to), &mut troubles).await?;
    let called = TcpStream::connect(exit).await.ok()?;
    caller
        .set_nodelay(true)
        .and(called.set_nodelay(true))
        .ok()?;
    let (caller, called) = (caller.into_split(), called.into_split());
    tokio::select! {
        ended = carry(caller.0, called.1, (from, to), troubles.clone(), &tamperer) => ended,
        ended = carry(called.0, caller.1, (to, from), troubles, &tamperer) => ended,
    }
}

/// The end of the stream is held back like any bytes.
async fn carry(
    mut source: OwnedReadHalf,
    mut sink: OwnedWriteHalf,
    direction: Direction,
    mut troubles: watch::Receiver<Troubles>,
    tamperer: &Mutex<Tamperer>,
) -> Option<()> {
    let mut bytes = vec![0; 64 << 10];
    loop {
        let length = source.read(&mut bytes).await.unwrap_or(0);
        cross(direction, &mut troubles)
            .await
            .filter(|()| length > 0)?;
        tamperer.lock().pass(direction, &mut bytes[..length]);
        sink.write_all(&bytes[..length]).await.ok()?;
    }
}

async fn cross(direction: Direction, troubles: &mut watch::Receiver<Troubles>) -> Option<()> {
    let uncut = troubles.wait_for(|all| all.get(&direction) != Some(&None));
    let delay = uncut.await.ok()?.get(&direction).copied().flatten();
    if let Some(delay) = delay {
        tokio::time::sleep(delay).await;
    }
    Some(())
}
