//! How a caller comes to be a user: by a password, by SCRAM, or by the token of a session.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use millrace_budget::Caller;
use millrace_cluster::{ADMIN, Freshness, MetadataClient, User, Users};
use millrace_error::{Error, ErrorKind};
use millrace_metrics::METRICS;
use millrace_record::now_ms;
use millrace_security::{Challenge, Decoys, Hash, Opening, Secret, Signer, Tag, Verifier};
use parking_lot::Mutex;
use tokio::sync::{Semaphore, watch};
use tokio::task::spawn_blocking;

use crate::Principal;
use crate::principal::Identity;
use crate::sessions::Sessions;
use crate::throttle::LoginThrottle;

/// The shortest password.
pub const MIN_PASSWORD_CHARACTERS: usize = 8;
/// How long a client's connection may last without the login that it needs.
pub const LOGIN_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_REMEMBERED: usize = 20_000;

struct Logins {
    admin: Arc<User>,
    signer: Signer,
    /// A keyed hash of each user's password, once the password has passed the slow check.
    remembered: Mutex<HashMap<String, Tag>>,
    /// Decoys that resemble the users' credentials, and a watch on the users. Missing until the node joins its cluster.
    decoys: Mutex<Option<(watch::Receiver<()>, Decoys)>>,
    sessions: Sessions,
    throttle: LoginThrottle,
    /// Wrong passwords take one core at most.
    hashing: Arc<Semaphore>,
}

impl Logins {
    pub fn new(admin_password: &Secret) -> Self {
        Self {
            admin: User::new(ADMIN.into(), admin_password.expose()).into(),
            signer: Signer::random(),
            remembered: Mutex::default(),
            decoys: Mutex::default(),
            sessions: Sessions::default(),
            throttle: LoginThrottle::default(),
            hashing: Semaphore::new(1).into(),
        }
    }

    fn password_tag(&self, user: &User, password: &[u8]) -> Tag {
        // Not the salt, which a client may choose again for a new password.
        let key = user.credentials.first().map(|it| &it.stored_key[..]);
        self.signer
            .sign(&[b"password", key.unwrap_or_default(), password])
    }

    async fn fits(
        &self,
        name: &str,
        user: Option<&User>,
        verifier: Verifier,
        password: &[u8],
    ) -> bool {
        let tag = user.map(|user| self.password_tag(user, password));
        if tag.is_some() && self.remembered.lock().get(name) == tag.as_ref() {
            return true;
        }
        let password = password.to_vec();
        let turn = self.hashing.clone().acquire_owned().await;
        let check = move || (verifier.fits(&password), turn).0;
        let fits = spawn_blocking(check).await.unwrap_or(false);
        if let Some(tag) = tag.filter(|_| fits) {
            let mut remembered = self.remembered.lock();
            if remembered.len() >= MAX_REMEMBERED {
                remembered.clear();
            }
            remembered.insert(name.into(), tag);
        }
        fits
    }
}

fn refusal(message: &str) -> Error {
    Error::new(ErrorKind::Unauthenticated, message)
}

fn wrong_password() -> Error {
    METRICS.failed_logins.inc();
    refusal("the user or the password is wrong; check both")
}

/// Logs callers in.
pub struct Authenticator {
    metadata: Arc<MetadataClient>,
    users: Arc<Users>,
    /// Missing if nobody has to log in.
    logins: Option<Logins>,
}

impl Authenticator {
    /// Without a password for the user `admin` nobody has to log in, and everybody may do everything.
    pub fn new(
        metadata: Arc<MetadataClient>,
        users: Arc<Users>,
        admin_password: Option<&Secret>,
    ) -> Self {
        let logins = admin_password.map(Logins::new);
        Self {
            metadata,
            users,
            logins,
        }
    }

    /// What a caller has before it logs in.
    pub fn stranger(&self, caller: &Caller) -> Principal {
        match self.logins {
            Some(_) => self.principal(caller, Identity::Nobody),
            None => self.principal(caller, Identity::Anyone),
        }
    }

    /// A caller on a listener without logins. If the node has logins, that caller gets the grants of `ANONYMOUS`.
    pub async fn anonymous(&self, caller: &Caller) -> Result<Principal, Error> {
        if !self.needs_login() {
            return Ok(self.stranger(caller));
        }
        self.catch_up_on_rules().await?;
        Ok(self.principal(caller, Identity::Anonymous))
    }

    /// Whether callers have to log in.
    pub fn needs_login(&self) -> bool {
        self.logins.is_some()
    }

    /// Logs in by an `authorization` header that has `Basic` and a password.
    pub async fn log_in_by_header(
        &self,
        caller: &Caller,
        header: Option<&[u8]>,
    ) -> Result<Principal, Error> {
        let Some(header) = header.filter(|_| self.needs_login()) else {
            let stranger = self.stranger(caller);
            return stranger.require_login().map(|()| stranger);
        };
        let message =
            "the authorization header is malformed; send `Basic` and then USER:PASSWORD in base64";
        let malformed = || refusal(message);
        let header = str::from_utf8(header).map_err(|_| malformed())?;
        let (scheme, token) = header.split_once(' ').ok_or_else(malformed)?;
        let is_basic = scheme.eq_ignore_ascii_case("basic");
        let pair = BASE64_STANDARD.decode(token).ok().filter(|_| is_basic);
        let pair = String::from_utf8(pair.ok_or_else(malformed)?).map_err(|_| malformed())?;
        let (name, password) = pair.split_once(':').ok_or_else(malformed)?;
        self.log_in(caller, name, password.as_bytes()).await
    }

