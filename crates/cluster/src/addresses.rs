//! Where this node looks for each of the others. A node that has moved may be at any of several addresses.

use std::collections::BTreeMap;

use millrace_record::NodeId;

use crate::wire::{Contact, Founding, Roster};

/// What this node knows of peer addresses, beside what the roster records.
pub struct Addresses {
    /// This node's `--peers`, which may be ahead of the roster or years behind it.
    given: BTreeMap<NodeId, String>,
    /// By incarnation: where a node said that it is, when it last called this one.
    announced: BTreeMap<String, String>,
    /// By incarnation: where a node answered, when it did not at the address in use.
    found: BTreeMap<String, String>,
}

impl Addresses {
    pub fn new(given: BTreeMap<NodeId, String>) -> Self {
        Self {
            given,
            announced: BTreeMap::new(),
            found: BTreeMap::new(),
        }
    }

    /// Every address at which a node may be. The first is the one in use.
    pub fn of(&self, node: u32, contact: &Contact, founding: &Founding) -> Vec<String> {
        let given = self.given.get(&NodeId(node));
        let is_founder = founding.incarnations.get(&node) == Some(&contact.incarnation);
        let sources = [
            self.found.get(&contact.incarnation),
            given.filter(|_| is_founder),
            Some(&contact.peer_address),
            self.announced.get(&contact.incarnation),
            given,
        ];
        let mut addresses = Vec::new();
        for address in sources.into_iter().flatten() {
            if !address.is_empty() && !addresses.contains(address) {
                addresses.push(address.clone());
            }
        }
        addresses
    }

    pub fn note_announced(&mut self, contact: Contact) {
        self.announced
            .insert(contact.incarnation, contact.peer_address);
    }

    pub fn note_found(&mut self, contact: Contact) {
        self.found.insert(contact.incarnation, contact.peer_address);
    }

    /// Forgets the nodes that have left.
    pub fn keep_only(&mut self, roster: &Roster) {
        for noted in [&mut self.announced, &mut self.found] {
            noted.retain(|incarnation, _| roster.lists(incarnation));
        }
    }
}
