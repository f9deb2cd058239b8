//! What is kept in place of a password, and the server's side of SCRAM (RFC 5802), which checks a proof against it.

use std::num::NonZeroU32;
use std::ops::RangeInclusive;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use ring::{digest, hmac, pbkdf2};
use subtle::ConstantTimeEq;

use crate::random::random;

pub(crate) const ITERATIONS: u32 = 8192;
/// What Kafka's clients take. The highest bounds the work of checking a password.
const ALLOWED_ITERATIONS: RangeInclusive<u32> = 4096..=16_384;
pub(crate) const SALT_BYTES: usize = 32;
const MAX_SALT_BYTES: usize = 256;

/// SCRAM's hash functions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hash {
    /// Of SCRAM-SHA-256.
    Sha256,
    /// Of SCRAM-SHA-512.
    Sha512,
}

impl Hash {
    fn algorithms(self) -> (hmac::Algorithm, pbkdf2::Algorithm) {
        match self {
            Self::Sha256 => (hmac::HMAC_SHA256, pbkdf2::PBKDF2_HMAC_SHA256),
            Self::Sha512 => (hmac::HMAC_SHA512, pbkdf2::PBKDF2_HMAC_SHA512),
        }
    }

    fn sign(self, key: &[u8], message: &str) -> Vec<u8> {
        let key = hmac::Key::new(self.algorithms().0, key);
        hmac::sign(&key, message.as_bytes()).as_ref().into()
    }

    fn digest(self, bytes: &[u8]) -> Vec<u8> {
        let algorithm = self.algorithms().0.digest_algorithm();
        digest::digest(algorithm, bytes).as_ref().into()
    }
}

/// Enough to check a password, and not enough to log in with.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the RFC defines them")]
pub struct Verifier {
    pub hash: Hash,
    pub salt: Vec<u8>,
    pub iterations: u32,
    pub stored_key: Vec<u8>,
    pub server_key: Vec<u8>,
}

impl Verifier {
    /// Derives a verifier with a new salt, which takes milliseconds.
    pub fn new(hash: Hash, password: &[u8]) -> Self {
        Self::derive(hash, password, random::<SALT_BYTES>().into(), ITERATIONS)
    }

    /// From a password that a client has salted itself, as Kafka's tools do. The error says what is wrong with it.
    pub fn from_salted(
        hash: Hash,
        salted: &[u8],
        salt: &[u8],
        iterations: u32,
    ) -> Result<Self, &'static str> {
        if !ALLOWED_ITERATIONS.contains(&iterations) {
            Err("a credential needs 4096 to 16384 iterations")
        } else if !(1..=MAX_SALT_BYTES).contains(&salt.len()) {
            Err("a salt has 1 to 256 bytes")
        } else if salted.len() != hash.digest(salted).len() {
            Err("the salted password must be as long as the mechanism's hash")
        } else {
            Ok(Self::with_keys(hash, salted, salt.into(), iterations))
        }
    }

    /// Whether the verifier was derived from `password`. The check takes milliseconds.
    pub fn fits(&self, password: &[u8]) -> bool {
        let other = Self::derive(self.hash, password, self.salt.clone(), self.iterations);
        other.stored_key.ct_eq(&self.stored_key).into()
    }

    pub(crate) fn derive(hash: Hash, password: &[u8], salt: Vec<u8>, iterations: u32) -> Self {
        let (signing, stretching) = hash.algorithms();
        let mut salted = vec![0; signing.digest_algorithm().output_len()];
        let rounds = NonZeroU32::new(iterations).unwrap_or(NonZeroU32::MIN);
        pbkdf2::derive(stretching, rounds, &salt, password, &mut salted);
        Self::with_keys(hash, &salted, salt, iterations)
    }

    fn with_keys(hash: Hash, salted: &[u8], salt: Vec<u8>, iterations: u32) -> Self {
        Self {
            stored_key: hash.digest(&hash.sign(salted, "Client Key")),
            server_key: hash.sign(salted, "Server Key"),
            hash,
            salt,
            iterations,
        }
    }
}

/// A client's first message.
pub struct Opening<'a> {
    /// The user that the client claims to be. No user has a name that would need escaping.
    pub user: &'a str,
    header: &'a str,
    bare: &'a str,
    nonce: &'a str,
}

impl<'a> Opening<'a> {
    /// `None` if it is malformed, needs channel binding, or would act for another user.
    pub fn parse(message: &'a [u8]) -> Option<Self> {
        let message = str::from_utf8(message).ok()?;
        let (binding, rest) = message.split_once(',')?;
        let (acts_for, bare) = rest.split_once(',')?;
        let mut fields = bare.split(',');
        let user = fields.next()?.strip_prefix("n=")?;
        let nonce = fields.next()?.strip_prefix("r=")?;
        let is_itself = acts_for.is_empty() || acts_for.strip_prefix("a=") == Some(user);
        let header = message.strip_suffix(bare)?;
        (matches!(binding, "n" | "y") && is_itself).then_some(Self {
            user,
            header,
            bare,
            nonce,
        })
    }

