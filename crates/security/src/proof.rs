//! How two nodes show each other that they hold a key, without sending it.
//!
//! | Step | From         | Bytes                                                                    |
//! | ---- | ------------ | ------------------------------------------------------------------------ |
//! | 1    | The caller   | The proof's greeting, and a nonce                                        |
//! | 2    | The answerer | A nonce                                                                  |
//! | 3    | The caller   | With each of its keys, a signature of the nonces and of a binding        |
//! | 4    | The answerer | Its own, with a key that matched. A stranger gets nothing to guess from  |
//!
//! A binding ties the proof to one connection, so that it cannot be relayed into another.

use std::io;

use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::random::random;
use crate::{Secret, Signer, Socket, Tag};

pub type Greeting = [u8; 8];
type Nonce = [u8; 32];

/// One way for nodes to prove themselves. Both ends must have one of its keys in common.
pub struct Proof {
    pub greeting: &'static Greeting,
    /// Without TLS, the proof is bound to the address that was called.
    pub binds_address: bool,
    keys: Vec<Signer>,
    mismatch: &'static str,
}

impl Proof {
    /// By the cluster's secret. Without one the key is empty, which only shows a caller that its certificate was taken.
    pub fn by_secret(secret: Option<&Secret>) -> Self {
        Self {
            greeting: b"PROVE/1\n",
            binds_address: false,
            keys: vec![Signer::new(secret.map_or("", Secret::expose).as_bytes())],
            mismatch: "it has another cluster secret",
        }
    }

    /// By a key made from admin's password, or by one that only members have. A missing key matches no other.
    pub fn by_password_or_membership(password: Option<&[u8]>, membership: Option<&[u8]>) -> Self {
        let signer = |key: Option<&[u8]>| key.map_or_else(Signer::random, Signer::new);
        Self {
            greeting: b"PROVE/2\n",
            binds_address: true,
            keys: vec![signer(password), signer(membership)],
            mismatch: "it has another password for admin or none, or it called another address",
        }
    }

    /// The caller's side.
    pub async fn call(&self, socket: &mut impl Socket, binding: &[u8]) -> io::Result<()> {
        let own: Nonce = random();
        say(socket, &[&self.greeting[..], &own].concat()).await?;
        let pairs = self.signatures(own, hear(socket).await?, binding);
        let offered = Vec::from_iter(pairs.iter().flat_map(|[caller, _]| caller.0));
        say(socket, &offered).await?;
        let answer = Tag(hear(socket).await?);
        let is_proven = pairs.iter().any(|[_, answerer]| *answerer == answer);
        is_proven
            .then_some(())
            .ok_or_else(|| io::Error::other(self.mismatch))
    }

    /// The answerer's side, once it has heard the greeting. The caller may have used any of `bindings`.
    pub async fn answer(&self, socket: &mut impl Socket, bindings: &[Vec<u8>]) -> io::Result<()> {
        let theirs = hear(socket).await?;
        let own = random();
        say(socket, &own).await?;
        let mut offered = Vec::new();
        for _ in &self.keys {
            offered.push(Tag(hear(socket).await?));
        }
        let mut pairs = bindings
            .iter()
            .flat_map(|it| self.signatures(theirs, own, it));
        let answer =
            pairs.find_map(|[caller, answerer]| offered.contains(&caller).then_some(answerer));
        let answer = answer.ok_or_else(|| io::Error::other(self.mismatch))?;
        say(socket, &answer.0).await
    }

    /// For each key, the caller's signature and the answerer's.
    fn signatures(&self, caller: Nonce, answerer: Nonce, binding: &[u8]) -> Vec<[Tag; 2]> {
        let pair = |key: &Signer| {
            ["caller", "answerer"]
                .map(|role| key.sign(&[role.as_bytes(), &caller, &answerer, binding]))
        };
        self.keys.iter().map(pair).collect()
    }
}

async fn say(socket: &mut impl Socket, bytes: &[u8]) -> io::Result<()> {
    socket.write_all(bytes).await?;
    socket.flush().await
}

pub async fn hear<const N: usize>(socket: &mut impl Socket) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    socket.read_exact(&mut bytes).await.map(|_| bytes)
}
