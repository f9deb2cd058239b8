//! The salt and the iteration count that SCRAM shows for a name that is no user's.
//!
//! Whoever makes a credential chooses both, and each tool has its habits. So a decoy looks like a credential that exists,
//! or a stranger could tell the users that another tool has made from names that are nobody's.

use std::collections::BTreeSet;
use std::iter;

use crate::scram::{ITERATIONS, SALT_BYTES};
use crate::{Hash, Signer, Verifier};

const BASE_36: &[u8; 36] = b"0123456789abcdefghijklmnopqrstuvwxyz";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum SaltKind {
    /// This many random bytes.
    Bytes(usize),
    /// A number of 130 bits in base 36, as Kafka's Java client makes.
    Java,
}

impl SaltKind {
    fn of(salt: &[u8]) -> Self {
        let is_digit = |it: &u8| it.is_ascii_digit() || it.is_ascii_lowercase();
        match (20..=26).contains(&salt.len()) && salt.iter().all(is_digit) {
            true => Self::Java,
            false => Self::Bytes(salt.len()),
        }
    }

    fn make(self, mut noise: impl Iterator<Item = u8>) -> Vec<u8> {
        if let Self::Bytes(length) = self {
            return noise.take(length).collect();
        }
        // The last digit is drawn by itself, since the others then fit 128 bits: 2^130 / 36 is 2^128 / 9.
        let mut salt = vec![BASE_36[(number(&mut noise) % 36) as usize]];
        let mut rest = number(&mut noise) % (u128::MAX / 9);
        while rest > 0 {
            salt.insert(0, BASE_36[(rest % 36) as usize]);
            rest /= 36;
        }
        salt
    }
}

fn number(noise: impl Iterator<Item = u8>) -> u128 {
    noise
        .take(16)
        .fold(0, |number, byte| number << 8 | u128::from(byte))
}

/// The iteration counts and the kinds of salt that some credentials have.
#[derive(Debug, Default)]
pub struct Decoys([BTreeSet<(u32, SaltKind)>; 2]);

impl Decoys {
    /// Decoys that look like these credentials, or like a new one.
    pub fn like<'a>(real: impl IntoIterator<Item = &'a Verifier>) -> Self {
        let mut looks = Self::default();
        for it in real {
            looks.0[it.hash as usize].insert((it.iterations, SaltKind::of(&it.salt)));
        }
        looks
    }

    /// A credential that no password fits. The same arguments give the same decoy.
    ///
    /// Each name ranks the looks in an order of its own. So a new look changes only the decoys that take it, as if
    /// those users had changed their passwords.
    pub fn make(&self, hash: Hash, name: &str, signer: &Signer) -> Verifier {
        let first = signer.sign(&[&[hash as u8], name.as_bytes()]);
        let noise = iter::successors(Some(first), |last| Some(signer.sign(&[b"more", &last.0])));
        let rank = |look: &(u32, SaltKind)| {
            let look = format!("{hash:?} {look:?}");
            signer.sign(&[look.as_bytes(), name.as_bytes()]).0
        };
        let own = (ITERATIONS, SaltKind::Bytes(SALT_BYTES));
        let looks = self.0[hash as usize].iter().copied().chain([own]);
        let (iterations, kind) = looks.min_by_key(rank).unwrap_or(own);
        Verifier {
            hash,
            salt: kind.make(noise.flat_map(|it| it.0)),
            iterations,
            stored_key: Vec::new(),
            server_key: Vec::new(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn decoys_look_like_each_kind_of_credential_that_exists_and_no_other() {
        let made = |hash, salt: &[u8], iterations| Verifier {
            salt: salt.into(),
            iterations,
            ..Decoys::default().make(hash, "", &Signer::new(b""))
        };
        let real = [
            made(Hash::Sha256, b"1fq0s9mdk3xk2zq7o4hlw8b5ta", 4096),
            made(Hash::Sha256, &[0xff; 64], 5000),
            made(Hash::Sha512, &[0xff; 16], 6000),
        ];
        let signer = Signer::new(b"a key");
        let decoy = |name: u32| Decoys::like(&real).make(Hash::Sha256, &name.to_string(), &signer);
        let looks = (0..100)
            .map(decoy)
            .map(|it| (it.iterations, SaltKind::of(&it.salt)));
        assert_eq!(
            BTreeSet::from_iter(looks),
            [
                (4096, SaltKind::Java),
                (5000, SaltKind::Bytes(64)),
                (8192, SaltKind::Bytes(32))
            ]
            .into()
        );
        assert!(decoy(1) == decoy(1) && decoy(1) != decoy(2));
        for name in (0..100).filter(|&name| decoy(name).iterations != 4096) {
            let earlier = Decoys::like(&real[1..]).make(Hash::Sha256, &name.to_string(), &signer);
            assert!(
                earlier == decoy(name),
                "a new look has changed the decoy of {name}"
            );
        }
    }
}
