use super::Resource::{Cluster, Group, Topic, Transaction};
use super::Right::{Administer, Alter, Create, Delete, Describe, Read, Write};
use super::*;

/// A name that ends in `+` is a prefix.
fn grant(user: &str, right: Right, resource: Resource, name: &str) -> Grant {
    Grant {
        user: user.into(),
        resource: resource.into(),
        name: name.trim_end_matches('+').into(),
        prefix: name.ends_with('+'),
        right: right.into(),
        ..Grant::default()
    }
}

fn denial(user: &str, right: Right, resource: Resource, name: &str) -> Grant {
    Grant {
        deny: true,
        ..grant(user, right, resource, name)
    }
}

fn at(host: &str, grant: Grant) -> Grant {
    Grant {
        host: host.into(),
        ..grant
    }
}

fn ann_at(address: &str) -> Requester<'static> {
    Requester {
        user: "ann",
        address: address.parse().ok(),
    }
}

fn rules(grants: &[&Grant]) -> Rules {
    let mut rules = Rules::default();
    for &grant in grants {
        grant.check().unwrap();
        rules.add(grant.clone());
    }
    rules
}

#[test]
fn a_grant_allows_what_it_says_and_no_more() {
    for (held, needed, is_allowed) in [
        (("ann", Read, Topic, "log"), (Read, Topic, "log"), true),
        (("ann", Read, Topic, "log"), (Describe, Topic, "log"), true),
        (("ann", Read, Topic, "log"), (Write, Topic, "log"), false),
        (("ann", Read, Topic, "log"), (Read, Topic, "logs"), false),
        (("ann", Read, Topic, "log"), (Read, Topic, "*"), false),
        (("ann", Read, Topic, "log"), (Read, Group, "log"), false),
        (("bob", Read, Topic, "log"), (Read, Topic, "log"), false),
        (("*", Read, Topic, "log"), (Read, Topic, "log"), true),
        (("ann", Read, Topic, "*"), (Read, Topic, "log"), true),
        (("ann", Read, Topic, "*"), (Describe, Cluster, ""), false),
        (("ann", Read, Topic, "log+"), (Read, Topic, "log"), true),
        (("ann", Read, Topic, "log+"), (Read, Topic, "logs"), true),
        (("ann", Read, Topic, "log+"), (Read, Topic, "lo"), false),
        (("ann", Read, Group, "é+"), (Read, Group, "été"), true),
        (("ann", Create, Topic, "log"), (Delete, Topic, "log"), false),
        (
            ("ann", Administer, Topic, "log"),
            (Read, Topic, "log"),
            true,
        ),
        (("ann", Administer, Topic, "*"), (Alter, Cluster, ""), false),
        (("ann", Read, Cluster, ""), (Describe, Cluster, ""), true),
        (("ann", Read, Cluster, ""), (Describe, Topic, "log"), false),
        (("ann", Write, Cluster, ""), (Describe, Cluster, ""), false),
        (("ann", Write, Cluster, ""), (Write, Topic, "log"), false),
        (("ann", Create, Cluster, ""), (Create, Topic, "log"), true),
        (("ann", Administer, Cluster, ""), (Delete, Group, "g"), true),
    ] {
        let (mut rules, given) = (Rules::default(), grant(held.0, held.1, held.2, held.3));
        given.check().unwrap();
        rules.add(given.clone());
        assert_eq!(
            rules.allows(ann_at("10.0.0.7"), needed.1, needed.2, needed.0),
            is_allowed,
            "{held:?} {needed:?}"
        );
        rules.remove(&given);
        assert_eq!(rules, Rules::default());
    }
}

#[test]
fn a_grant_that_could_allow_nothing_is_refused() {
    for (given, words) in [
        (grant("admin", Read, Topic, "log"), "every right"),
        (grant("a b", Read, Topic, "log"), "not a user's name"),
        (grant("ann", Read, Topic, "log*"), "grant a prefix"),
        (grant("ann", Read, Group, "log*+"), "plain text"),
        (grant("ann", Read, Group, "+"), "not a group's name"),
        (grant("ann", Write, Group, "g"), "no such right"),
        (grant("ann", Read, Transaction, "t"), "no such right"),
        (grant("ann", Read, Cluster, "c"), "no name"),
        (
            at("example.com", denial("ann", Read, Cluster, "")),
            "IP address",
        ),
        (
            at("10.0.0.0/33", denial("ann", Read, Topic, "*")),
            "IP address",
        ),
        (
            at("::ffff:10.0.0.7", denial("ann", Read, Topic, "*")),
            "IP address",
        ),
        (
            Grant {
                right: 99,
                ..grant("ann", Read, Topic, "log")
            },
            "needs a right",
        ),
    ] {
        let fault = given.check().unwrap_err().to_string();
        assert!(fault.contains(words), "{fault}");
    }
}

