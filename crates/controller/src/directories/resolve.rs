//! From a NodeDirectory and the StatefulSets to paths below allowed roots. It does no I/O.

use std::{collections::BTreeMap, sync::Arc};

use api::{
    node_directory::{Directory, DirectoryEntry, NodeDirectorySpec, StatefulSets},
    selector::Labels,
    text::parts,
};
use k8s_openapi::api::apps::v1 as apps;
use runtime::Cached;

/// A tenant's paths go into every StorageNode, whose size is limited.
const LONGEST_PATH: usize = 512;
const NAMESPACE_BYTES: usize = 32 << 10;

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
    let (mut entries, mut failures, mut used) = (Vec::new(), Vec::new(), BTreeMap::new());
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
        let fits = |own: Vec<DirectoryEntry>| {
            let bytes: &mut usize = used.entry(&set.namespace).or_default();
            *bytes += own.iter().map(weight).sum::<usize>();
            if *bytes > NAMESPACE_BYTES { Err("its namespace has too many directories".into()) } else { Ok(own) }
        };
        match own.map(resolve).collect::<Result<Vec<_>, _>>().and_then(fits) {
            Ok(own) => entries.extend(own),
            Err(why) => failures.push(format!("StatefulSet {}/{}: {why}", set.namespace, set.name)),
        }
    }
    (entries, failures)
}

/// About what it takes as JSON.
pub(super) fn weight(entry: &DirectoryEntry) -> usize {
    2 * (entry.root.len() + entry.path.len()) + 80
}

/// Starts the entry from a root further out, if another NodeDirectory has one: tenants write below that.
pub(super) fn from_outermost(entry: DirectoryEntry, roots: &[&String]) -> DirectoryEntry {
    let (full, own) = (entry.full_path(), parts(&entry.root));
    let depth = roots.iter().map(|root| parts(root)).filter(|root| own.starts_with(root)).map(|root| root.len()).min();
    let names = parts(&full);
    let (root, path) = names.split_at(depth.unwrap_or(own.len()));
    DirectoryEntry { root: format!("/{}", root.join("/")), path: path.join("/"), access: entry.access.clone() }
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
    use proptest::prelude::*;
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
    fn a_root_inside_another_is_not_trusted() {
        let entry = DirectoryEntry { root: "/data/t/cache".into(), path: "x".into(), access: Default::default() };
        let moved = from_outermost(entry, &[&"/dat".into(), &"/data/".into(), &"/data/t/cache".into()]);
        assert_eq!([moved.root, moved.path], ["/data", "t/cache/x"]);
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
        #![proptest_config(lab::seeded())]

        #[test]
        fn no_annotation_leads_out_of_the_root(base in r"(/data)?(/|\.|\.\.|data|x){0,6}") {
            for path in resolved("user", Some(&base)).0 {
                prop_assert!(path.starts_with("/data/") && path[1..].split('/').all(|part| !["", ".", ".."].contains(&part)));
            }
        }
    }
}
