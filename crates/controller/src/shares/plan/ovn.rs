//! Under OVN-Kubernetes, what a node sends to a Service arrives from its gateway router's address in the join
//! subnet. No interface of the node has that address, so its agent cannot report it.

use std::net::IpAddr;

use ipnet::IpNet;

use crate::cluster::OvnGateway;

/// Versions before 1.2 write the addresses on the Node. Later ones add the node's id to each join subnet.
pub(super) fn addresses(gateway: &OvnGateway, join_subnets: &[IpNet]) -> Vec<IpAddr> {
    if !gateway.addresses.is_empty() {
        return gateway.addresses.clone();
    }
    let Some(id) = gateway.node_id else { return Vec::new() };
    let address_in = |subnet: &IpNet| {
        let address: IpAddr = match subnet.network() {
            IpAddr::V4(base) => std::net::Ipv4Addr::from_bits(base.to_bits().checked_add(id)?).into(),
            IpAddr::V6(base) => std::net::Ipv6Addr::from_bits(base.to_bits().checked_add(id.into())?).into(),
        };
        Some(address).filter(|address| subnet.contains(address))
    };
    join_subnets.iter().filter_map(address_in).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::cluster::{
        Node,
        testing::{cached, merged, node},
    };

    #[test]
    fn a_node_has_one_address_in_each_join_subnet() {
        let subnets = ["100.64.0.0/16", "fd98::/64"].map(|subnet| subnet.parse().unwrap());
        let written = r#"{"default":{"ipv4":"100.65.0.4/16"},"other":{"ipv4":"100.99.0.4/16"}}"#;
        for (annotations, expected) in [
            (json!({}), ""),
            (json!({"k8s.ovn.org/node-id": "300"}), "100.64.1.44 fd98::12c"),
            (json!({"k8s.ovn.org/node-id": "70000"}), "fd98::1:1170"),
            (json!({"k8s.ovn.org/node-id": "-1"}), ""),
            (json!({"k8s.ovn.org/node-id": "4", "k8s.ovn.org/node-gateway-router-lrp-ifaddrs": written}), "100.65.0.4"),
            (json!({"k8s.ovn.org/node-gateway-router-lrp-ifaddr": r#"{"ipv4":"100.64.0.7/16"}"#}), "100.64.0.7"),
        ] {
            let node: Node = cached(merged(node("n"), json!({"metadata": {"annotations": annotations}})));
            let found = Vec::from_iter(addresses(&node.ovn, &subnets).iter().map(IpAddr::to_string));
            assert_eq!(found.join(" "), expected, "{annotations}");
        }
    }
}
