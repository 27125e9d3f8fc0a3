//! local-lvm-provisioner's `config.json`, read as that Go program reads it: keys in any letter case,
//! unknown keys ignored, and null as the empty value. Its output is a pool's list of nodes.

use std::collections::BTreeSet;

use api::{
    NodeName,
    storage_pool::{LvmStorage, NodeEntry},
};
use serde_json::{Map, Value};

const DEFAULT_NODE: &str = "DEFAULT_VGS_FOR_NON_LISTED_NODES";
/// What a StoragePool can hold.
const MOST_NODES: usize = 1024;
const MOST_GROUPS: usize = 64;

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum InvalidConfig {
    #[error("it is not JSON: {0}")]
    Syntax(String),
    #[error("it has no list nodeVGMap with an entry")]
    NoEntries,
    #[error("it lists more than {MOST_NODES} nodes, or more than {MOST_GROUPS} volume groups for one")]
    TooLong,
    #[error("entry {0} of nodeVGMap is {1}, not an object")]
    Entry(usize, String),
    #[error("entry {0} of nodeVGMap names no node")]
    NoNode(usize),
    #[error("node {0} is listed twice")]
    RepeatedNode(String),
    #[error("the path of node {0} is empty")]
    EmptyPath(String),
    #[error("the path {1:?} of node {0} is relative; it must start with /")]
    RelativePath(String, String),
    #[error("the path {1:?} of node {0} is the root directory, /")]
    RootPath(String, String),
    #[error("vgs of node {0} holds {1}, which is not the name of a volume group")]
    Group(String, String),
    #[error("volume group {1} is listed twice for node {0}")]
    RepeatedGroup(String, String),
}

/// Listed nodes come first, because a node takes the first entry that matches it.
pub(super) fn parse(text: &str) -> Result<Vec<NodeEntry>, InvalidConfig> {
    let config: Value = serde_json::from_str(text.trim_start_matches('\u{feff}'))
        .map_err(|error| InvalidConfig::Syntax(error.to_string()))?;
    let list = config.as_object().and_then(|config| field(config, "nodeVGMap")?.as_array());
    let mut seen = BTreeSet::new();
    let mut entries = Vec::new();
    for (number, entry) in (1..).zip(list.filter(|list| !list.is_empty()).ok_or(InvalidConfig::NoEntries)?) {
        if number > MOST_NODES {
            return Err(InvalidConfig::TooLong);
        }
        let entry = entry.as_object().ok_or_else(|| InvalidConfig::Entry(number, entry.to_string()))?;
        let node = field(entry, "node")
            .and_then(Value::as_str)
            .filter(|node| !node.is_empty())
            .ok_or(InvalidConfig::NoNode(number))?;
        if !seen.insert(node) {
            return Err(InvalidConfig::RepeatedNode(node.into()));
        }
        check_path(node, field(entry, "path").and_then(Value::as_str).unwrap_or_default())?;
        let volume_groups = groups(node, field(entry, "vgs"))?;
        entries.push(NodeEntry {
            node_names: (node != DEFAULT_NODE).then(|| NodeName::from(node)).into_iter().collect(),
            selector: None,
            file: None,
            lvm: (!volume_groups.is_empty()).then_some(LvmStorage { volume_groups, devices: Vec::new(), thin: None }),
        });
    }
    entries.sort_by_key(|entry| entry.node_names.is_empty());
    Ok(entries)
}

fn field<'a>(object: &'a Map<String, Value>, name: &str) -> Option<&'a Value> {
    object.iter().find(|(key, value)| key.eq_ignore_ascii_case(name) && !value.is_null()).map(|(_, value)| value)
}

/// New volumes have no use for the path, but a config that the old tool would refuse is a mistake.
fn check_path(node: &str, path: &str) -> Result<(), InvalidConfig> {
    let depth = path.split('/').fold(0usize, |depth, part| match part {
        "" | "." => depth,
        ".." => depth.saturating_sub(1),
        _ => depth + 1,
    });
    match path {
        "" => Err(InvalidConfig::EmptyPath(node.into())),
        _ if !path.starts_with('/') => Err(InvalidConfig::RelativePath(node.into(), path.into())),
        _ if depth == 0 => Err(InvalidConfig::RootPath(node.into(), path.into())),
        _ => Ok(()),
    }
}

