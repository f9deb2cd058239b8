//! Text that must not be shown, and signatures made with a key.

use std::fmt;
use std::num::NonZeroU32;
use std::path::Path;
use std::str::FromStr;

use ring::{hmac, pbkdf2};
use subtle::ConstantTimeEq;

use crate::random::random;
use crate::read_text;
use crate::scram::{Hash, ITERATIONS, Verifier};

const MAX_BYTES: usize = 1024;
/// Whoever overhears a proof can try passwords against it, so each try is made slow.
const PEER_KEY_ITERATIONS: NonZeroU32 = NonZeroU32::new(100_000).unwrap();

/// A password, or the cluster's secret. It does not show in a log.
#[derive(Clone, PartialEq, Eq)]
pub struct Secret(String);

impl Secret {
    /// Sixteen bits of a slow hash: enough to notice that two nodes have different secrets, and too few to find one.
    pub fn fingerprint(&self) -> u16 {
        let salt = b"millrace fingerprint".into();
        let key = Verifier::derive(Hash::Sha256, self.0.as_bytes(), salt, ITERATIONS).stored_key;
        u16::from_be_bytes([key[0], key[1]])
    }

    /// The one line of a file.
    pub fn read(path: &Path) -> Result<Self, String> {
        let file = path.display();
        let text = read_text(path).map_err(|cause| format!("cannot read {file}: {cause}"))?;
        Self::from_line(&text).map_err(|fault| format!("in {file}, {fault}"))
    }

    /// A line, without what an editor puts around it.
    pub fn from_line(text: &str) -> Result<Self, String> {
        text.trim_matches(['\r', '\n']).parse()
    }

    /// The text.
    pub fn expose(&self) -> &str {
        &self.0
    }

    /// The key by which nodes that have this password know each other. It takes tens of milliseconds.
    pub(crate) fn peer_key(&self) -> [u8; 32] {
        let mut key = [0; 32];
        let algorithm = pbkdf2::PBKDF2_HMAC_SHA256;
        let salt = b"millrace peer";
        let password = self.0.as_bytes();
        pbkdf2::derive(algorithm, PEER_KEY_ITERATIONS, salt, password, &mut key);
        key
    }

    /// Refuses a secret that is too short, and so too easy to guess.
    pub fn at_least(self, characters: usize) -> Result<Self, String> {
        let fault = || format!("the secret is too short; give it at least {characters} characters");
        (self.0.chars().count() >= characters)
            .then_some(self)
            .ok_or_else(fault)
    }
}

impl FromStr for Secret {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let fault = match text.len() {
            0 => "is empty",
            _ if text.len() > MAX_BYTES => "is too long",
            _ if text.contains(char::is_control) => "has several lines, or a control character",
            // Nobody could tell whether the space was meant.
            _ if text.trim() != text => "begins or ends with a space",
            _ => return Ok(Self(text.into())),
        };
        Err(format!(
            "the secret {fault}; give one line of up to {MAX_BYTES} bytes"
        ))
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("(hidden)")
    }
}

/// A signature. Comparing two takes the same time wherever they differ.
#[derive(Clone, Copy)]
pub struct Tag(pub [u8; 32]);

impl Tag {
    /// A tag that nobody can guess.
    pub fn random() -> Self {
        Self(random())
    }
}

impl PartialEq for Tag {
    fn eq(&self, other: &Self) -> bool {
        self.0.ct_eq(&other.0).into()
    }
}

/// Signs with one key.
pub struct Signer(hmac::Key);

impl Signer {
    /// With a key that only this process has.
    pub fn random() -> Self {
        Self::new(&random::<32>())
    }

    /// With this key.
    pub fn new(key: &[u8]) -> Self {
        Self(hmac::Key::new(hmac::HMAC_SHA256, key))
    }

    /// Signs `parts`, and where each ends.
    pub fn sign(&self, parts: &[&[u8]]) -> Tag {
        let mut context = hmac::Context::with_key(&self.0);
        for part in parts {
            context.update(&(part.len() as u64).to_be_bytes());
            context.update(part);
        }
        let tag = context.sign();
        Tag(tag.as_ref().try_into().expect("SHA-256 gives 32 bytes"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_is_the_same_however_it_was_saved_or_is_refused_without_being_shown() {
        for saved in [
            "open sesame",
            "open sesame\n",
            "open sesame\r\n\r\n",
            "\nopen sesame\n",
        ] {
            assert_eq!(Secret::from_line(saved).unwrap().expose(), "open sesame");
        }
        for (saved, words) in [
            ("\n", "empty"),
            ("sesame\nsesame", "several lines"),
            ("sesame \n", "a space"),
        ] {
            let fault = Secret::from_line(saved).unwrap_err();
            assert!(
                fault.contains(words) && !fault.contains("sesame"),
                "{fault}"
            );
        }
    }
}
