//! What the commands about users and grants do.

use std::collections::BTreeSet;

use millrace_security::Hash;

use super::{Key, State};
use crate::wire::{Grants, PutUser, Refusal, SetCredential};
use crate::{Grant, User};

impl State {
    pub(super) fn put_user(
        &mut self,
        PutUser {
            name,
            record,
            replaces,
            max_users,
        }: PutUser,
    ) -> Result<(), Refusal> {
        let users = &mut self.rules.users;
        match users.contains_key(&name) {
            true if !replaces => return Err(Refusal::Exists),
            false if users.len() >= max_users as usize => return Err(Refusal::TooMany),
            _ => {}
        }
        self.changed.insert(Key::User(name.clone()));
        users.insert(
            name.clone(),
            User::from_record(name, record.unwrap_or_default()).into(),
        );
        Ok(())
    }

    pub(super) fn set_credential(&mut self, set: SetCredential) -> Result<(), Refusal> {
        let hash = if set.is_sha512 {
            Hash::Sha512
        } else {
            Hash::Sha256
        };
        let users = &mut self.rules.users;
        let user = users.get(&set.name);
        match (user, &set.record) {
            (_, None) if user.and_then(|it| it.credential(hash)).is_none() => {
                return Err(Refusal::NotFound);
            }
            (None, _) if users.len() >= set.max_users as usize => return Err(Refusal::TooMany),
            _ => {}
        }
        let kept = user
            .iter()
            .flat_map(|it| &it.credentials)
            .filter(|it| it.hash != hash);
        let new = set.record.map(|it| it.into_verifier(hash));
        let user = User {
            name: set.name.clone(),
            credentials: new.into_iter().chain(kept.cloned()).collect(),
        };
        match user.credentials.is_empty() {
            true => users.remove(&set.name),
            false => users.insert(set.name.clone(), user.into()),
        };
        self.changed.insert(Key::User(set.name));
        Ok(())
    }

    pub(super) fn delete_user(&mut self, name: String) -> Result<(), Refusal> {
        self.rules.users.remove(&name).ok_or(Refusal::NotFound)?;
        self.remove_grants(self.rules.grants_of(&name).cloned().collect())?;
        self.changed.insert(Key::User(name));
        Ok(())
    }

    pub(super) fn add_grants(
        &mut self,
        Grants { grants, max_grants }: Grants,
    ) -> Result<(), Refusal> {
        let new = BTreeSet::from_iter(grants.into_iter().filter(|it| !self.rules.has(it)));
        if self.rules.grant_count() + new.len() > max_grants as usize {
            return Err(Refusal::TooMany);
        }
        for grant in new {
            self.rules.add(grant.clone());
            self.changed.insert(Key::Grant(grant));
        }
        Ok(())
    }

    pub(super) fn remove_grants(&mut self, grants: Vec<Grant>) -> Result<(), Refusal> {
        if !grants.iter().all(|it| self.rules.has(it)) {
            return Err(Refusal::NotFound);
        }
        for grant in grants {
            self.rules.remove(&grant);
            self.changed.insert(Key::Grant(grant));
        }
        Ok(())
    }

    /// Whether the keys that have changed include a user or a grant.
    pub fn have_rules_changed(&self) -> bool {
        self.changed
            .iter()
            .any(|key| matches!(key, Key::User(_) | Key::Grant(_)))
    }
}
