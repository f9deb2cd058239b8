//! A cluster whose links, clocks and disks are in a test's hands.

use std::collections::BTreeMap;

use super::machine::{Condition, Machine};
use super::network::{Direction, Network, Tampering};
use crate::harness::{Cluster, Command, MAX_NODES};

/// Each node runs on a [`Machine`], and reaches its peers through the [`Network`]. Clients reach the nodes directly.
pub struct Rig {
    pub cluster: Cluster,
    pub network: Network,
    pub machines: BTreeMap<u32, Machine>,
}

impl Rig {
    /// A healthy cluster whose nodes have these `KEY=VALUE` settings.
    pub async fn start(size: u32, settings: &[&str]) -> Self {
        let mut rig = Self::around(Cluster::unstarted(size).await).await;
        rig.cluster.set(settings);
        rig.cluster.ids().for_each(|id| rig.launch(id));
        rig.cluster.healthy().await;
        rig
    }

    /// Starts a node that relays for no other, so that a cut link between the other two keeps them apart.
    pub fn launch_without_relay(&mut self, id: u32, command: Command) {
        self.launch_as(id, command.env("PLANTED_BUG", "no-relay"));
    }

    /// Machines and links for every node that an unstarted cluster may come to have.
    pub async fn around(cluster: Cluster) -> Self {
        let (mut network, mut machines) = (Network::default(), BTreeMap::new());
        for id in 1..=MAX_NODES.into() {
            let routes = network.connect(&cluster.ports, id, others(id)).await;
            machines.insert(id, Machine::new(&cluster.data_dir(id), routes));
        }
        Self {
            cluster,
            network,
            machines,
        }
    }

    /// Starts a node on its machine, and does not wait for it.
    pub fn launch(&mut self, id: u32) {
        self.launch_as(id, self.cluster.serve(id, &[]));
    }

    pub fn launch_as(&mut self, id: u32, command: Command) {
        self.cluster.launch_as(id, self.machines[&id].host(command));
    }

    /// Changes how a node's machine is doing: its clock, or its disk.
    pub fn set(&self, id: u32, change: impl FnOnce(&mut Condition)) {
        change(&mut self.machines[&id].state.lock().condition);
    }

    /// Cuts the link between two nodes, both ways.
    pub fn cut(&self, one: u32, other: u32) {
        let cuts = [((one, other), None), ((other, one), None)];
        self.network.troubles.send_modify(|all| all.extend(cuts));
    }

    /// Cuts a node off from every other.
    pub fn isolate(&self, id: u32) {
        others(id).for_each(|other| self.cut(id, other));
    }

    /// Has the bytes that one node sends to another change on their way.
    pub fn tamper(&self, direction: Direction, how: Tampering) {
        self.network.tamperer.lock().plans.insert(direction, how);
    }

    /// Makes every link sound again.
    pub fn heal(&self) {
        self.network.troubles.send_modify(BTreeMap::clear);
        self.network.tamperer.lock().plans.clear();
    }
}

fn others(id: u32) -> impl Iterator<Item = u32> {
    (1..=MAX_NODES.into()).filter(move |&other| other != id)
}
