//! Size budgets for the parts of the status, in bytes of JSON. The entries of a part share its budget equally,
//! so one tenant cannot crowd out another. Each entry stays, with its flags and counts, the fact that it has a problem,
//! and the claim of each orphan. If an example of unsent files is cut, only its RemoteFilesystem is warned, not its claim.

use std::path::Path;

use api::{
    Problem,
    names::digest,
    node_directory::{DirectoryReport, LISTED_FAILURES},
    node_exports::ExportReport,
    node_remotes::ClientReport,
    node_repairs::Repairs,
    orphan::LISTED_ORPHANS,
    storage_node::{PoolReport, StorageNodeStatus},
};
use serde::Serialize;

const KIB: usize = 1024;

// These add up to 412 KiB. That leaves 100 KiB of 512 KiB, a third of etcd's limit, for what is never cut.
/// Enough for one pool to list `LISTED_ORPHANS` orphans with names of the usual length.
const ORPHANS_BYTES: usize = 160 * KIB;
const POOL_TEXTS_BYTES: usize = 16 * KIB;
const CLIENT_TEXTS_BYTES: usize = 64 * KIB;
const EXAMPLES_BYTES: usize = 48 * KIB;
const LOST_FILES_BYTES: usize = 24 * KIB;
const EXPORT_TEXTS_BYTES: usize = 32 * KIB;
const DIRECTORY_PROBLEMS_BYTES: usize = 48 * KIB;
const FAILING_REPAIRS_BYTES: usize = 16 * KIB;
pub(super) const CONDITION_BYTES: usize = 4 * KIB;

/// Twice what an Event can show.
const LONGEST_TEXT: usize = 2 * KIB;
/// However many entries share a budget, each text keeps a few words.
const SHORTEST_TEXT: usize = 48;
/// For one text in a list of many.
const LONGEST_LIST_ITEM: usize = 512;
const LONGEST_EXAMPLE: usize = 400;
/// Stands for what was cut.
const ELLIPSIS: &str = "…";

/// Cuts each part down to its budget. A status that fits stays as it is.
pub(super) fn fit(status: &mut StorageNodeStatus) {
    fit_pools(&mut status.pools);
    fit_client_texts(&mut status.remotes);
    fit_examples(&mut status.remotes);
    fit_lost_files(&mut status.remotes);
    fit_exports(&mut status.exports);
    fit_directories(&mut status.directories);
    fit_repairs(&mut status.repairs);
}

fn fit_pools(pools: &mut [PoolReport]) {
    let text_bytes = text_share(POOL_TEXTS_BYTES, pools.iter().filter(|pool| pool.problem.is_some()).count());
    let orphans_bytes = share(ORPHANS_BYTES, pools.iter().filter(|pool| !pool.orphans.is_empty()).count());
    for pool in pools {
        (pool.problem, pool.cure) = shortened_fields(pool.to_problem(), text_bytes);
        let listed = count_that_fits(&pool.orphans, orphans_bytes).min(LISTED_ORPHANS);
        // An orphan that is not listed must still keep its claim from getting an empty volume.
        let claims = pool.orphans.drain(listed..).filter_map(|orphan| orphan.claim);
        pool.unlisted_claims.extend(claims.map(|claim| digest(&claim)));
        pool.unlisted_claims.sort();
        pool.unlisted_claims.dedup();
    }
}

fn fit_client_texts(clients: &mut [ClientReport]) {
    fn plain_texts(client: &mut ClientReport) -> impl Iterator<Item = &mut String> {
        let retry_waits = client.unsent.as_mut().and_then(|files| files.retry_waits.as_mut());
        [client.erase_problem.as_mut(), client.handover.as_mut(), retry_waits].into_iter().flatten()
    }
    let problems = clients.iter().filter(|client| client.problem.is_some()).count();
    let bytes = text_share(CLIENT_TEXTS_BYTES, problems + clients.iter_mut().flat_map(plain_texts).count());
    for client in clients {
        (client.problem, client.cure) = shortened_fields(client.to_problem(), bytes);
        for text in plain_texts(client) {
            *text = shorten(text, bytes);
        }
    }
}

fn fit_examples(clients: &mut [ClientReport]) {
    let bytes = share(EXAMPLES_BYTES, clients.iter().filter(|client| client.unsent.is_some()).count());
    for files in clients.iter_mut().filter_map(|client| client.unsent.as_mut()) {
        // Shorter paths for all claims are worth more than whole paths for some.
        let path_bytes = share(bytes, files.examples.len()).clamp(LONGEST_EXAMPLE / 4, LONGEST_EXAMPLE);
        for path in &mut files.examples {
            *path = shorten_path(path, path_bytes);
        }
        files.examples.truncate(count_that_fits(&files.examples, bytes));
    }
}

