//! Files that pods wrote and that an rclone client could not upload. They stay in its cache on the node, so a
//! note says where that is: the report outlives the helper, the agent and a reboot.

use std::{
    collections::BTreeMap,
    fs, io,
    path::{Path, PathBuf},
};

use api::node_remotes::{CACHES_DIR, UnsentFiles};
use host::{Context, DeviceNumber, dir::Dir, mountinfo::Mount};
use keeper::{
    protocol::{Report, Role},
    rclone,
};
use serde::{Deserialize, Serialize};

use crate::{
    Agent,
    keepers::{self, Keeper},
};

const EXAMPLES: usize = 50;
const EXAMPLE_BYTES: usize = 400;
/// A claim's directory is at most this deep, unless its PersistentVolume was written by hand.
const CLAIM_DEPTH: usize = 2;

#[derive(Serialize, Deserialize)]
struct Note {
    filesystem: String,
    directory: PathBuf,
    /// Where the client had its caches before an edit. What lies there must not be forgotten.
    former: Vec<PathBuf>,
}

/// Where the keeper's caches are, among the node's `mounts`.
fn directory_of(keeper: &Keeper, mounts: &[Mount]) -> Option<PathBuf> {
    let place = keeper.report.cache.as_ref()?;
    let [major, minor] = place.device;
    let of_disk = mounts.iter().filter(|mount| mount.device == DeviceNumber { major, minor });
    let paths = of_disk.filter_map(|mount| Some(mount.point.join(place.directory.strip_prefix(&mount.root).ok()?)));
    paths.filter(|path| path.is_dir()).min_by_key(|path| path.as_os_str().len())
}

fn cache_of(keeper: &Keeper, mounts: &[Mount]) -> Option<PathBuf> {
    Some(directory_of(keeper, mounts)?.join(keeper.report.cache.as_ref()?.current.as_ref()?))
}

/// Whether the keeper's cache is known to hold nothing unsent.
pub(super) fn is_clean(keeper: &Keeper, mounts: &[Mount]) -> bool {
    cache_of(keeper, mounts).is_some_and(|cache| rclone::unsent(&cache).is_ok_and(|files| files.is_empty()))
}

/// The unsent files of the keeper's client, by their paths in the filesystem.
pub(super) fn of(keeper: &Keeper, mounts: &[Mount]) -> Vec<PathBuf> {
    cache_of(keeper, mounts).and_then(|cache| rclone::unsent_paths(&cache).ok()).unwrap_or_default()
}

/// Where the bytes belong of each file in this directory that the keeper's client still means to upload.
fn queued_in(keeper: &Keeper, mounts: &[Mount], directory: &Path) -> io::Result<Vec<PathBuf>> {
    cache_of(keeper, mounts).map_or(Ok(Vec::new()), |cache| rclone::dirty_in(&cache, directory))
}

/// Whether unsent files of this directory wait for the next start of the keeper's client.
pub(super) fn has_leftovers_in(keeper: &Keeper, mounts: &[Mount], directory: &Path) -> io::Result<bool> {
    let Some(caches) = directory_of(keeper, mounts) else { return Ok(false) };
    let current = cache_of(keeper, mounts);
    for entry in fs::read_dir(caches)? {
        let cache = entry?.path();
        if Some(&cache) != current.as_ref() && cache.is_dir() && !rclone::dirty_in(&cache, directory)?.is_empty() {
            return Ok(true);
        }
    }
    Ok(false)
}

/// What keeps a new pod from this directory for now, because an upload would undo what it writes or reads.
pub(super) fn in_the_way(
    agent: &Agent,
    client: &str,
    mounts: &[Mount],
    directory: &Path,
    writes: bool,
) -> io::Result<Option<&'static str>> {
    for keeper in agent.keepers.of(client).iter().filter(|keeper| keeper.is_setting_aside() || keeper.report.set_aside)
    {
        if queued_in(keeper, mounts, directory)?.iter().any(|bytes| keeper.is_setting_aside() || !bytes.exists()) {
            return Ok(Some("rclone has yet to give up its stalled uploads in it, which takes up to 5 minutes"));
        }
    }
    for keeper in agent.siblings_of(client).iter().filter(|_| writes) {
        // In this order, a file that is being taken over is not missed.
        if has_leftovers_in(keeper, mounts, directory)? || !queued_in(keeper, mounts, directory)?.is_empty() {
            return Ok(Some("another client on the node has files in it that are not uploaded yet"));
        }
    }
    Ok(None)
}

