//! A node's settings for TLS and logins, and its refusal to be open to a network by accident.

use std::path::PathBuf;
use std::sync::Arc;

use millrace_broker::MIN_PASSWORD_CHARACTERS;
use millrace_cluster::{ADMIN, Logins};
use millrace_security::{Gate, Purpose, Secret, Tls, TlsFiles};

use crate::BadSetting;
use crate::listener::Entrance;
use crate::sources::Sources;

const MIN_SECRET_CHARACTERS: usize = 16;
const PURPOSES: [(&str, Purpose); 4] = [
    ("grpc", Purpose::Grpc),
    ("kafka", Purpose::Kafka),
    ("http", Purpose::Http),
    ("peer", Purpose::Peer),
];

/// How a client reaches a node as an administrator.
#[derive(Debug)]
pub struct AdminLogin {
    /// Whether the node's gRPC listener has TLS.
    pub has_tls: bool,
    /// The CA of its certificate, if the settings name one.
    pub ca: Option<PathBuf>,
    /// Who to log in as, if the node has logins.
    pub user: Option<&'static str>,
    /// The file that has the password.
    pub password_file: Option<PathBuf>,
}

impl AdminLogin {
    /// Reads only the settings that this needs.
    pub fn read(mut given: Sources) -> Result<Self, BadSetting> {
        Ok(Security::read(&mut given)?.admin_login())
    }
}

#[derive(Debug)]
pub struct Security {
    pub admin_password: Option<Secret>,
    admin_password_file: Option<PathBuf>,
    cluster_secret: Option<Secret>,
    cert: Option<PathBuf>,
    key: Option<PathBuf>,
    ca: Option<PathBuf>,
    listeners: Option<Vec<Purpose>>,
    allows_unauthenticated: bool,
    allows_unlocking: bool,
    pub allows_plain_passwords: bool,
}

impl Security {
    pub fn read(given: &mut Sources) -> Result<Self, BadSetting> {
        let password = |path: &str| {
            let password = Secret::read(path.as_ref())?.at_least(MIN_PASSWORD_CHARACTERS)?;
            Ok((password, PathBuf::from(path)))
        };
        let (admin_password, admin_password_file) =
            given.take("auth.admin.password.file", password)?.unzip();
        let secret = |path: &str| Secret::read(path.as_ref())?.at_least(MIN_SECRET_CHARACTERS);
        let file = |path: &str| Ok(PathBuf::from(path));
        Ok(Self {
            admin_password,
            admin_password_file,
            cluster_secret: given.take("cluster.secret.file", secret)?,
            cert: given.take("tls.cert.file", file)?,
            key: given.take("tls.key.file", file)?,
            ca: given.take("tls.ca.file", file)?,
            listeners: given.take("tls.listeners", purposes)?,
            allows_unauthenticated: given.switch("allow.unauthenticated", false)?,
            allows_unlocking: given.switch("allow.unlocking", false)?,
            allows_plain_passwords: given.switch("allow.plaintext.passwords", false)?,
        })
    }

    /// Refuses an incomplete set of TLS settings.
    pub fn check(&self) -> Result<(), BadSetting> {
        let fault = match (&self.cert, &self.key) {
            (None, None) if self.ca.is_none() && self.listeners.is_none() => return Ok(()),
            (None, _) | (_, None) => {
                "TLS needs both tls.cert.file and tls.key.file; make them with `millrace tls create`"
            }
            _ if self.encrypts(Purpose::Peer) && self.ca.is_none() => {
                "nodes need tls.ca.file to check each other's certificates; give it, or leave peer out of tls.listeners"
            }
            _ => return Ok(()),
        };
        Err(BadSetting(fault.into()))
    }

    pub fn logins(&self) -> Logins {
        match self.admin_password {
            Some(_) => Logins::On,
            None if self.allows_unlocking => Logins::Off,
            None => Logins::Unset,
        }
    }

    pub fn has_certificate(&self) -> bool {
        self.cert.is_some()
    }

    /// For Kafka, this holds for the listeners that are given no protocol of their own.
    pub fn encrypts(&self, purpose: Purpose) -> bool {
        let listeners = self.listeners.as_ref();
        self.has_certificate() && listeners.is_none_or(|listed| listed.contains(&purpose))
    }

    /// Reads the certificates, if there are any.
    pub fn load_tls(&self) -> Result<Option<Arc<Tls>>, BadSetting> {
        let pair = self.cert.clone().zip(self.key.clone());
        let files = pair.map(|(cert, key)| TlsFiles {
            cert,
            key,
            ca: self.ca.clone().filter(|_| self.encrypts(Purpose::Peer)),
            // With a cluster secret, peers need no certificate that is valid for client authentication.
            is_mutual: self.cluster_secret.is_none(),
        });
        files.map(Tls::load).transpose().map_err(BadSetting)
    }

    pub fn gate(&self, tls: Option<&Arc<Tls>>) -> Gate {
        Gate::new(
            tls.filter(|_| self.encrypts(Purpose::Peer)).cloned(),
            self.cluster_secret.clone(),
            self.admin_password.as_ref(),
        )
    }

