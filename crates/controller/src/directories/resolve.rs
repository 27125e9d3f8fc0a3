//! From a NodeDirectory and the StatefulSets to paths below allowed roots. It does no I/O.

use std::sync::Arc;

use api::{
    node_directory::{Directory, DirectoryEntry, NodeDirectorySpec, StatefulSets},
    selector::Labels,
};
use k8s_openapi::api::apps::v1 as apps;
use runtime::Cached;

/// A tenant's paths go into every StorageNode, whose size is limited.
const LONGEST_PATH: usize = 512;

#[derive(Debug, Default, PartialEq)]
pub(crate) struct StatefulSet {
    namespace: String,
    name: String,
    labels: Labels,
    annotations: Labels,
}

impl Cached for StatefulSet {
    type Source = apps::StatefulSet;

    fn from_source(set: apps::StatefulSet) -> Option<Self> {
        let mut annotations = set.metadata.annotations.unwrap_or_default();
        // Enough to tell that one is too long.
        annotations.values_mut().for_each(|value| *value = value.chars().take(LONGEST_PATH + 1).collect());
        let labels = set.metadata.labels.unwrap_or_default();
        Some(Self { namespace: set.metadata.namespace?, name: set.metadata.name?, labels, annotations })
    }
}

impl StatefulSet {
    pub(crate) fn is_among(&self, wanted: &StatefulSets) -> bool {
        let has_prefix =
            |prefix: &String| format!("{}-", self.namespace).starts_with(&format!("{}-", prefix.trim_end_matches('-')));
        wanted.selector.matches(&self.labels)
            && wanted.name.as_ref().is_none_or(|name| *name == self.name)
            && wanted.namespace_prefix.as_ref().is_none_or(has_prefix)
    }
}

/// The entries, and what is wrong with the others. A StatefulSet gets all of its directories or none.
pub(super) fn entries(spec: &NodeDirectorySpec, sets: &[Arc<StatefulSet>]) -> (Vec<DirectoryEntry>, Vec<String>) {
    let (mut entries, mut failures) = (Vec::new(), Vec::new());
    for directory in spec.directories.iter().filter(|directory| directory.under_annotation.is_none()) {
        match confine(spec, &directory.path, directory) {
            Ok(entry) => entries.push(entry),
            Err(why) => failures.push(why),
        }
    }
    for set in sets.iter().filter(|set| spec.for_each.as_ref().is_some_and(|each| set.is_among(&each.stateful_sets))) {
        let own =
            spec.directories.iter().filter_map(|directory| Some((directory, directory.under_annotation.as_ref()?)));
        let resolve = |(directory, key): (&Directory, &String)| {
            let base = set.annotations.get(key).ok_or_else(|| format!("it lacks the annotation {key}"))?;
            if !base.starts_with('/') {
                return Err(format!("its annotation {key} is not an absolute path"));
            }
            confine(spec, &format!("{base}/{}", directory.path), directory)
        };
        match own.map(resolve).collect::<Result<Vec<_>, _>>() {
            Ok(own) => entries.extend(own),
            Err(why) => failures.push(format!("StatefulSet {}/{}: {why}", set.namespace, set.name)),
        }
    }
    (entries, failures)
}

fn parts(path: &str) -> Vec<&str> {
    path.split('/').filter(|part| !["", "."].contains(part)).collect()
}

fn confine(spec: &NodeDirectorySpec, path: &str, directory: &Directory) -> Result<DirectoryEntry, String> {
    let names = parts(path);
    if path.len() > LONGEST_PATH {
        return Err(format!("a path is longer than {LONGEST_PATH} bytes"));
    } else if names.contains(&"..") || path.contains(char::is_control) {
        return Err(format!("{path:?} contains .. or a control character"));
    }
    let roots = spec.allowed_roots.iter().map(|root| parts(root)).chain(spec.allowed_roots.is_empty().then(Vec::new));
    // The outermost, because a root inside another is where a tenant can put a link.
    let root = roots.filter(|root| names.len() > root.len() && names.starts_with(root)).min_by_key(Vec::len);
    let root = root.ok_or_else(|| format!("{path} is not below any of allowedRoots"))?;
    let (root, path) = (format!("/{}", root.join("/")), names[root.len()..].join("/"));
    Ok(DirectoryEntry { root, path, access: directory.access.clone() })
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};
    use serde_json::json;

    use super::*;

    fn resolved(namespace: &str, base: Option<&str>) -> (Vec<String>, Vec<String>) {
        let spec = json!({"allowedRoots": ["/data"], "forEach": {"statefulSets": {"namespacePrefix": "user"}},
            "directories": [{"underAnnotation": "good", "path": "a"}, {"underAnnotation": "base", "path": "b"}]});
        let annotations = [("good", Some("/data")), ("base", base)]
            .into_iter()
            .filter_map(|(key, value)| Some((key.into(), value?.into())));
        let set = StatefulSet { namespace: namespace.into(), annotations: annotations.collect(), ..Default::default() };
        let (entries, failures) = entries(&serde_json::from_value(spec).unwrap(), &[set.into()]);
        (entries.iter().map(DirectoryEntry::full_path).collect(), failures)
    }

    #[test]
    fn a_prefix_ends_at_a_dash() {
        let counts = ["user", "user-ann", "username"].map(|namespace| resolved(namespace, Some("/data//x/")).0.len());
        assert_eq!(counts, [2, 2, 0]);
    }

    #[test]
    fn one_bad_annotation_keeps_all_of_its_sets_directories_back() {
        for (base, why) in [
            (None, "lacks the annotation base"),
            (Some("data"), "not an absolute path"),
            (Some("/database"), "not below"),
            (Some("/data/../etc"), "contains .."),
            (Some("/data/a\n"), "control character"),
        ] {
            let (paths, failures) = resolved("user", base);
            assert!(paths.is_empty() && failures[0].contains(why), "{failures:?}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn no_annotation_leads_out_of_the_root(base in r"(/data)?(/|\.|\.\.|data|x){0,6}") {
            for path in resolved("user", Some(&base)).0 {
                prop_assert!(path.starts_with("/data/") && path[1..].split('/').all(|part| !["", ".", ".."].contains(&part)));
            }
        }
    }
}
