//! Binds all of a node's listeners.

use std::collections::BTreeMap;
use std::sync::Arc;

use millrace_security::{Gate, Purpose, Tls};

use super::Config;
use super::listener::{Entrance, Listener};

pub struct Listeners {
    pub clients: Listener,
    pub peers: Listener,
    pub http: Option<Listener>,
    pub kafka: Vec<(Listener, millrace_kafka::Listener)>,
    /// What each of those is advertised as.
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
            Listener::bind(
                address,
                flag,
                entrance,
                security.check_exposed(purpose, flag, address),
            )
            .await
        };
        let mut all = Self {
            clients: bind(Purpose::Grpc, "--listen", &config.listen).await?,
            peers: bind(Purpose::Peer, "--peer-listen", &config.peer_listen).await?,
            http: None,
            kafka: Vec::new(),
            kafka_addresses: BTreeMap::new(),
        };
        for endpoint in &config.kafka_endpoints {
            let socket = bind(Purpose::Kafka, "--kafka-listen", &endpoint.listen).await?;
            let (bound, name) = (socket.address, endpoint.name.clone());
            all.kafka_addresses.insert(
                name.clone(),
                endpoint.advertised(bound, config.known_host()),
            );
            tracing::info!("node {} listens for Kafka clients on {bound}", config.node);
            let (follows_client, is_encrypted) = (
                endpoint.follows_client(bound),
                security.encrypts(Purpose::Kafka),
            );
            if follows_client {
                tracing::warn!(
                    "{bound} cannot be advertised to Kafka clients, so they are told the address at which they reached this node, or its host in --peers; behind NAT or a mapped port, or with TLS, set {}",
                    endpoint.advertise_flag()
                );
            }
            all.kafka.push((
                socket,
                millrace_kafka::Listener {
                    name,
                    follows_client,
                    is_encrypted,
                },
            ));
        }
        if let Some(address) = &config.http_listen {
            let bound = all
                .http
                .insert(bind(Purpose::Http, "--http-listen", address).await?)
                .address;
            let scheme = if security.encrypts(Purpose::Http) {
                "https"
            } else {
                "http"
            };
            tracing::info!(
                "node {} has its console and metrics at {scheme}://{bound}",
                config.node
            );
        }
        Ok(all)
    }
}
