//! The cluster's addresses. A bridge in the control plane's namespace joins the nodes, static
//! routes join their pods, and no route leads out.

use anyhow::Result;

use crate::Cmd;
use crate::state::{NodeState, State};

pub(crate) const BRIDGE: &str = "br0";
pub(crate) const API_ADDRESS: &str = "10.77.0.1";

/// The ranges that kubeadm and flannel have made customary.
pub(crate) const SERVICE_RANGE: &str = "10.96.0.0/16";
pub(crate) const API_SERVICE_ADDRESS: &str = "10.96.0.1";
pub(crate) const POD_RANGE: &str = "10.244.0.0/16";

/// Keeps a node's number to one digit: node1 is 10.77.0.11, and node9 is 10.77.0.19.
pub(crate) const MAX_NODES: u8 = 9;

pub(crate) fn address(node: &NodeState) -> String {
    format!("10.77.0.1{}", node.number)
}

pub(crate) fn pod_range(node: &NodeState) -> String {
    format!("10.244.{}.0/24", node.number)
}

/// Runs in the control plane's namespace.
pub(crate) fn set_up_bridge(state: &State) -> Result<()> {
    // Without an address of its own, a bridge takes a new one whenever a node comes or goes.
    ip(&format!(
        "link set lo up
         link add {BRIDGE} address 02:00:00:00:00:00 type bridge
         address add {API_ADDRESS}/24 dev {BRIDGE}
         link set {BRIDGE} up
         {}",
        pod_routes(state.possible_nodes())
    ))
}

/// Runs in the node's namespace, once its `eth0` is there.
pub(crate) fn set_up_node(state: &State, node: &NodeState) -> Result<()> {
    // The hardware address survives a reboot, so the neighbours' ARP caches stay right.
    ip(&format!(
        "link set lo up
         address add {}/24 dev eth0
         link set eth0 address 02:00:00:00:00:0{} up
         route add default via {API_ADDRESS}
         {}",
        address(node),
        node.number,
        pod_routes(state.possible_nodes().filter(|peer| peer.number != node.number))
    ))?;
    // This setting belongs to the network namespace, not to the machine.
    Ok(std::fs::write("/proc/sys/net/ipv4/ip_forward", "1")?)
}

fn pod_routes(nodes: impl Iterator<Item = NodeState>) -> String {
    let route = |node| format!("route add {} via {}\n", pod_range(&node), address(&node));
    nodes.map(route).collect()
}

fn ip(script: &str) -> Result<()> {
    let batch = Cmd::new("ip").args(["-batch", "-"]);
    batch.stdin(script).run().map(drop)
}
