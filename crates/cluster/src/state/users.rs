//! What the commands about users and grants do.

use std::collections::BTreeSet;

use millrace_security::Hash;

use super::{Key, State};
use crate::wire::{Grants, MetadataRefusal, PutUser, SetCredential};
use crate::{Grant, User};

pub fn put_user(state: &mut State, put: PutUser) -> Result<(), MetadataRefusal> {
    let users = &mut state.rules.users;
    match users.contains_key(&put.name) {
        true if !put.replaces => return Err(MetadataRefusal::Exists),
        false if users.len() >= put.max_users as usize => return Err(MetadataRefusal::TooMany),
        _ => {}
    }
    state.changed.insert(Key::User(put.name.clone()));
    let user = User::from_record(put.name.clone(), put.record.unwrap_or_default());
    users.insert(put.name, user.into());
    Ok(())
}

pub fn set_credential(state: &mut State, set: SetCredential) -> Result<(), MetadataRefusal> {
    let hash = if set.is_sha512 {
        Hash::Sha512
    } else {
        Hash::Sha256
    };
    let users = &mut state.rules.users;
    let user = users.get(&set.name);
    match (user, &set.record) {
        (_, None) if user.and_then(|it| it.credential(hash)).is_none() => {
            return Err(MetadataRefusal::NotFound);
        }
        (None, _) if users.len() >= set.max_users as usize => return Err(MetadataRefusal::TooMany),
        _ => {}
    }
    let held = user.iter().flat_map(|it| &it.credentials);
    let kept = held.filter(|it| it.hash != hash);
    let new = set.record.map(|it| it.into_verifier(hash));
    let user = User {
        name: set.name.clone(),
        credentials: new.into_iter().chain(kept.cloned()).collect(),
    };
    match user.credentials.is_empty() {
        true => users.remove(&set.name),
        false => users.insert(set.name.clone(), user.into()),
    };
    state.changed.insert(Key::User(set.name));
    Ok(())
}

pub fn delete_user(state: &mut State, name: String) -> Result<(), MetadataRefusal> {
    let removed = state.rules.users.remove(&name);
    removed.ok_or(MetadataRefusal::NotFound)?;
    remove_grants(state, state.rules.grants_of(&name).cloned().collect())?;
    state.changed.insert(Key::User(name));
    Ok(())
}

pub fn add_grants(
    state: &mut State,
    Grants { grants, max_grants }: Grants,
) -> Result<(), MetadataRefusal> {
    let new = BTreeSet::from_iter(grants.into_iter().filter(|it| !state.rules.has(it)));
    if state.rules.grant_count() + new.len() > max_grants as usize {
        return Err(MetadataRefusal::TooMany);
    }
    for grant in new {
        state.rules.add(grant.clone());
        state.changed.insert(Key::Grant(grant));
    }
    Ok(())
}

pub fn remove_grants(state: &mut State, grants: Vec<Grant>) -> Result<(), MetadataRefusal> {
    if !grants.iter().all(|it| state.rules.has(it)) {
        return Err(MetadataRefusal::NotFound);
    }
    for grant in grants {
        state.rules.remove(&grant);
        state.changed.insert(Key::Grant(grant));
    }
    Ok(())
}
