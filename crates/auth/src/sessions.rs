//! The console's logins. A browser keeps a session's token, so that it need not keep the password.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use millrace_cluster::User;
use millrace_security::Tag;
use parking_lot::Mutex;

const LIFE_MS: i64 = 12 * 3600 * 1000;
/// A session beyond this limit ends its user's oldest session.
const MAX_PER_USER: usize = 64;

struct Session {
    key: Tag,
    /// With the password that began the session.
    user: Arc<User>,
    until_ms: i64,
}

/// The sessions of this process, by user and oldest first.
#[derive(Default)]
pub struct Sessions(Mutex<HashMap<String, VecDeque<Session>>>);

/// A token's key and user.
fn parse(token: &str) -> Option<(Tag, &str)> {
    let (key, name) = token.split_once(':')?;
    let key = BASE64_URL_SAFE_NO_PAD.decode(key).ok()?;
    Some((Tag(key.try_into().ok()?), name))
}

impl Sessions {
    /// Begins a session, and returns its token.
    pub fn begin(&self, user: &Arc<User>, now_ms: i64) -> String {
        let mut all = self.0.lock();
        all.retain(|_, sessions| sessions.back().is_some_and(|it| it.until_ms > now_ms));
        let sessions = all.entry(user.name.clone()).or_default();
        let key = Tag::random();
        if sessions.len() == MAX_PER_USER {
            sessions.pop_front();
        }
        sessions.push_back(Session {
            key,
            user: user.clone(),
            until_ms: now_ms + LIFE_MS,
        });
        format!("{}:{}", BASE64_URL_SAFE_NO_PAD.encode(key.0), user.name)
    }

    /// Who began a session that has not ended.
    pub fn user(&self, token: &str, now_ms: i64) -> Option<Arc<User>> {
        let (key, name) = parse(token)?;
        let all = self.0.lock();
        let session = all.get(name)?.iter().find(|it| it.key == key)?;
        (session.until_ms > now_ms).then(|| session.user.clone())
    }

    /// Makes a token void.
    pub fn end(&self, token: &str) {
        if let Some((key, name)) = parse(token)
            && let Some(sessions) = self.0.lock().get_mut(name)
        {
            sessions.retain(|it| it.key != key);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_session_ends_after_twelve_hours_or_when_its_user_has_begun_too_many() {
        let [ann, bob] = ["ann", "bob"].map(|name| Arc::new(User::new(name.into(), "a password")));
        let sessions = Sessions::default();
        let (anns, bobs) = (sessions.begin(&ann, 0), sessions.begin(&bob, 0));
        assert!(sessions.user(&anns, LIFE_MS - 1).is_some());
        assert!(sessions.user(&anns, LIFE_MS).is_none());

        let later = Vec::from_iter((0..MAX_PER_USER).map(|_| sessions.begin(&ann, 1)));
        assert!(sessions.user(&anns, 1).is_none());
        assert!(later.iter().all(|token| sessions.user(token, 1).is_some()));
        assert!(sessions.user(&bobs, 1).is_some());
    }
}
