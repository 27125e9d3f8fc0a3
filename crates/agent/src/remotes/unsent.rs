//! Reports the files that pods wrote and that an rclone client could not upload. They stay in its cache on the node.
//! A note on disk says where that is, so the report outlives the helper, the agent and a reboot.

use std::{
    collections::BTreeMap,
    fs, io,
    path::{Path, PathBuf},
};

use api::node_remotes::{CACHES_DIR, CLAIM_DEPTH, UnsentFiles};
use host::{Context, dir::Dir};
use keeper::{
    protocol::{Report, Role},
    rclone,
};
use serde::{Deserialize, Serialize};

use super::{caches, view::View};
use crate::keepers::Keeper;

/// The status writer limits their length.
const MOST_EXAMPLES: usize = 50;

#[derive(Serialize, Deserialize)]
struct Note {
    filesystem: String,
    directory: PathBuf,
    /// Where the client had its caches before an edit. What lies there must not be forgotten.
    former: Vec<PathBuf>,
}

/// How to find out which files count as unsent.
#[derive(Debug, PartialEq)]
enum Search<'a> {
    RepeatLastReport,
    /// Search every cache but these, whose clients are uploading them well.
    AllCachesBut(Vec<&'a str>),
}

fn plan_search<'a>(view: &View<'a>, last_report: Option<&UnsentFiles>) -> Search<'a> {
    // A client that is starting is about to take over what its predecessor has left.
    let is_starting = |keeper: &Keeper| {
        let report = &keeper.report;
        keeper.role != Role::Relieved && !report.serving && !report.flushing && report.problem.is_none()
    };
    if view.leader().is_none() && view.keepers.iter().any(is_starting) {
        return Search::RepeatLastReport;
    }
    // A helper that runs only for such files is deleted as soon as they are no longer reported.
    let runs_only_for_them = !view.is_in_use() && last_report.is_some_and(|files| files.waiting > 0);
    if runs_only_for_them {
        return Search::AllCachesBut(Vec::new());
    }
    let uploads_well = |report: &&Report| (report.serving || report.flushing) && !report.uploads.stalled;
    let reports = view.keepers.iter().map(|keeper| &keeper.report).filter(uploads_well);
    Search::AllCachesBut(reports.filter_map(|report| report.cache.as_ref()?.current.as_deref()).collect())
}

/// What the client's caches hold that could not be uploaded. `home` is the driver's directory.
pub(super) fn find(
    home: &Path,
    client: &str,
    view: &View,
    last_report: Option<&UnsentFiles>,
) -> host::Result<Option<UnsentFiles>> {
    // Kubelet makes this directory for the first helper that runs rclone.
    let Some(notes) = Dir::root(Path::new("/"))?.resolve(&home.join(CACHES_DIR))? else { return Ok(None) };
    let name = format!("{client}.json");
    let mut note: Option<Note> = notes.read(&name)?.and_then(|text| serde_json::from_slice(&text).ok());
    let mut writers = view.keepers.iter().filter(|keeper| keeper.role == Role::Writer);
    if let Some(grant) = view.grant
        && let Some(directory) = writers.find_map(|keeper| caches::directory_of(keeper, view.table.mounts))
        && note.as_ref().is_none_or(|old| old.directory != directory)
    {
        note = Some(Note::new(&grant.filesystem, directory, note));
        notes.replace(&name, serde_json::json!(note).to_string().as_bytes())?;
        notes.sync()?;
    }
    let Some(note) = note else { return Ok(None) };

    if view.keepers.is_empty() && view.fronts.is_empty() {
        // No front is left to write them again, as after a reboot.
        keeper::fuse::held::settle(&note.directory, None, &[])
            .context(|| "keep the files that were held for a front")?;
    }
    let Search::AllCachesBut(skipped) = plan_search(view, last_report) else { return Ok(last_report.cloned()) };
    let found = note.search(&skipped).context(|| format!("look through {}", note.directory.display()))?;
    if found.is_none() && view.keepers.is_empty() && view.grant.is_none() {
        notes.remove_file(&name)?;
    }
    Ok(found)
}

impl Note {
    fn new(filesystem: &str, directory: PathBuf, old: Option<Self>) -> Self {
        let mut note = Self { filesystem: filesystem.into(), directory, former: Vec::new() };
        let earlier = old.into_iter().flat_map(|old| [vec![old.directory], old.former].concat());
        let may_have_files = |directory: &PathBuf| !matches!(note.search_in(directory, &[]), Ok(None));
        note.former = earlier.filter(|directory| *directory != note.directory).filter(may_have_files).collect();
        note
    }

