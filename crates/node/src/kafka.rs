//! A node's listeners for Kafka clients: the security of each, and the address that its clients are told.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use millrace_security::Purpose;

use crate::BadSetting;
use crate::security::Security;
use crate::sources::Sources;
use crate::values::{address, reachable};

/// The name of a listener that is given none.
const UNNAMED: &str = "default";
const MAX_LISTENERS: usize = 16;

/// Kafka's security protocols.
const PROTOCOLS: [&str; 4] = ["PLAINTEXT", "SSL", "SASL_PLAINTEXT", "SASL_SSL"];

#[derive(Clone, Copy, Debug, Default)]
pub struct SecurityProtocol {
    pub tls: bool,
    pub sasl: bool,
}

#[derive(Debug)]
pub struct Endpoint {
    pub name: String,
    pub listen: String,
    advertise: Option<String>,
    pub protocol: SecurityProtocol,
    /// Whether it offers the PLAIN mechanism, which sends the password.
    pub offers_plain: bool,
}

impl Endpoint {
    pub fn read(given: &mut Sources, security: &Security) -> Result<Vec<Self>, BadSetting> {
        let listen = given.take("kafka.listen", |text| by_name(text, address))?;
        let listen = listen.unwrap_or_else(|| [(UNNAMED.into(), "127.0.0.1:9092".into())].into());
        let advertise = given.take("kafka.advertise", |text| {
            let advertise = by_name(text, reachable)?;
            match advertise.keys().all(|name| listen.contains_key(name)) {
                true => Ok(advertise),
                false => Err(format!(
                    "write NAME=HOST:PORT for a listener in kafka.listen, where there are {}",
                    Vec::from_iter(listen.keys().cloned()).join(", ")
                )),
            }
        });
        let mut advertise = advertise?.unwrap_or_default();
        let chosen = given.take("listener.security.protocol.map", |text| {
            protocols(text, &listen, security)
        })?;
        let chosen = chosen.unwrap_or_default();
        let usual = SecurityProtocol {
            tls: security.encrypts(Purpose::Kafka),
            sasl: security.admin_password.is_some(),
        };
        let endpoints = listen.into_iter().map(|(name, listen)| {
            let protocol = chosen.get(&name).copied().unwrap_or(usual);
            // The consent alone may have been meant for gRPC and HTTP, behind a proxy that ends TLS.
            let has_consent = security.allows_plain_passwords && chosen.contains_key(&name);
            Self {
                advertise: advertise.remove(&name),
                protocol,
                offers_plain: protocol.tls || has_consent,
                name,
                listen,
            }
        });
        Ok(endpoints.collect())
    }

    /// Whether the address that it binds cannot be advertised, and no other was given.
    pub fn follows_client(&self, bound: SocketAddr) -> bool {
        self.advertise.is_none() && bound.ip().is_unspecified()
    }

    /// The address that the other nodes give to this listener's clients.
    ///
    /// A listener on an unspecified address is advertised at this node's peer host. If the peer host is loopback, all nodes
    /// share a machine and the address stays unspecified: each node then gives the host at which the client reached it.
    pub fn advertised(&self, bound: SocketAddr, peer_address: Option<&str>) -> String {
        fn host(address: &str) -> &str {
            address.rsplit_once(':').map_or("", |(host, _)| host)
        }
        let is_loopback = |host: &str| {
            let ip = host.trim_matches(['[', ']']).parse::<IpAddr>();
            host == "localhost" || ip.is_ok_and(|ip| ip.is_loopback())
        };
        let host = match peer_address.map(host) {
            Some(known_as) if self.follows_client(bound) && !is_loopback(known_as) => known_as,
            _ => host(&self.listen),
        };
        let guess = format!("{host}:{}", bound.port());
        self.advertise.clone().unwrap_or(guess)
    }

    /// The flag that would set what its clients are told.
    pub fn advertise_flag(&self) -> String {
        match &*self.name {
            UNNAMED => "--kafka-advertise HOST:PORT".into(),
            name => format!("--kafka-advertise {name}=HOST:PORT"),
        }
    }
}

/// Refuses a protocol that the node lacks the means for.
fn protocols(
    text: &str,
    listeners: &BTreeMap<String, String>,
    security: &Security,
) -> Result<BTreeMap<String, SecurityProtocol>, String> {
    let advice =
        "write NAME:PROTOCOL for each listener, with PLAINTEXT, SSL, SASL_PLAINTEXT or SASL_SSL";
    let mut chosen = BTreeMap::new();
    for entry in text.trim_end_matches(',').split(',') {
        let (name, protocol) = entry.split_once([':', '=']).unwrap_or((UNNAMED, entry));
        let name = name.trim().to_lowercase();
        let is_named = |label: &&str| label.eq_ignore_ascii_case(protocol.trim());
        let label = PROTOCOLS.into_iter().find(is_named).ok_or(advice)?;
        let tls = label.ends_with("SSL");
        let sasl = label.starts_with("SASL");
        let protocol = SecurityProtocol { tls, sasl };
        if !listeners.contains_key(&name) || chosen.insert(name, protocol).is_some() {
            let names = Vec::from_iter(listeners.keys().cloned()).join(", ");
            return Err(format!(
                "name only listeners in kafka.listen, once each; there are {names}"
            ));
        }
        if protocol.tls && !security.has_certificate() {
            return Err(format!("{label} needs tls.cert.file and tls.key.file"));
        }
        if protocol.sasl && security.admin_password.is_none() {
            return Err(format!("{label} needs auth.admin.password.file"));
        }
    }
    Ok(chosen)
}

fn by_name(
    text: &str,
    read: fn(&str) -> Result<String, String>,
) -> Result<BTreeMap<String, String>, String> {
    let mut addresses = BTreeMap::new();
    if text.eq_ignore_ascii_case("none") {
        return Ok(addresses);
    }
    for entry in text.trim_end_matches(',').split(',') {
        let (name, address) = entry.split_once('=').unwrap_or((UNNAMED, entry));
        let name = name.trim().to_lowercase();
        let address = read(address.trim())?;
        if addresses.insert(name, address).is_some() || addresses.len() > MAX_LISTENERS {
            return Err(format!(
                "give each of up to {MAX_LISTENERS} listeners its own name, as in inside=10.0.0.1:9092,outside=10.0.0.1:9093"
            ));
        }
    }
    Ok(addresses)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_advertised_address_is_the_given_one_the_bound_one_or_the_peers_host() {
        for (listen, advertise, peer, expected) in [
            ("0.0.0.0:1", Some("nat:9"), "peer:5", "nat:9"),
            ("10.0.0.1:0", None, "peer:5", "10.0.0.1:7"),
            ("0.0.0.0:7", None, "peer:5", "peer:7"),
            ("0.0.0.0:7", None, "127.0.0.1:5", "0.0.0.0:7"),
            ("[::]:7", None, "[::1]:5", "[::]:7"),
        ] {
            let endpoint = Endpoint {
                name: UNNAMED.into(),
                listen: listen.into(),
                advertise: advertise.map(Into::into),
                protocol: SecurityProtocol::default(),
                offers_plain: false,
            };
            let bound = SocketAddr::new(listen.parse::<SocketAddr>().unwrap().ip(), 7);
            assert_eq!(endpoint.advertised(bound, Some(peer)), expected);
        }
    }
}
