//! What `dev` prints once the cluster is up: where the nodes are, and commands that run as printed.

use std::path::Path;

use anyhow::Result;
use serde_json::{Value, json};

use crate::local::Cluster;

/// Where the cluster is, for a program to read.
pub fn json(cluster: &Cluster) -> Value {
    let nodes = cluster.nodes();
    let kafka = Vec::from_iter(nodes.iter().map(|it| it.addresses.kafka.to_string()));
    json!({
        "servers": cluster.admin().servers.join(","),
        "kafka": kafka.join(","),
        "console": format!("http://{}", nodes[0].addresses.http),
        "nodes": Vec::from_iter(nodes.iter().map(|it| json!({"id": it.id, "pid": it.pid()}))),
    })
}

pub fn guide(cluster: &Cluster, dir: &Path, is_ephemeral: bool) -> Result<String> {
    let fate = if is_ephemeral { "removes" } else { "keeps" };
    let nodes = cluster.nodes();
    let millrace = quoted(cluster.program())?;
    let servers = format!("--servers {}", cluster.admin().servers.join(","));
    let mut lines = vec![
        format!(
            "A {}-node cluster is running. Its data and logs are in {}",
            nodes.len(),
            dir.display()
        ),
        String::new(),
    ];
    let running = || nodes.iter().filter_map(|node| Some((node, node.pid()?)));
    lines.extend(running().map(|(node, pid)| {
        let id = node.id;
        let addresses = node.addresses;
        format!(
            "  node {id}  clients {}  Kafka clients {}  peers {}  pid {pid}",
            addresses.client, addresses.kafka, addresses.peer
        )
    }));
    lines.push(format!(
        "
The console is at http://{}

In another terminal, write a record and read it back:

  {millrace} topic create demo --if-not-exists {servers}
  echo hello | {millrace} produce demo {servers}
  {millrace} consume demo --until-end {servers}",
        nodes[0].addresses.http
    ));
    if let Some((node, pid)) = running().next_back() {
        let consequence = match nodes.len() {
            ..3 => "With fewer than three nodes, writes wait until it is back",
            _ => "The others keep serving",
        };
        lines.push(format!(
            "
Kill node {}. {consequence}:

  kill -9 {pid}",
            node.id
        ));
    }
    lines.push(format!(
        "
Bring it back, along with any other node that is down, and see how the cluster is:

  {}
  {millrace} cluster status {servers}

Ctrl-C stops every node and {fate} the data.",
        revive_command()
    ));
    Ok(lines.join("\n"))
}

/// The command that asks this process to start its stopped nodes again.
pub fn revive_command() -> String {
    format!("kill -USR1 {}", std::process::id())
}

fn quoted(path: &Path) -> Result<String> {
    Ok(shlex::try_quote(&path.to_string_lossy())?.into_owned())
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    #[test]
    fn a_shell_reads_an_awkward_path_back_unchanged() {
        let path = "/a b/it's \"$HOME\"/`x`!\\*/millrace";
        let script = format!("printf %s {}", quoted(Path::new(path)).unwrap());
        let output = Command::new("sh").args(["-c", &script]).output().unwrap();
        assert_eq!(output.stdout, path.as_bytes());
    }
}
