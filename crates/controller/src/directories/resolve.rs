//! From a NodeDirectory and the StatefulSets to paths below allowed roots. It does no I/O.

use std::{collections::BTreeMap, sync::Arc};

use api::{
    Explain,
    node_directory::{Directory, DirectoryEntry, NodeDirectorySpec},
    selector::Labels,
    text::parts,
};
use k8s_openapi::api::{apps::v1 as apps, core::v1::ObjectReference};
use runtime::Cached;

use crate::budget::json_size;

/// A tenant's paths go into every StorageNode, whose size is limited.
const LONGEST_PATH: usize = 512;
/// What one namespace's entries of one NodeDirectory may take there.
const NAMESPACE_BYTES: usize = 32 << 10;

#[derive(Debug, Default, PartialEq)]
pub(super) struct StatefulSet {
    pub(super) namespace: String,
    pub(super) name: String,
    uid: Option<String>,
    labels: Labels,
    annotations: Labels,
}

impl Cached for StatefulSet {
    type Source = apps::StatefulSet;

    fn from_source(set: apps::StatefulSet) -> Option<Self> {
        let meta = set.metadata;
        let mut annotations = meta.annotations.unwrap_or_default();
        // We keep only enough of a value to tell that it is too long for a path.
        for value in annotations.values_mut() {
            *value = value.chars().take(LONGEST_PATH + 1).collect();
        }
        Some(Self {
            namespace: meta.namespace?,
            name: meta.name?,
            uid: meta.uid,
            labels: meta.labels.unwrap_or_default(),
            annotations,
        })
    }
}

impl StatefulSet {
    pub(super) fn is_selected_by(&self, spec: &NodeDirectorySpec) -> bool {
        let Some(wanted) = spec.for_each.as_ref().map(|each| &each.stateful_sets) else { return false };
        let has_prefix =
            |prefix: &String| format!("{}-", self.namespace).starts_with(&format!("{}-", prefix.trim_end_matches('-')));
        wanted.selector.matches(&self.labels)
            && wanted.name.as_ref().is_none_or(|name| *name == self.name)
            && wanted.namespace_prefix.as_ref().is_none_or(has_prefix)
    }

    pub(super) fn reference(&self) -> ObjectReference {
        let reference = api::builtin::reference("StatefulSet", Some(&self.namespace), &self.name, self.uid.as_deref());
        ObjectReference { api_version: Some("apps/v1".into()), ..reference }
    }
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub(super) enum Error {
    #[error("it lacks the annotation {0}")]
    AnnotationMissing(String),
    #[error("its annotation {0} is not an absolute path")]
    AnnotationRelative(String),
    #[error("its namespace has too many directories")]
    NamespaceFull,
    #[error("a path is longer than {LONGEST_PATH} bytes")]
    TooLong,
    #[error("{0:?} contains .. or a control character")]
    NotPlain(String),
    #[error("{0} is not below any of allowedRoots")]
    OutsideRoots(String),
}

impl Explain for Error {
    fn cure(&self) -> Option<String> {
        (*self == Self::NamespaceFull).then(|| "use shorter paths, or fewer StatefulSets".into())
    }
}

/// Each item has the StatefulSet that it is for, unless the NodeDirectory gives its whole path.
#[derive(Default)]
pub(super) struct Resolved {
    pub(super) entries: Vec<(DirectoryEntry, Option<Arc<StatefulSet>>)>,
    pub(super) failures: Vec<(Error, Option<Arc<StatefulSet>>)>,
}

/// A StatefulSet gets all of its directories or none.
pub(super) fn resolve(spec: &NodeDirectorySpec, sets: &[Arc<StatefulSet>]) -> Resolved {
    let mut resolved = Resolved::default();
    for directory in spec.directories.iter().filter(|directory| directory.under_annotation.is_none()) {
        match confine(spec, &directory.path, directory) {
            Ok(entry) => resolved.entries.push((entry, None)),
            Err(error) => resolved.failures.push((error, None)),
        }
    }
    let mut bytes_by_namespace: BTreeMap<&str, usize> = BTreeMap::new();
    for set in sets.iter().filter(|set| set.is_selected_by(spec)) {
        let within_limit = |entries: Vec<DirectoryEntry>| {
            let bytes = bytes_by_namespace.entry(&set.namespace).or_default();
            *bytes += entries.iter().map(json_size).sum::<usize>();
            if *bytes > NAMESPACE_BYTES { Err(Error::NamespaceFull) } else { Ok(entries) }
        };
        match entries_of(set, spec).and_then(within_limit) {
            Ok(entries) => resolved.entries.extend(entries.into_iter().map(|entry| (entry, Some(set.clone())))),
            Err(error) => resolved.failures.push((error, Some(set.clone()))),
        }
    }
    resolved
}

fn entries_of(set: &StatefulSet, spec: &NodeDirectorySpec) -> Result<Vec<DirectoryEntry>, Error> {
    let mut entries = Vec::new();
    for directory in &spec.directories {
        let Some(key) = &directory.under_annotation else { continue };
        let base = set.annotations.get(key).ok_or_else(|| Error::AnnotationMissing(key.clone()))?;
        if !base.starts_with('/') {
            return Err(Error::AnnotationRelative(key.clone()));
        }
        entries.push(confine(spec, &format!("{base}/{}", directory.path), directory)?);
    }
    Ok(entries)
}

/// Starts the entry from a root further out, if another NodeDirectory has one: tenants write below that.
pub(super) fn from_outermost(entry: DirectoryEntry, roots: &[&String]) -> DirectoryEntry {
    let full = entry.full_path();
    let own = parts(&entry.root);
    let depth = roots.iter().map(|root| parts(root)).filter(|root| own.starts_with(root)).map(|root| root.len()).min();
    let names = parts(&full);
    let (root, path) = names.split_at(depth.unwrap_or(own.len()));
    DirectoryEntry { root: format!("/{}", root.join("/")), path: path.join("/"), access: entry.access.clone() }
}

/// Splits the path into an allowed root and the rest.
fn confine(spec: &NodeDirectorySpec, path: &str, directory: &Directory) -> Result<DirectoryEntry, Error> {
    let names = parts(path);
    if path.len() > LONGEST_PATH {
        return Err(Error::TooLong);
    }
    if names.contains(&"..") || path.contains(char::is_control) {
        return Err(Error::NotPlain(path.into()));
    }
    let mut roots = Vec::from_iter(spec.allowed_roots.iter().map(|root| parts(root)));
    if roots.is_empty() {
        roots.push(parts("/"));
    }
    // The outermost, because a root inside another is where a tenant can put a link.
    let root =
        roots.into_iter().filter(|root| names.len() > root.len() && names.starts_with(root)).min_by_key(Vec::len);
    let root = root.ok_or_else(|| Error::OutsideRoots(path.into()))?;
    Ok(DirectoryEntry {
        root: format!("/{}", root.join("/")),
        path: names[root.len()..].join("/"),
        access: directory.access.clone(),
    })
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
        let Resolved { entries, failures } = resolve(&serde_json::from_value(spec).unwrap(), &[set.into()]);
        (
            entries.iter().map(|(entry, _)| entry.full_path()).collect(),
            failures.iter().map(|(error, _)| error.to_string()).collect(),
        )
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
        #![proptest_config(testkit::seeded())]

        #[test]
        fn no_annotation_leads_out_of_the_root(base in r"(/data)?(/|\.|\.\.|data|x){0,6}") {
            for path in resolved("user", Some(&base)).0 {
                prop_assert!(path.starts_with("/data/") && path[1..].split('/').all(|part| !["", ".", ".."].contains(&part)));
            }
        }
    }
}