fn groups(node: &str, list: Option<&Value>) -> Result<Vec<String>, InvalidConfig> {
    let invalid = |value: &Value| InvalidConfig::Group(node.into(), value.to_string());
    let mut names = Vec::new();
    for value in list.map(|list| list.as_array().ok_or_else(|| invalid(list))).transpose()?.into_iter().flatten() {
        let name = value
            .as_str()
            .filter(|name| api::storage_pool::is_lvm_name(name))
            .ok_or_else(|| invalid(value))?
            .to_owned();
        if names.contains(&name) {
            return Err(InvalidConfig::RepeatedGroup(node.into(), name));
        }
        if names.len() == MOST_GROUPS {
            return Err(InvalidConfig::TooLong);
        }
        names.push(name);
    }
    Ok(names)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    const CLEAN: &str = r#"{"nodeVGMap": [
        {"node": "DEFAULT_VGS_FOR_NON_LISTED_NODES", "path": "/data", "vgs": ["vg1"]},
        {"node": "a", "path": "/volumes", "vgs": ["vg0", "vg1"]},
        {"node": "b", "path": "/volumes", "vgs": []}]}"#;

    #[test]
    fn the_default_goes_last_and_an_empty_list_means_no_storage() {
        let expected = json!([
            {"nodeNames": ["a"], "lvm": {"volumeGroups": ["vg0", "vg1"]}},
            {"nodeNames": ["b"]},
            {"lvm": {"volumeGroups": ["vg1"]}},
        ]);
        assert_eq!(json!(parse(CLEAN).unwrap()), expected);
    }

    #[test]
    fn each_mistake_is_named() {
        let entry = |node, path, vgs| json!({"node": node, "path": path, "vgs": vgs});
        for (entries, words) in [
            (json!([entry("a", "data", json!([]))]), "\"data\" of node a is relative"),
            (json!([entry("a", "/", json!([]))]), "of node a is the root"),
            (json!([entry("a", "/data/..//", json!([]))]), "of node a is the root"),
            (json!([entry("a", "", json!([]))]), "path of node a is empty"),
            (json!([entry("a", "/d", json!([])), null]), "entry 2 of nodeVGMap is null"),
            (json!([entry("a", "/d", json!([])), entry("a", "/e", json!([]))]), "node a is listed twice"),
            (json!([entry("a", "/d", json!(["vg", "vg"]))]), "group vg is listed twice for node a"),
            (json!([entry("a", "/d", json!(["-f"]))]), "holds \"-f\""),
            (json!([entry("a", "/d", json!("vg"))]), "holds \"vg\""),
            (json!([{"path": "/d"}]), "entry 1 of nodeVGMap names no node"),
            (
                Value::from_iter((0..2000).map(|node| json!({"node": node.to_string(), "path": "/d"}))),
                "more than 1024 nodes",
            ),
            (
                json!([entry("a", "/d", Value::from_iter((0..65).map(|group| format!("vg{group}"))))]),
                "more than 64 volume groups",
            ),
            (json!([]), "no list nodeVGMap"),
        ] {
            let error = parse(&json!({"nodeVGMap": entries}).to_string()).unwrap_err().to_string();
            assert!(error.contains(words), "{error}");
        }
        assert!(parse("{\n,").unwrap_err().to_string().contains("line 2"));
    }

    #[test]
    fn fuzz_configs() {
        testkit::fuzz(&[CLEAN], |input| {
            let entries = parse(&api::text::decode(input)).ok()?;
            let mut groups = entries.iter().flat_map(|entry| &entry.lvm).flat_map(|lvm| &lvm.volume_groups);
            assert!(groups.all(|name| api::storage_pool::is_lvm_name(name)));
            Some(())
        });
    }

    proptest! {
        #![proptest_config(testkit::seeded())]

        #[test]
        fn a_config_as_people_save_it_reads_like_a_clean_one(
            mark in "\u{feff}?",
            newline in "\r\n|\n|\r|\t",
            keys in ("(?i-u)nodevgmap", "(?i-u)node", "(?i-u)path", "(?i-u)vgs"),
            extra in r#"("comment": \[1, null\], )?"#,
            end in "[ \r\n]{0,3}",
        ) {
            let mut text = CLEAN.replace('\n', &newline).replace('{', &format!("{{{extra}"));
            for (clean, spelt) in [("nodeVGMap", keys.0), ("node", keys.1), ("path", keys.2), ("vgs", keys.3)] {
                text = text.replace(&format!("\"{clean}\""), &format!("\"{spelt}\""));
            }
            prop_assert_eq!(parse(&format!("{mark}{text}{end}")), parse(CLEAN));
        }
    }
}