#[test]
fn a_denial_wins_and_takes_only_the_right_that_it_names() {
    let everything = grant("ann", Administer, Cluster, "");
    for (denied, needed, is_allowed) in [
        (("ann", Read, Topic, "log"), (Read, Topic, "log"), false),
        (("*", Read, Topic, "l+"), (Read, Topic, "log"), false),
        (("ann", Read, Topic, "*"), (Read, Topic, "log"), false),
        (
            ("ann", Administer, Topic, "log"),
            (Describe, Topic, "log"),
            false,
        ),
        (
            ("ann", Administer, Cluster, ""),
            (Read, Topic, "log"),
            false,
        ),
        (("ann", Read, Cluster, ""), (Describe, Cluster, ""), false),
        (("ann", Read, Topic, "log"), (Describe, Topic, "log"), true),
        (("ann", Describe, Topic, "log"), (Read, Topic, "log"), true),
        (("ann", Read, Topic, "log"), (Read, Topic, "logs"), true),
        (("ann", Read, Topic, "log"), (Read, Group, "log"), true),
        (("bob", Read, Topic, "log"), (Read, Topic, "log"), true),
        (("ann", Alter, Cluster, ""), (Alter, Topic, "log"), true),
        (("ann", Create, Topic, "log"), (Create, Topic, "log"), true),
        (("ann", Create, Cluster, ""), (Create, Topic, "log"), false),
    ] {
        let denial = denial(denied.0, denied.1, denied.2, denied.3);
        let mut rules = rules(&[&everything, &denial]);
        let allows = rules.allows(ann_at("10.0.0.7"), needed.1, needed.2, needed.0);
        assert_eq!(allows, is_allowed, "{denied:?} {needed:?}");
        rules.remove(&everything);
        assert!(!rules.allows(ann_at("10.0.0.7"), needed.1, needed.2, needed.0));
        rules.remove(&denial);
        assert_eq!(rules, Rules::default());
    }
}

#[test]
fn a_host_is_an_address_or_a_range() {
    let read = grant("ann", Read, Topic, "log");
    for (host, address, is_allowed, is_denied) in [
        ("10.0.0.7", "10.0.0.7", true, true),
        ("10.0.0.7", "10.0.0.70", false, false),
        ("10.0.0.1/24", "10.0.0.7", true, true),
        ("10.0.0.0/24", "10.0.1.7", false, false),
        ("0:0:0:0:0:0:0:1", "::1", true, true),
        ("2001:db8::/32", "2001:db8::7", true, true),
        ("::/0", "10.0.0.7", false, false),
        ("10.0.0.7", "unknown", false, true),
    ] {
        let allows = |grants: &[&Grant]| rules(grants).allows(ann_at(address), Topic, "log", Read);
        assert_eq!(
            allows(&[&at(host, read.clone())]),
            is_allowed,
            "{host} {address}"
        );
        let denial = at(host, denial("ann", Read, Topic, "log"));
        assert_eq!(allows(&[&read, &denial]), !is_denied, "{host} {address}");
    }
}

#[test]
fn a_user_can_write_somewhere_unless_denials_cover_all_of_its_grants() {
    for (given, denied, can_write) in [
        ("log", "log", false),
        ("log", "l+", false),
        ("log+", "log+", false),
        ("log+", "*", false),
        ("*", "*", false),
        ("log", "logs+", true),
        ("log+", "log", true),
        ("log+", "logs+", true),
        ("*", "log+", true),
    ] {
        let rules = rules(&[
            &grant("ann", Write, Topic, given),
            &denial("*", Write, Topic, denied),
        ]);
        assert_eq!(
            rules.allows_some_write(ann_at("10.0.0.7")),
            can_write,
            "{given} {denied}"
        );
    }
}

#[test]
fn a_denial_of_one_topic_is_found_under_its_prefixes() {
    let rules = rules(&[&denial("ann", Describe, Topic, "email.secret")]);
    let finds = |prefix| rules.denies_under(ann_at("10.0.0.7"), prefix, Describe);
    assert_eq!(["", "email.", "pay"].map(finds), [true, true, false]);
}
