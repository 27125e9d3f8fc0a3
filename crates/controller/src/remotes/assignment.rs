//! Which of a node's clients serves a pod's volume. Read-only volumes have clients of their own, whose whole
//! filesystem is read-only. No two clients that could undo each other's writes get the same files.

use std::{collections::BTreeSet, path::Path};

use api::{
    names::digest,
    node_remotes::{RemoteClient, RemoteUser},
};

const READERS: &str = "ro-";

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Division {
    PerNode,
    /// For clients that see each other's writes.
    PerVolume,
    /// The same for a bucket's, where volumes whose directories overlap share a client.
    PerDirectory,
    /// Two clients would share a cache, so there is only ever one.
    OneCache,
}

pub(super) struct Request<'a> {
    pub(super) filesystem: &'a str,
    pub(super) user: &'a RemoteUser,
    pub(super) read_only: bool,
    pub(super) division: Division,
}

/// The name of a filesystem's client if a node has one, and if it has one for this volume or directory.
pub(super) fn writers_of(filesystem: &str, part: &str) -> [String; 2] {
    [digest(filesystem), digest(&format!("{filesystem}/{part}"))]
}

pub(super) fn is_for_readers(client: &str) -> bool {
    client.starts_with(READERS)
}

impl Request<'_> {
    /// The client's name, and why the pod must wait if so. `granted` is what the node has, and is about to get.
    pub(super) fn assign(&self, granted: &[&RemoteClient]) -> (String, Option<String>) {
        let ours =
            || granted.iter().filter(|client| client.filesystem == self.filesystem && !client.is_shared_volume());
        let serves = |client: &RemoteClient, is_meant: &dyn Fn(&RemoteUser) -> bool| {
            client.users.iter().any(|user| user.refusal.is_none() && is_meant(user))
        };
        // A mount cannot move from one client to another.
        let is_this = |user: &RemoteUser| user.pod == self.user.pod && user.volume == self.user.volume;
        if let Some(present) = ours().find(|client| serves(client, &is_this)) {
            return (present.name.clone(), None);
        }

        let overlaps = |user: &RemoteUser| {
            let (theirs, ours) = (Path::new(&user.path), Path::new(&self.user.path));
            theirs.starts_with(ours) || ours.starts_with(theirs)
        };
        let is_rival = |client: &RemoteClient| match self.division {
            Division::PerNode | Division::PerVolume => false,
            Division::PerDirectory => !self.read_only && !is_for_readers(&client.name) && serves(client, &overlaps),
            Division::OneCache => serves(client, &|_| true),
        };
        let rivals = BTreeSet::from_iter(ours().filter(|client| is_rival(client)).map(|client| &client.name));
        // A pod that has been refused since it started still has its mount.
        if let Some(had) = ours().find(|client| client.users.iter().any(is_this))
            && (self.user.refusal.is_some() || rivals.iter().all(|rival| **rival == had.name))
        {
            return (had.name.clone(), None);
        }
        match Vec::from_iter(rivals)[..] {
            [] => (self.own_name(), None),
            [only] if is_for_readers(only) == self.read_only => (only.clone(), None),
            _ => (self.own_name(), Some(self.conflict())),
        }
    }

    fn own_name(&self) -> String {
        let part = if self.division == Division::PerVolume { &self.user.volume } else { &self.user.path };
        let [of_node, of_part] = writers_of(self.filesystem, part);
        let name = if matches!(self.division, Division::PerNode | Division::OneCache) { of_node } else { of_part };
        if self.read_only { format!("{READERS}{name}") } else { name }
    }

    fn conflict(&self) -> String {
        let Self { filesystem, .. } = self;
        match self.division {
            Division::OneCache => format!(
                "the volume needs a second client of RemoteFilesystem {filesystem} on this node, which would share the \
                 first one's cache; run the pod on another node, or make that cache an emptyDir"
            ),
            _ => format!(
                "the volume's directory holds those of several clients of RemoteFilesystem {filesystem} on this node, \
                 and they would undo each other's writes; run the pod on another node, or make the volume ReadOnlyMany"
            ),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each volume is a path, with `!` in front if it is read-only. Returns a letter for each one's client, or `-`.
    fn clients_of(division: Division, volumes: &[&str]) -> String {
        let mut granted: Vec<RemoteClient> = Vec::new();
        let mut letters = String::new();
        for (number, volume) in volumes.iter().enumerate() {
            let path = volume.trim_start_matches('!').into();
            let user = RemoteUser { pod: "p".into(), volume: number.to_string(), path, ..RemoteUser::default() };
            let request = Request { filesystem: "f", user: &user, read_only: volume.starts_with('!'), division };
            let (name, None) = request.assign(&Vec::from_iter(&granted)) else {
                letters.push('-');
                continue;
            };
            assert_eq!(is_for_readers(&name), request.read_only);
            let index = granted.iter().position(|client| client.name == name).unwrap_or(granted.len());
            if index == granted.len() {
                granted.push(RemoteClient { name, filesystem: "f".into(), ..RemoteClient::default() });
            }
            granted[index].users.push(user);
            letters.push(char::from(b'A' + index as u8));
        }
        letters
    }

    #[test]
    fn no_two_clients_write_one_file_or_one_cache() {
        for (division, volumes, clients) in [
            (Division::PerNode, &["a", "b", "!a", "!b"][..], "AABB"),
            (Division::PerVolume, &["", "", "a"], "ABC"),
            (Division::PerDirectory, &["a", "ab", "a", "a/b", "!a"], "ABAAC"),
            (Division::PerDirectory, &["a", "", "b"], "AAA"),
            (Division::PerDirectory, &["a", "b", "", "!"], "AB-C"),
            (Division::OneCache, &["a", "b", "!c"], "AA-"),
            (Division::OneCache, &["!a", "!b", "c"], "AA-"),
        ] {
            assert_eq!(clients_of(division, volumes), clients, "{division:?} {volumes:?}");
        }
    }

    #[test]
    fn a_pod_keeps_the_client_that_it_has_even_while_it_is_refused() {
        for (was_refused, is_refused) in [(false, false), (false, true), (true, true), (true, false)] {
            let user = |refused: bool| RemoteUser {
                pod: "p".into(),
                volume: "v".into(),
                refusal: refused.then(|| "no".into()),
                ..RemoteUser::default()
            };
            let users = vec![user(was_refused)];
            let had = RemoteClient { name: "old".into(), filesystem: "f".into(), users, ..Default::default() };
            let request =
                Request { filesystem: "f", user: &user(is_refused), read_only: true, division: Division::PerNode };
            assert_eq!(request.assign(&[&had]), ("old".into(), None));
        }
    }
}