/// What the client's caches hold that could not be uploaded. `reported` is what they held at the last look.
pub(super) fn look(
    agent: &Agent,
    client: &str,
    filesystem: Option<&str>,
    keepers: &[Keeper],
    mounts: &[Mount],
    in_use: bool,
    reported: Option<&UnsentFiles>,
) -> host::Result<Option<UnsentFiles>> {
    // Each helper of rclone has a directory made there.
    let Some(notes) = Dir::root(Path::new("/"))?.resolve(&agent.config.home().join(CACHES_DIR))? else {
        return Ok(None);
    };
    let name = format!("{client}.json");
    let mut note: Option<Note> = notes.read(&name)?.and_then(|text| serde_json::from_slice(&text).ok());
    let mut writers = keepers.iter().filter(|keeper| keeper.role == Role::Writer);
    if let Some((filesystem, directory)) = filesystem.zip(writers.find_map(|keeper| directory_of(keeper, mounts)))
        && note.as_ref().is_none_or(|old| old.directory != directory)
    {
        note = Some(Note::new(filesystem, directory, note));
        notes.replace(&name, serde_json::json!(note).to_string().as_bytes())?;
        notes.sync()?;
    }
    let Some(note) = note else { return Ok(None) };

    // One that is starting is about to take over what its predecessor has left.
    let is_starting = |keeper: &Keeper| {
        let report = &keeper.report;
        keeper.role != Role::Relieved && !report.serving && !report.flushing && report.problem.is_none()
    };
    if keepers.iter().any(is_starting) && keepers::leader(keepers).is_none() {
        return Ok(reported.cloned());
    }
    // A helper that runs only for such files goes as soon as they are no longer reported.
    let is_catching_up = !in_use && reported.is_some_and(|files| files.waiting > 0);
    let copes = |report: &&Report| (report.serving || report.flushing) && !report.uploads.stalled && !is_catching_up;
    let coping = keepers.iter().map(|keeper| &keeper.report).filter(copes);
    let left_out = Vec::from_iter(coping.filter_map(|report| report.cache.as_ref()?.current.as_deref()));
    let found = note.look(&left_out).context(|| format!("look through {}", note.directory.display()))?;
    if found.is_none() && keepers.is_empty() && filesystem.is_none() {
        notes.remove_file(&name)?;
    }
    Ok(found)
}

impl Note {
    fn new(filesystem: &str, directory: PathBuf, old: Option<Self>) -> Self {
        let mut note = Self { filesystem: filesystem.into(), directory, former: Vec::new() };
        let places = old.into_iter().flat_map(|old| [vec![old.directory], old.former].concat());
        let may_have_files = |place: &PathBuf| !matches!(note.look_in(place, &[]), Ok(None));
        note.former = places.filter(|place| *place != note.directory).filter(may_have_files).collect();
        note
    }

    /// One directory at a time. The present one comes first, because a helper must run for its files.
    fn look(&self, left_out: &[&str]) -> io::Result<Option<UnsentFiles>> {
        let mut places = std::iter::once(&self.directory).chain(&self.former);
        places.find_map(|place| self.look_in(place, left_out).transpose()).transpose()
    }

    fn look_in(&self, directory: &Path, left_out: &[&str]) -> io::Result<Option<UnsentFiles>> {
        let (mut waiting, mut kept) = (Vec::new(), Vec::new());
        for entry in rclone::if_present(fs::read_dir(directory))?.into_iter().flatten() {
            let cache = entry?.path();
            if cache.ends_with(rclone::KEPT) {
                let below_their_time = |path: PathBuf| path.iter().skip(1).collect::<PathBuf>();
                kept.extend(rclone::files_in(&cache)?.into_iter().map(below_their_time));
            } else if cache.is_dir() && left_out.iter().all(|name| !cache.ends_with(name)) {
                waiting.extend(rclone::unsent_paths(&cache)?);
            }
        }
        let found = UnsentFiles {
            filesystem: self.filesystem.clone(),
            directory: directory.display().to_string(),
            waiting: waiting.len() as u32,
            kept: kept.len() as u32,
            examples: examples([kept, waiting].concat()),
            retry_waits: None,
            in_former_cache: directory != self.directory,
        };
        Ok((!found.examples.is_empty()).then_some(found))
    }
}

/// One path for each claim's directory, as far as there is room.
fn examples(mut paths: Vec<PathBuf>) -> Vec<String> {
    paths.sort();
    for depth in (1..=CLAIM_DEPTH).rev() {
        let mut by_directory = BTreeMap::new();
        for path in paths {
            let directory: PathBuf = path.parent().unwrap_or(&path).iter().take(depth).collect();
            by_directory.entry(directory).or_insert(path);
        }
        paths = by_directory.into_values().collect();
        if paths.len() <= EXAMPLES {
            break;
        }
    }
    let shorten = |path: &PathBuf| {
        let mut text = path.to_string_lossy().into_owned();
        text.truncate(text.floor_char_boundary(EXAMPLE_BYTES));
        text
    };
    paths.iter().take(EXAMPLES).map(shorten).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn files_in_a_former_cache_are_not_forgotten_and_hide_no_others() {
        let top = tempfile::tempdir().unwrap();
        let [old, empty, new] = ["old", "empty", "new"].map(|name| top.path().join(name));
        let keep_a_file = |directory: &Path| {
            fs::create_dir_all(directory.join("kept/time")).unwrap();
            fs::write(directory.join("kept/time/f"), "").unwrap();
        };
        keep_a_file(&old);
        let note =
            [&old, &empty, &new].into_iter().fold(None, |note, place| Some(Note::new("fs", place.clone(), note)));
        let note = note.unwrap();
        let reported = || note.look(&[]).unwrap().map(|files| (PathBuf::from(files.directory), files.in_former_cache));
        assert_eq!(note.former.len(), 1);
        assert_eq!(reported(), Some((old, true)));
        keep_a_file(&new);
        assert_eq!(reported(), Some((new, false)));
    }

    #[test]
    fn one_claims_many_files_do_not_hide_anothers() {
        let many = (0..200).map(|number| PathBuf::from(format!("pvc-a/{number}/f")));
        assert_eq!(examples(many.chain(["pvc-b/f".into()]).collect()), ["pvc-a/0/f", "pvc-b/f"]);
        assert_eq!(examples(["team/a/1", "team/a/2", "team/b/1"].map(Into::into).into()), ["team/a/1", "team/b/1"]);
    }
}
