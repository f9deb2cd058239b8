//! Logins, rights, TLS and the peer address. `interop/kafka` has Kafka's own clients over SASL.

mod commands;
mod console;
mod credentials;
mod denials;
mod grpc_rules;
mod hidden_topics;
mod http_rules;
mod kafka_rules;
mod listeners;
mod logins;
mod passwords;
mod peers;
mod recovery;
mod revoking;
mod sasl;
mod tls;
mod walk;

use std::fs;
use std::path::PathBuf;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use millrace_client::{Admin, Client, Grant, Resource, Right, Tls};
use tempfile::TempDir;

use crate::harness::*;

/// Every user's.
const PASSWORD: &str = "correct horse: é";

/// A cluster whose nodes need a login, and keep strangers from the peer address.
struct Locked {
    cluster: Cluster,
    files: TempDir,
    has_tls: bool,
}

impl Locked {
    /// With a cluster secret, and without TLS.
    async fn start(size: u32) -> Self {
        Self::unstarted(size, false).await.launched().await
    }

    /// With mutual TLS if `has_tls`, and otherwise a cluster secret.
    async fn unstarted(size: u32, has_tls: bool) -> Self {
        let (cluster, files) = (Cluster::unstarted(size).await, TempDir::new().unwrap());
        let mut locked = Self {
            cluster,
            files,
            has_tls,
        };
        locked.save(
            "auth.admin.password.file",
            &format!("\u{feff}{PASSWORD}\r\n"),
        );
        match has_tls {
            true => locked.issue(".").await,
            false => locked.save("cluster.secret.file", "what every node knows\n"),
        }
        locked
    }

    async fn launched(mut self) -> Self {
        self.cluster.ids().for_each(|id| self.launch(id));
        self.healthy().await;
        self
    }

    fn path(&self, name: &str) -> PathBuf {
        self.files.path().join(name)
    }

    /// Has a setting name a file with this text, for the nodes that are started from now on.
    fn save(&mut self, setting: &str, text: &str) {
        let path = tempfile::NamedTempFile::new_in(&self.files)
            .unwrap()
            .keep()
            .unwrap()
            .1;
        fs::write(&path, text).unwrap();
        self.cluster
            .set(&[&format!("{setting}={}", path.display())]);
    }

    /// Makes certificates for four nodes in a folder, from the CA that it has or a new one.
    async fn issue(&self, folder: &str) {
        millrace("tls create 1=localhost 2=localhost 3=localhost 4=localhost --dir")
            .arg(self.path(folder))
            .succeeds()
            .await;
    }

    fn with_certificate(&self, serve: Command, folder: &str, id: u32) -> Command {
        let dir = self.path(folder);
        let files = [
            ("CERT", dir.join(format!("node-{id}.pem"))),
            ("KEY", dir.join(format!("node-{id}-key.pem"))),
            ("CA", dir.join("ca.pem")),
        ];
        let files = files.into_iter().filter(|_| self.has_tls);
        files.fold(serve, |serve, (name, path)| {
            serve.env(&format!("MILLRACE_TLS_{name}_FILE"), path)
        })
    }

    fn launch(&mut self, id: u32) {
        let serve = self.with_certificate(self.cluster.serve(id, &[]), ".", id);
        self.cluster.launch_as(id, serve);
    }

    async fn healthy(&self) {
        for id in self.cluster.ids() {
            eventually("the cluster is healthy", async || {
                let status = self.client_of(id, "admin").admin().cluster_status().await;
                require(status.map_err(|it| it.to_string())?, |it| it.healthy)
            })
            .await;
        }
    }

    /// A client that knows one node at first.
    fn client_of(&self, id: u32, user: &str) -> Client {
        let client = Client::new([self.cluster.address(id)])
            .with_timeout(DEADLINE)
            .with_login(user, PASSWORD);
        match self.has_tls {
            true => {
                client.with_tls(Tls::ca(&fs::read_to_string(self.path("ca.pem")).unwrap()).unwrap())
            }
            false => client,
        }
    }

    fn admin(&self) -> Admin {
        self.client_of(1, "admin").admin()
    }

    async fn add_user(&self, name: &str, rights: &[(Right, Resource)]) -> Client {
        self.admin()
            .create_user(name, PASSWORD, false)
            .await
            .unwrap();
        self.admin().grant(grants(name, rights)).await.unwrap();
        self.client_of(1, name)
    }

    fn cli(&self, user: &str, line: &str) -> Command {
        let command = self
            .cluster
            .cli(line)
            .env("MILLRACE_USER", user)
            .env("MILLRACE_PASSWORD", PASSWORD);
        match self.has_tls {
            true => command.env("MILLRACE_TLS_CA", self.path("ca.pem")),
            false => command,
        }
    }
}

fn grants(user: &str, rights: &[(Right, Resource)]) -> Vec<Grant> {
    rights
        .iter()
        .map(|(right, on)| Grant::new(user, *right, on.clone()))
        .collect()
}

fn topic(name: &str) -> Resource {
    Resource::Topic(name.into())
}

fn group(name: &str) -> Resource {
    Resource::Group(name.into())
}

/// The value of an `authorization` header.
fn basic(user: &str, password: &str) -> String {
    format!(
        "Basic {}",
        BASE64_STANDARD.encode(format!("{user}:{password}"))
    )
}