fn fit_lost_files(clients: &mut [ClientReport]) {
    let fronts = clients.iter_mut().filter_map(|client| client.front.as_mut());
    let lists = Vec::from_iter(fronts.map(|front| &mut front.lost).filter(|lost| !lost.is_empty()));
    let bytes = share(LOST_FILES_BYTES, lists.len());
    for lost in lists {
        let path_bytes = share(bytes, lost.len()).clamp(LONGEST_EXAMPLE / 4, LONGEST_EXAMPLE);
        for file in lost.iter_mut() {
            file.path = shorten_path(&file.path, path_bytes);
        }
        lost.truncate(count_that_fits(&lost[..], bytes));
    }
}

fn fit_exports(exports: &mut [ExportReport]) {
    let bytes = text_share(EXPORT_TEXTS_BYTES, exports.iter().filter(|export| export.problem.is_some()).count());
    for export in exports {
        (export.problem, export.cure) = shortened_fields(export.to_problem(), bytes);
    }
}

fn fit_directories(sets: &mut [DirectoryReport]) {
    let bytes = share(DIRECTORY_PROBLEMS_BYTES, sets.iter().filter(|set| !set.problems.is_empty()).count());
    for set in sets {
        for problem in &mut set.problems {
            *problem = shorten(problem, bytes.clamp(SHORTEST_TEXT, LONGEST_LIST_ITEM));
        }
        // With no problem at all, the set would count as ready.
        set.problems.truncate(count_that_fits(&set.problems, bytes).clamp(1, LISTED_FAILURES));
    }
}

fn fit_repairs(repairs: &mut Repairs) {
    for repair in &mut repairs.failing {
        repair.problem = shorten(&repair.problem, LONGEST_LIST_ITEM);
    }
    repairs.failing.truncate(count_that_fits(&repairs.failing, FAILING_REPAIRS_BYTES));
}

fn share(budget: usize, entries: usize) -> usize {
    budget / entries.max(1)
}

fn text_share(budget: usize, texts: usize) -> usize {
    share(budget, texts).clamp(SHORTEST_TEXT, LONGEST_TEXT)
}

fn json_size(value: &(impl Serialize + ?Sized)) -> usize {
    serde_json::to_vec(value).map_or(0, |json| json.len())
}

/// A control character takes six bytes in JSON.
fn text_size(text: &str) -> usize {
    json_size(text) - "\"\"".len()
}

/// How many of the first items fit into `budget`, each with its comma.
fn count_that_fits<T: Serialize>(items: impl IntoIterator<Item = T>, budget: usize) -> usize {
    let mut used = 0;
    let fitting = items.into_iter().take_while(|item| {
        used += json_size(item) + 1;
        used <= budget
    });
    fitting.count()
}

fn shortened_fields(problem: Option<Problem>, bytes: usize) -> (Option<String>, Option<String>) {
    Problem::to_status(problem.map(|problem| shorten_problem(problem, bytes)).as_ref())
}

/// A status holds the cure twice. It stays whole, or goes if it would leave too little for the cause.
pub(super) fn shorten_problem(problem: Problem, bytes: usize) -> Problem {
    let cure_bytes = |cure: &String| 2 * text_size(cure);
    let cure = problem.cure.filter(|cure| cure_bytes(cure) + SHORTEST_TEXT <= bytes);
    let cause = shorten(&problem.cause, bytes - cure.as_ref().map_or(0, cure_bytes));
    Problem { reason: problem.reason, cause, cure }
}

/// Cuts out the middle. The start of a message says what failed, and its end says why.
fn shorten(text: &str, bytes: usize) -> String {
    if text_size(text) <= bytes {
        return text.into();
    }
    let half = (bytes - ELLIPSIS.len()) / 2;
    let start = length_that_fits(text.chars(), half);
    let end = length_that_fits(text.chars().rev(), half);
    [&text[..start], ELLIPSIS, &text[text.len() - end..]].concat()
}

/// The length in UTF-8 of the first characters that take at most `bytes` in JSON.
fn length_that_fits(characters: impl Iterator<Item = char>, bytes: usize) -> usize {
    let mut used = 0;
    let fitting = characters.take_while(|character| {
        used += text_size(character.encode_utf8(&mut [0; 4]));
        used <= bytes
    });
    fitting.map(char::len_utf8).sum()
}

/// Drops whole names from the end. The path decides which claim is warned, and a part of one
/// directory's name can be the whole name of another claim's directory.
fn shorten_path(path: &str, bytes: usize) -> String {
    if text_size(path) <= bytes {
        return path.into();
    }
    let shorter = Path::new(path).ancestors().skip(1).filter(|parent| parent.as_os_str().len() < bytes);
    let mut candidates = shorter.map(|parent| parent.join(ELLIPSIS).to_string_lossy().into_owned());
    candidates.find(|candidate| text_size(candidate) <= bytes).unwrap_or_else(|| ELLIPSIS.into())
}

#[cfg(test)]
mod tests {
    use api::node_remotes::{FrontReport, Loss, LostFile};
    use api::{node_remotes::UnsentFiles, node_repairs::FailingRepair, orphan::Orphan};
    use serde_json::{from_value, json};

    use super::*;

