//! Which of a node's clients serves a pod's volume. Read-only volumes have clients of their own, whose whole
//! filesystem is read-only. No two clients that could undo each other's writes get the same files.

use std::{collections::BTreeSet, path::Path};

use api::{
    Problem,
    names::digest,
    node_remotes::{RemoteClient, RemoteUser},
};

const READERS: &str = "ro-";

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Division {
    PerNode,
    /// For clients that see each other's writes.
    PerVolume,
    /// For a bucket's clients, which do not. Volumes whose directories overlap share a client.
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

/// The two names that a writing client can have: for the whole node, and for one volume or directory.
pub(super) fn writers_of(filesystem: &str, part: &str) -> [String; 2] {
    [digest(filesystem), digest(&format!("{filesystem}/{part}"))]
}

pub(super) fn is_for_readers(client: &str) -> bool {
    client.starts_with(READERS)
}

impl Request<'_> {
    /// The client's name, and why the pod must wait if so. `granted` is what the node has, and is about to get.
    pub(super) fn assign(&self, granted: &[&RemoteClient]) -> (String, Option<Problem>) {
        let is_ours = |client: &&RemoteClient| client.filesystem == self.filesystem && !client.is_shared_volume();
        let clients = Vec::from_iter(granted.iter().copied().filter(is_ours));
        let is_this_user = |user: &RemoteUser| user.pod == self.user.pod && user.volume == self.user.volume;
        // A mount cannot move from one client to another.
        if let Some(present) = clients.iter().find(|client| served_users(client).any(is_this_user)) {
            return (present.name.clone(), None);
        }

        let must_share =
            BTreeSet::from_iter(clients.iter().filter(|client| self.must_share(client)).map(|client| &client.name));
        // A pod that has been refused since it started still has its mount.
        if let Some(earlier) = clients.iter().find(|client| client.users.iter().any(is_this_user))
            && (self.user.refusal.is_some() || must_share.iter().all(|name| **name == earlier.name))
        {
            return (earlier.name.clone(), None);
        }
        match Vec::from_iter(must_share)[..] {
            [] => (self.own_name(), None),
            [only] if is_for_readers(only) == self.read_only => (only.clone(), None),
            _ => (self.own_name(), Some(self.conflict())),
        }
    }

    /// Whether a second client beside this one would be unsafe for the volume.
    fn must_share(&self, client: &RemoteClient) -> bool {
        let ours = Path::new(&self.user.path);
        let overlaps = |user: &RemoteUser| Path::new(&user.path).starts_with(ours) || ours.starts_with(&user.path);
        let both_write = !self.read_only && !is_for_readers(&client.name);
        match self.division {
            Division::PerNode | Division::PerVolume => false,
            Division::PerDirectory => both_write && served_users(client).any(overlaps),
            Division::OneCache => served_users(client).next().is_some(),
        }
    }

    fn own_name(&self) -> String {
        let part = if self.division == Division::PerVolume { &self.user.volume } else { &self.user.path };
        let [of_node, of_part] = writers_of(self.filesystem, part);
        let name = if matches!(self.division, Division::PerNode | Division::OneCache) { of_node } else { of_part };
        if self.read_only { format!("{READERS}{name}") } else { name }
    }

    fn conflict(&self) -> Problem {
        let Self { filesystem, .. } = self;
        let (cause, other_cure) = if self.division == Division::OneCache {
            let cause = format!(
                "the volume needs a second client of RemoteFilesystem {filesystem} on this node, which would share the \
                 first one's cache"
            );
            (cause, "make that cache an emptyDir")
        } else {
            let cause = format!(
                "the volume's directory holds those of several clients of RemoteFilesystem {filesystem} on this node, \
                 and they would undo each other's writes"
            );
            (cause, "make the volume ReadOnlyMany")
        };
        Problem::new("ClientConflict", cause).with_cure(format!("run the pod on another node, or {other_cure}"))
    }
}

fn served_users(client: &RemoteClient) -> impl Iterator<Item = &RemoteUser> {
    client.users.iter().filter(|user| user.refusal.is_none())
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
