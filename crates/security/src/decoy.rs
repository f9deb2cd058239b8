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

impl Verifier {
    /// One that no password fits, and that looks like one of `real` or a new one. The same arguments give the same decoy.
    pub fn decoy<'a>(
        hash: Hash,
        name: &str,
        signer: &Signer,
        real: impl IntoIterator<Item = &'a Self>,
    ) -> Self {
        let first = signer.sign(&[&[hash as u8], name.as_bytes()]);
        let noise = iter::successors(Some(first), |last| Some(signer.sign(&[b"more", &last.0])));
        let choice = signer.sign(&[b"look", &[hash as u8], name.as_bytes()]);
        let mut looks = BTreeSet::from([(ITERATIONS, SaltKind::Bytes(SALT_BYTES))]);
        for real in real.into_iter().filter(|it| it.hash == hash) {
            looks.insert((real.iterations, SaltKind::of(&real.salt)));
        }
        let looks = Vec::from_iter(looks);
        let (iterations, kind) =
            looks[(number(choice.0.into_iter()) % looks.len() as u128) as usize];
        Self {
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
        let made =
            |hash, salt: &[u8], rounds| Verifier::from_salted(hash, b"key", salt, rounds).unwrap();
        let real = [
            made(Hash::Sha256, b"1fq0s9mdk3xk2zq7o4hlw8b5ta", 4096),
            made(Hash::Sha256, &[0xff; 64], 5000),
            made(Hash::Sha512, &[0xff; 16], 6000),
        ];
        let signer = Signer::new(b"a key");
        let decoy = |name: u32| Verifier::decoy(Hash::Sha256, &name.to_string(), &signer, &real);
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
    }
}