    /// The handshake, TLS or none, that a client's connection goes through.
    pub fn entrance(&self, purpose: Purpose, tls: Option<&Arc<Tls>>) -> Entrance {
        let tls = tls.filter(|_| self.encrypts(purpose));
        tls.map_or(Entrance::Plain, |tls| Entrance::Tls(tls.clone(), purpose))
    }

    pub fn admin_login(&self) -> AdminLogin {
        let has_tls = self.encrypts(Purpose::Grpc);
        AdminLogin {
            has_tls,
            ca: self.ca.clone().filter(|_| has_tls),
            user: self.admin_password.as_ref().map(|_| ADMIN),
            password_file: self.admin_password_file.clone(),
        }
    }

    /// Refuses a listener beyond loopback that would let strangers in, or have passwords sent in the clear.
    pub fn check_exposed(
        &self,
        purpose: Purpose,
        flag: &str,
        address: &str,
    ) -> Result<(), BadSetting> {
        let is_encrypted = self.encrypts(purpose);
        let (danger, remedy, consent) = match purpose {
            Purpose::Peer
                if is_encrypted || self.cluster_secret.is_some() || self.allows_unauthenticated =>
            {
                return Ok(());
            }
            Purpose::Peer => (
                "anyone who reaches it could pass for a node",
                "cluster.secret.file or the tls.* files",
                "allow.unauthenticated",
            ),
            _ if self.admin_password.is_none() && self.allows_unauthenticated => return Ok(()),
            _ if self.admin_password.is_none() => (
                "anyone who reaches it could read and change everything",
                "auth.admin.password.file",
                "allow.unauthenticated",
            ),
            // SCRAM sends no password.
            Purpose::Kafka => return Ok(()),
            _ if is_encrypted || self.allows_plain_passwords => return Ok(()),
            _ => (
                "passwords would be sent to it in the clear",
                "the tls.* files",
                "allow.plaintext.passwords",
            ),
        };
        Err(BadSetting(format!(
            "{flag} {address} is not on loopback, and {danger}; set {remedy}, or on a network that you trust, {consent}=true"
        )))
    }

    /// Refuses a Kafka listener beyond loopback that has no logins, although the node has.
    pub fn check_anonymous(&self, address: &str) -> Result<(), BadSetting> {
        if self.admin_password.is_none() || self.allows_unauthenticated {
            return Ok(());
        }
        Err(BadSetting(format!(
            "--kafka-listen {address} is not on loopback, and anyone who reaches it would have the grants of ANONYMOUS and of *; give it a SASL protocol, or on a network that you trust, set allow.unauthenticated=true"
        )))
    }
}

fn purposes(text: &str) -> Result<Vec<Purpose>, String> {
    let advice = "choose among grpc, kafka, http and peer, and join them with commas";
    let purpose = |name: &str| {
        let name = name.trim();
        let known = PURPOSES.iter().find(|it| it.0.eq_ignore_ascii_case(name));
        known.map(|it| it.1).ok_or_else(|| advice.into())
    };
    text.trim_end_matches(',').split(',').map(purpose).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_listener_beyond_loopback_needs_a_lock_or_the_consent_that_the_refusal_names() {
        let secret = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&secret, "sixteen characters\n").unwrap();
        let path = secret.path().display();
        let login = format!("auth.admin.password.file={path}");
        let shared = format!("cluster.secret.file={path}");
        let open = "allow.unauthenticated=true";
        let clear = "allow.plaintext.passwords=true";
        let tls = "tls.cert.file=c";
        // What gRPC, Kafka, HTTP and peers each lack.
        for (settings, lacks) in [
            (&[][..], [open; 4]),
            (&[open], [""; 4]),
            (&[clear], [open; 4]),
            (&[tls], [open, open, open, ""]),
            (&[&shared], [open, open, open, ""]),
            (&[&login], [clear, "", clear, open]),
            (&[&login, open], [clear, "", clear, ""]),
            (&[&login, &shared, clear], [""; 4]),
            (&[&login, tls], [""; 4]),
            (
                &[&login, tls, "tls.listeners=GRPC, kafka"],
                ["", "", clear, open],
            ),
        ] {
            let mut sources = Sources::default();
            sources
                .add_assignments(&Vec::from_iter(settings.iter().map(|&it| it.into())))
                .unwrap();
            let security = Security::read(&mut sources).unwrap();
            let refusals = PURPOSES.map(|(_, it)| {
                security
                    .check_exposed(it, "", "")
                    .map_or_else(|it| it.0, |()| String::new())
            });
            assert_eq!(
                refusals.each_ref().map(|it| it.rsplit(' ').next().unwrap()),
                lacks,
                "{settings:?}"
            );
            let lacks_consent = settings.contains(&&*login) && !settings.contains(&open);
            assert_eq!(security.check_anonymous("").is_err(), lacks_consent);
        }
    }
}
