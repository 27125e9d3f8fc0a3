//! An export as NFS-Ganesha's configuration. One syntax error would drop the export, and one injected
//! line would open it, so nothing goes in that has not been parsed here.

use std::net::Ipv4Addr;

use api::{
    helper::EXPORT_DIR,
    node_exports::{AccessRule, NodeExport, RECOVERY, check_path, parse_network},
};

use super::error::ServerError;

/// A client must notice that its server has gone, and reconnect, within the grace period. Linux takes
/// up to a lease for each. The period ends early once every client is back.
const LEASES_OF_GRACE: u32 = 4;
/// Ganesha's limit.
const LONGEST_GRACE: u32 = 180;

/// `prober` may read attributes, and nothing else. No rule admits another address of its network.
pub(super) fn render(name: &str, port: u16, export: &NodeExport, prober: Ipv4Addr) -> Result<String, ServerError> {
    let NodeExport { path, lease_seconds: lease, .. } = export;
    let name: api::VolumeId = name.parse().map_err(|_| ServerError::InvalidName(name.into()))?;
    check_path(path)?;
    let data = export.data_path();
    let grace = lease.saturating_mul(LEASES_OF_GRACE).min(LONGEST_GRACE);
    let clients: String = export.rules.iter().map(client).collect::<Result<_, _>>()?;
    // Attr_Expiration_Time, Dir_Chunk: pods may write to the volume directly, so the server caches no metadata.
    // Server_Owner: clients take all servers that have the same owner for one server.
    // Allow_Set_Io_Flusher_Fail: becoming a flusher takes CAP_SYS_RESOURCE, which a node that is a container may lack.
    // Expired_Client_Threshold: by default, a client that has gone would keep its locks against pods for a day,
    // and would prolong each grace period.
    // Copy_Offload: Ganesha's COPY ignores a flush that fails, and does not check that the client may write to the export.
    Ok(format!(
        r#"NFS_CORE_PARAM {{
    Protocols = 4; NFS_Port = {port}; Enable_UDP = false; Enable_NLM = false; Enable_RQUOTA = false;
    Enable_NFS_Stats = false; Clustered = false; Allow_Set_Io_Flusher_Fail = true;
}}
NFS_KRB5 {{ Active_krb5 = false; }}
NFSV4 {{
    Lease_Lifetime = {lease}; Grace_Period = {grace}; Only_Numeric_Owners = true; Expired_Client_Threshold = 0;
    RecoveryBackend = fs; RecoveryRoot = "{EXPORT_DIR}/{RECOVERY}";
    Server_Owner = "{name}"; Server_Scope = "{name}"; Copy_Offload = false;
}}
MDCACHE {{ Dir_Chunk = 0; }}
EXPORT {{
    Export_Id = 1; Path = "{EXPORT_DIR}/{data}"; Pseudo = "{path}"; FSAL {{ Name = VFS; }}
    Protocols = 4; Transports = TCP; SecType = sys; Access_Type = None; Attr_Expiration_Time = 0;
    Anonymous_Uid = 65534; Anonymous_Gid = 65534;
    CLIENT {{ Clients = {prober}; Protocols = 4; Access_Type = MDONLY_RO; Squash = None; }}
    CLIENT {{ Clients = 127.0.1.0/24; Protocols = 4; Access_Type = None; }}
{clients}}}
"#
    ))
}

fn client(rule: &AccessRule) -> Result<String, ServerError> {
    let network = parse_network(&rule.network)?;
    // Ganesha reads neither /0 nor /128.
    let clients = match network.prefix_len() {
        0 => Vec::from_iter(network.subnets(1).into_iter().flatten().map(|half| half.to_string())).join(", "),
        length if length == network.max_prefix_len() => network.addr().to_string(),
        _ => network.to_string(),
    };
    let access = if rule.read_only { "RO" } else { "RW" };
    let squash = if rule.root_squash { "Root" } else { "None" };
    let port = rule.privileged_port;
    Ok(format!(
        "    CLIENT {{ Clients = {clients}; Access_Type = {access}; Protocols = 4; Squash = {squash}; PrivilegedPort = {port}; }}\n"
    ))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn rendered(path: &str, network: &str) -> Result<String, ServerError> {
        let rule = AccessRule { network: network.into(), read_only: true, root_squash: true, privileged_port: false };
        render(
            "nfs-1",
            20_000,
            &NodeExport { path: path.into(), rules: vec![rule], ..Default::default() },
            Ipv4Addr::LOCALHOST,
        )
    }

    #[test]
    fn networks_are_written_as_the_server_reads_them() {
        for (network, written) in
            [("0.0.0.0/0", "0.0.0.0/1, 128.0.0.0/1"), ("::/0", "::/1, 8000::/1"), ("fd00::1/128", "fd00::1")]
        {
            assert!(rendered("/", network).unwrap().contains(&format!("Clients = {written}; Access_Type = RO")));
        }
    }

    proptest! {
        #![proptest_config(testkit::seeded())]

        #[test]
        fn no_text_changes_the_structure(path in r#"/[a/"; {}#\n\\%]{0,3}"#, network in r#"10\.0\.0\.0(/8)?[;"}\n*]?"#) {
            let structure = |text: String| text.replace(|c| !"\";{}#\n\\%*".contains(c), "");
            if let Ok(text) = rendered(&path, &network) {
                prop_assert_eq!(structure(text), structure(rendered("/", "10.0.0.1").unwrap()));
            }
        }
    }
}