    /// Reports one directory at a time. The present one comes first, because a helper must run for its files.
    fn search(&self, skipped: &[&str]) -> io::Result<Option<UnsentFiles>> {
        for directory in std::iter::once(&self.directory).chain(&self.former) {
            if let Some(found) = self.search_in(directory, skipped)? {
                return Ok(Some(found));
            }
        }
        Ok(None)
    }

    fn search_in(&self, directory: &Path, skipped: &[&str]) -> io::Result<Option<UnsentFiles>> {
        let mut waiting = Vec::new();
        let mut kept = Vec::new();
        for entry in rclone::if_present(fs::read_dir(directory))?.into_iter().flatten() {
            let cache = entry?.path();
            if cache.ends_with(rclone::KEPT) {
                // Each kept file lies under a directory that is named for the time when it was kept.
                let without_time = |path: PathBuf| path.iter().skip(1).collect::<PathBuf>();
                kept.extend(rclone::files_in(&cache)?.into_iter().map(without_time));
            } else if cache.is_dir() && !skipped.iter().any(|name| cache.ends_with(name)) {
                waiting.extend(rclone::unsent_paths(&cache)?);
            }
        }
        if waiting.is_empty() && kept.is_empty() {
            return Ok(None);
        }
        Ok(Some(UnsentFiles {
            filesystem: self.filesystem.clone(),
            directory: directory.display().to_string(),
            waiting: waiting.len() as u32,
            kept: kept.len() as u32,
            examples: examples([kept, waiting].concat()),
            retry_waits: None,
            in_former_cache: directory != self.directory,
        }))
    }
}

/// One path for each claim's directory, up to the limit.
fn examples(mut paths: Vec<PathBuf>) -> Vec<String> {
    paths.sort();
    for depth in (1..=CLAIM_DEPTH).rev() {
        let mut by_directory = BTreeMap::new();
        for path in paths {
            let directory: PathBuf = path.parent().unwrap_or(&path).iter().take(depth).collect();
            by_directory.entry(directory).or_insert(path);
        }
        paths = by_directory.into_values().collect();
        if paths.len() <= MOST_EXAMPLES {
            break;
        }
    }
    paths.iter().take(MOST_EXAMPLES).map(|path| path.to_string_lossy().into_owned()).collect()
}

#[cfg(test)]
mod tests {
    use keeper::protocol::CachePlace;

    use super::{super::fixture::*, *};

    #[test]
    fn files_count_as_unsent_unless_a_client_that_pods_use_is_uploading_them() {
        let cache = CachePlace { device: [8, 1], directory: "/caches".into(), current: Some("current".into()) };
        let rclone = || writer("a").with(|report| report.cache = Some(cache.clone()));
        let starting = || rclone().with(|report| report.serving = false);
        let failing = starting().with(|report| report.problem = Some("wrong keys".into()));
        let idle = |keeper| Scene::new(vec![keeper]);
        let in_use = |keeper| idle(keeper).mounted_by("pod", "a.1");
        let waiting = UnsentFiles { waiting: 1, ..Default::default() };
        let all = || Search::AllCachesBut(vec![]);
        let only_leftovers = || Search::AllCachesBut(vec!["current"]);
        for (case, scene, last_report, expected) in [
            ("uploads move", in_use(rclone()), Some(&waiting), only_leftovers()),
            ("uploads have stalled", in_use(rclone().uploading(1, true)), None, all()),
            (
                "it uploads after its last pod",
                idle(starting().with(|report| report.flushing = true)),
                None,
                only_leftovers(),
            ),
            ("it runs only for reported files", idle(rclone()), Some(&waiting), all()),
            ("it is starting", in_use(starting()), None, Search::RepeatLastReport),
            ("it cannot start", in_use(failing), None, all()),
            ("no helper runs", Scene::new(vec![]), None, all()),
        ] {
            assert_eq!(plan_search(&scene.view(), last_report), expected, "{case}");
        }
    }

    #[test]
    fn files_in_a_former_cache_are_not_forgotten_and_hide_no_others() {
        let top = tempfile::tempdir().unwrap();
        let [old, empty, new] = ["old", "empty", "new"].map(|name| top.path().join(name));
        let keep_a_file = |directory: &Path| {
            fs::create_dir_all(directory.join("kept/time")).unwrap();
            fs::write(directory.join("kept/time/f"), "").unwrap();
        };
        keep_a_file(&old);
        let note = [&old, &empty, &new]
            .into_iter()
            .fold(None, |note, directory| Some(Note::new("fs", directory.clone(), note)));
        let note = note.unwrap();
        let reported =
            || note.search(&[]).unwrap().map(|files| (PathBuf::from(files.directory), files.in_former_cache));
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