    /// Logs in by a password. A failure is answered late, and delays the address's next attempt at the same user.
    pub async fn log_in(
        &self,
        caller: &Caller,
        name: &str,
        password: &[u8],
    ) -> Result<Principal, Error> {
        let Some(logins) = &self.logins else {
            return Ok(self.stranger(caller));
        };
        let user = self.find_user(logins, name).await?;
        let tag = user.as_ref().map(|it| logins.password_tag(it, password));
        // A connection that has logged in is not held up by a neighbour's mistakes.
        if tag.is_none() || *caller.proof.lock() != tag {
            // A proof that stayed would let the connection test guesses without being throttled.
            *caller.proof.lock() = None;
            let check = async {
                let newest = user.as_ref().and_then(|it| it.credentials.first().cloned());
                let verifier = newest.unwrap_or_else(|| self.decoy(logins, name, Hash::Sha256));
                let fits = logins.fits(name, user.as_deref(), verifier, password);
                fits.await.then_some(())
            };
            let attempt = logins.throttle.attempt(caller.address, name, check);
            attempt.await?.ok_or_else(wrong_password)?;
            *caller.proof.lock() = tag;
            caller.has_logged_in.store(true, Relaxed);
        }
        user.map(|user| self.admit_user(caller, user))
            .ok_or_else(wrong_password)
    }

    /// Takes a client's first SCRAM message. Returns the exchange, and the answer.
    pub async fn begin_scram(&self, hash: Hash, message: &[u8]) -> Result<(Scram, String), Error> {
        let opening = Opening::parse(message).zip(self.logins.as_ref());
        let (opening, logins) =
            opening.ok_or_else(|| refusal("that is not how SCRAM begins; check sasl.mechanism"))?;
        let user = self.find_user(logins, opening.user).await?;
        // A real user gets a decoy too, or the response time would reveal which names exist.
        let decoy = self.decoy(logins, opening.user, hash);
        let credential = user.as_ref().and_then(|it| it.credential(hash).cloned());
        let (challenge, answer) = opening.challenge(credential.unwrap_or(decoy));
        let name = opening.user.into();
        let scram = Scram {
            name,
            user,
            challenge,
        };
        Ok((scram, answer))
    }

    /// Takes the client's last SCRAM message, and returns the login and the answer. Failures are throttled.
    pub async fn finish_scram(
        &self,
        scram: Scram,
        caller: &Caller,
        message: &[u8],
    ) -> Result<(Principal, String), Error> {
        let throttle = &self.logins.as_ref().ok_or_else(wrong_password)?.throttle;
        let proof = async { scram.challenge.settle(message) };
        let settled = throttle.attempt(caller.address, &scram.name, proof).await?;
        let (answer, user) = settled.zip(scram.user).ok_or_else(wrong_password)?;
        Ok((self.admit_user(caller, user), answer))
    }

    /// Logs in by a [session token](Self::begin_session). Use the principal for one short call only, because a
    /// principal does not notice when its session ends.
    pub fn resume_session(&self, caller: &Caller, token: &str) -> Result<Principal, Error> {
        let Some(logins) = &self.logins else {
            return Ok(self.stranger(caller));
        };
        let user = logins.sessions.user(token, now_ms());
        let user = user.ok_or_else(|| refusal("the login has ended; log in again"))?;
        let principal = self.admit_user(caller, user);
        principal.require_login().map(|()| principal)
    }

    /// A node that has just started or was cut off first learns of what it missed, if there is a leader to ask.
    async fn catch_up_on_rules(&self) -> Result<(), Error> {
        self.metadata.catalog(Freshness::Trusted).await.map(drop)
    }

    async fn find_user(&self, logins: &Logins, name: &str) -> Result<Option<Arc<User>>, Error> {
        if name == ADMIN {
            return Ok(Some(logins.admin.clone()));
        }
        self.catch_up_on_rules().await?;
        Ok(self.users.user(name))
    }

    /// An unknown name gets a salt too, equal on every node, so that a stranger cannot tell which names are users.
    fn decoy(&self, logins: &Logins, name: &str, hash: Hash) -> Verifier {
        let signer = Signer::new(&self.users.common_key());
        let mut known = logins.decoys.lock();
        known.take_if(|(changes, _)| changes.has_changed().unwrap_or(true));
        if known.is_none() {
            let like_users = || self.users.with_rules(|it| Decoys::like(it.credentials()));
            *known = self.users.watch_rules().map(|it| (it, like_users()));
        }
        let none = Decoys::default();
        let decoys = known.as_ref().map_or(&none, |(_, decoys)| decoys);
        decoys.make(hash, name, &signer)
    }

    fn admit_user(&self, caller: &Caller, user: Arc<User>) -> Principal {
        match &*user.name {
            ADMIN => self.principal(caller, Identity::Admin),
            _ => self.principal(caller, Identity::User(user)),
        }
    }

    fn principal(&self, caller: &Caller, identity: Identity) -> Principal {
        Principal {
            users: self.users.clone(),
            identity,
            address: caller.address,
        }
    }

    /// A token that lets a browser log in to this process again for some hours.
    pub fn begin_session(&self, principal: &Principal) -> Option<String> {
        let logins = self.logins.as_ref()?;
        let user = match &principal.identity {
            Identity::Admin => &logins.admin,
            Identity::User(user) => user,
            Identity::Nobody | Identity::Anyone | Identity::Anonymous => return None,
        };
        Some(logins.sessions.begin(user, now_ms()))
    }

    /// Makes a session's token void.
    pub fn end_session(&self, token: &str) {
        if let Some(logins) = &self.logins {
            logins.sessions.end(token);
        }
    }
}

/// A SCRAM exchange that waits for the client's proof.
pub struct Scram {
    name: String,
    user: Option<Arc<User>>,
    challenge: Challenge,
}