    /// Returns the state that checks the client's proof, and the server's first message.
    pub fn challenge(&self, verifier: Verifier) -> (Challenge, String) {
        self.challenge_with(verifier, &BASE64_STANDARD.encode(random::<24>()))
    }

    fn challenge_with(&self, verifier: Verifier, own_nonce: &str) -> (Challenge, String) {
        let nonce = format!("{}{own_nonce}", self.nonce);
        let salt = BASE64_STANDARD.encode(&verifier.salt);
        let message = format!("r={nonce},s={salt},i={}", verifier.iterations);
        let challenge = Challenge {
            binding: format!("c={}", BASE64_STANDARD.encode(self.header)),
            transcript: format!("{},{message}", self.bare),
            nonce,
            verifier,
        };
        (challenge, message)
    }
}

/// An exchange that waits for the client's proof.
pub struct Challenge {
    verifier: Verifier,
    binding: String,
    nonce: String,
    transcript: String,
}

impl Challenge {
    /// The server's last message, if the client's proves that it has the password.
    pub fn settle(self, message: &[u8]) -> Option<String> {
        let hash = self.verifier.hash;
        let stored_key = self.verifier.stored_key;
        let (unproved, proof) = str::from_utf8(message).ok()?.rsplit_once(",p=")?;
        let mut fields = unproved.split(',');
        // librdkafka before 2.6.1 puts its own nonce in front once more.
        let belongs = fields.next()? == self.binding
            && fields.next()?.strip_prefix("r=")?.ends_with(&self.nonce);
        let transcript = format!("{},{unproved}", self.transcript);
        let mask = hash.sign(&stored_key, &transcript);
        let proof = BASE64_STANDARD.decode(proof).ok();
        let proof = proof.filter(|proof| proof.len() == mask.len())?;
        let client_key = Vec::from_iter(proof.iter().zip(mask).map(|(a, b)| a ^ b));
        let is_proved = belongs && hash.digest(&client_key).ct_eq(&stored_key).into();
        let signature = is_proved.then(|| hash.sign(&self.verifier.server_key, &transcript))?;
        Some(format!("v={}", BASE64_STANDARD.encode(signature)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    // The figures are those of the example in RFC 7677.
    const FIRST: &str = "n,,n=user,r=rOprNGfwEbeRWgbNEkqO";
    const OWN_NONCE: &str = "%hvYDpWUa2RaTCAfuxFIlj)hNlF$k0";
    const LAST: &str = "c=biws,r=rOprNGfwEbeRWgbNEkqO%hvYDpWUa2RaTCAfuxFIlj)hNlF$k0,p=dHzbZapWIk4jUhN+Ute9ytag9zjfMHgsqmmiz7AndVQ=";

    fn verifier(password: &str) -> Verifier {
        let salt = BASE64_STANDARD.decode("W22ZaJ0SNY7soEsUEjb6gQ==").unwrap();
        Verifier::derive(Hash::Sha256, password.as_bytes(), salt, 4096)
    }

    fn decoy() -> Verifier {
        crate::Decoys::default().make(Hash::Sha256, "nobody", &crate::Signer::random())
    }

    fn exchange(verifier: &Verifier, own_nonce: &str, first: &[u8], last: &[u8]) -> Option<String> {
        Opening::parse(first)?
            .challenge_with(verifier.clone(), own_nonce)
            .0
            .settle(last)
    }

    #[test]
    fn a_proof_holds_only_for_its_password_and_its_exchange() {
        let run = |verifier, nonce| exchange(&verifier, nonce, FIRST.as_bytes(), LAST.as_bytes());
        assert_eq!(
            run(verifier("pencil"), OWN_NONCE).unwrap(),
            "v=6rriTRBi23WpRR/wtup+mMhUZUn/dB5nLTJRsjl95G4="
        );
        assert_eq!(run(verifier("pen"), OWN_NONCE), None);
        assert_eq!(run(verifier("pencil"), "replayed"), None);
        assert_eq!(run(decoy(), OWN_NONCE), None);
    }

    #[test]
    fn no_message_that_is_changed_or_cut_short_passes() {
        let verifier = verifier("pencil");
        let messages = [FIRST, LAST].map(|it| it.as_bytes().to_vec());
        for (which, at) in
            (0..2).flat_map(|which| (0..messages[which].len()).map(move |at| (which, at)))
        {
            for byte in [None, Some(0), Some(b','), Some(b'y'), Some(0xff)] {
                let mut spoiled = messages.clone();
                match byte {
                    Some(byte) => spoiled[which][at] = byte,
                    None => spoiled[which].truncate(at),
                }
                let passes = exchange(&verifier, OWN_NONCE, &spoiled[0], &spoiled[1]).is_some();
                assert_eq!(passes, spoiled == messages, "{which} {at} {byte:?}");
            }
        }
    }

    #[test]
    fn a_verifier_fits_its_password_alone_and_a_decoy_none() {
        let verifier = Verifier::new(Hash::Sha512, b"pencil");
        assert!(verifier.fits(b"pencil") && !verifier.fits(b"Pencil"));
        assert!(!decoy().fits(b""));
    }
}