    fn long_text() -> String {
        "é\u{1}\"".repeat(700)
    }

    fn long_problem() -> (Option<String>, Option<String>) {
        Problem::to_status(Some(&Problem::new("Broken", long_text()).with_cure("mend it")))
    }

    fn pool(orphans: usize, name_length: usize) -> PoolReport {
        let orphan = |number| Orphan {
            id: format!("pvc-{number:036}"),
            claim: Some(format!("namespace/{number:0name_length$}")),
            storage_class_name: "mountwright".into(),
            access_modes: vec!["ReadWriteOnce".into()],
            order: "u".repeat(36),
            ..Orphan::default()
        };
        let empty = from_value(json!({"name": "pool", "location": {"directory": "/pool"}})).unwrap();
        let (problem, cure) = long_problem();
        PoolReport { orphans: (0..orphans).map(orphan).collect(), problem, cure, ..empty }
    }

    fn client(examples: Vec<String>) -> ClientReport {
        let (problem, cure) = long_problem();
        let unsent =
            UnsentFiles { waiting: 7, kept: 3, examples, retry_waits: Some(long_text()), ..Default::default() };
        ClientReport {
            front: Some(FrontReport {
                lost: vec![LostFile { path: "x/".repeat(2000), cause: Loss::Replaced }; 50],
                ..Default::default()
            }),
            reason: Some("BackendFailing".into()),
            unchecked: true,
            just_repaired: true,
            name: "c".repeat(30),
            serving: true,
            in_use: true,
            erased: vec!["pvc-1".into()],
            handover: Some(long_text()),
            erase_problem: Some(long_text()),
            unsent: Some(unsent),
            old_secret: false,
            problem,
            cure,
        }
    }

    /// 8 pools with 2,400 orphans, 110 clients, 110 exports and 30 NodeDirectories, all with the longest texts.
    fn worst_status() -> StorageNodeStatus {
        let (problem, cure) = long_problem();
        let export = ExportReport { name: "e".repeat(30), answered: None, problem, cure };
        let set = DirectoryReport { name: "d".repeat(60), digest: digest(""), problems: vec![long_text(); 10] };
        let failing =
            vec![FailingRepair { of: "f".repeat(300), problem: long_text(), pods: vec!["u".repeat(36); 16] }; 110];
        StorageNodeStatus {
            pools: vec![pool(300, 253); 8],
            remotes: vec![client(vec!["directory/".repeat(100); 50]); 110],
            exports: vec![export; 110],
            directories: vec![set; 30],
            repairs: Repairs { failing, ..Default::default() },
            ..Default::default()
        }
    }

    #[test]
    fn the_worst_status_fits_and_keeps_all_that_the_controller_acts_on() {
        let mut status = worst_status();
        fit(&mut status);
        assert!(json_size(&status) + CONDITION_BYTES < 512 * KIB, "{}", json_size(&status));
        for pool in &status.pools {
            assert_eq!(pool.orphans.len() + pool.unlisted_claims.len(), 300);
            assert_eq!(pool.to_problem().unwrap().cure.unwrap(), "mend it");
        }
        assert_eq!(status.remotes.len(), 110);
        for client in &status.remotes {
            let unsent = client.unsent.as_ref().unwrap();
            assert!(client.serving && client.in_use && client.problem.is_some() && client.erased == ["pvc-1"]);
            assert_eq!((unsent.waiting, unsent.kept), (7, 3));
        }
        assert!(status.exports.iter().all(|export| export.problem.is_some()));
        assert!(status.directories.iter().all(|set| !set.problems.is_empty()));

        // After a restart, stored reports are repeated.
        let stored = status.clone();
        fit(&mut status);
        assert!(status == stored);
    }

    #[test]
    fn one_pool_lists_500_orphans_with_ordinary_names() {
        let mut pools = [pool(501, 40), pool(0, 40)];
        fit_pools(&mut pools);
        assert_eq!(pools[0].orphans.len(), LISTED_ORPHANS);
        assert_eq!(pools[0].unlisted_claims, [digest(&format!("namespace/{:040}", 500))]);
    }

    #[test]
    fn one_clients_long_paths_leave_anothers_example_alone() {
        let mut clients = vec![client(vec!["directory/".repeat(400); 50]); 20];
        clients.push(client(vec!["pvc-a/report.txt".into()]));
        fit_examples(&mut clients);
        assert_eq!(clients[20].unsent.as_ref().unwrap().examples, ["pvc-a/report.txt"]);
    }

    #[test]
    fn a_cut_path_never_names_another_claims_directory() {
        for (bytes, expected) in [(30, "team/alice-2/report.txt"), (16, "team/alice-2/…"), (10, "team/…"), (4, "…")]
        {
            assert_eq!(shorten_path("team/alice-2/report.txt", bytes), expected);
        }
    }

    #[test]
    fn a_cut_text_keeps_its_start_and_its_end() {
        assert_eq!(shorten("cannot open a/very/long/path: denied", 15), "cannot…denied");
    }
}
