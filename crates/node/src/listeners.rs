//! Binds all of a node's listeners.

use std::collections::BTreeMap;
use std::sync::Arc;

use millrace_cluster::ANONYMOUS;
use millrace_security::{Gate, Purpose, Tls};

use crate::config::Config;
use crate::listener::{Entrance, Listener};

pub struct Listeners {
    pub clients: Listener,
    pub peers: Listener,
    pub http: Option<Listener>,
    pub kafka: Vec<(Listener, millrace_kafka::Listener)>,
    /// The advertised address of each Kafka listener, by name.
    pub kafka_addresses: BTreeMap<String, String>,
}

impl Listeners {
    pub async fn bind(
        config: &Config,
        tls: Option<&Arc<Tls>>,
        gate: &Gate,
    ) -> anyhow::Result<Self> {
        let security = &config.security;
        let bind = async |purpose, flag, address: &str| {
            let entrance = match purpose {
                Purpose::Peer => Entrance::Gate(gate.clone()),
                _ => security.entrance(purpose, tls),
            };
            let may_expose = security.check_exposed(purpose, flag, address);
            Listener::bind(address, flag, entrance, may_expose).await
        };
        let mut all = Self {
            clients: bind(Purpose::Grpc, "--listen", &config.listen).await?,
            peers: bind(Purpose::Peer, "--peer-listen", &config.peer_listen).await?,
            http: None,
            kafka: Vec::new(),
            kafka_addresses: BTreeMap::new(),
        };
        for endpoint in &config.kafka_endpoints {
            let flag = "--kafka-listen";
            let address = &endpoint.listen;
            let protocol = endpoint.protocol;
            let tls = tls.filter(|_| protocol.tls).cloned();
            let entrance = tls.map_or(Entrance::Plain, |tls| Entrance::Tls(tls, Purpose::Kafka));
            let mut may_expose = security.check_exposed(Purpose::Kafka, flag, address);
            if !protocol.sasl {
                may_expose = may_expose.and(security.check_anonymous(address));
            }
            let socket = Listener::bind(address, flag, entrance, may_expose).await?;
            let bound = socket.address;
            let name = endpoint.name.clone();
            let advertised = endpoint.advertised(bound, config.known_host());
            all.kafka_addresses.insert(name.clone(), advertised);
            tracing::info!("node {} listens for Kafka clients on {bound}", config.node);
            if security.admin_password.is_some() && !protocol.sasl {
                tracing::info!(
                    "clients on {bound} do not log in, and have the grants of {ANONYMOUS} and of *"
                );
            }
            let follows_client = endpoint.follows_client(bound);
            if follows_client {
                tracing::warn!(
                    "{bound} cannot be advertised to Kafka clients, so they are told the address at which they reached this node, or its host in --peers; behind NAT or a mapped port, or with TLS, set {}",
                    endpoint.advertise_flag()
                );
            }
            let listener = millrace_kafka::Listener {
                name,
                follows_client,
                is_encrypted: protocol.tls,
                has_sasl: protocol.sasl,
                offers_plain: endpoint.offers_plain,
                allows_plaintext_passwords: security.allows_plain_passwords,
            };
            all.kafka.push((socket, listener));
        }
        if let Some(address) = &config.http_listen {
            let listener = bind(Purpose::Http, "--http-listen", address).await?;
            let node = config.node;
            let bound = all.http.insert(listener).address;
            let has_tls = security.encrypts(Purpose::Http);
            let scheme = if has_tls { "https" } else { "http" };
            tracing::info!("node {node} has its console and metrics at {scheme}://{bound}");
        }
        Ok(all)
    }
}
