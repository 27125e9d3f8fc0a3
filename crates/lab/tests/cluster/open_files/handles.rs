//! All that a program can hold of a mount lasts through a crash, and the front changes nobody's rights.

use rustix::io::Errno;
use serde_json::json;

use crate::common::{Scene, until};

/// With names this long, a listing takes the C library several calls.
const ENTRIES: usize = 1000;
const NAME_LENGTH: usize = 100;
/// Of a mapped file. The kernel reads less than this ahead.
const FAR: usize = 8 << 20;

#[test]
fn mounts_descriptors_mappings_locks_and_directory_streams_last_through_a_crash() {
    let scene = Scene::shared("handles");
    let fronted = scene.fronted_bindfs(json!({}));
    let backend = scene.backend();
    scene.on_host(&format!(
        "cd {backend}; mkdir many; (cd many; seq -f %0{NAME_LENGTH}.0f {ENTRIES} | xargs touch)
         truncate -s {FAR} mapped; printf far >> mapped; printf unlinked > gone; printf old > target; printf new > next
         chmod -R a+rwX ."
    ));
    scene.start_caller(scene.five_mounts("app"));
    scene.await_five_mounts("app");
    let mounts = scene.sh("app", "cat /proc/self/mountinfo");

    scene.calls(&["open plain /data/f read", "open ro /ro/f read", "open sub /sub/f read", "open file /file read"]);
    let read_each = || ["plain", "ro", "sub", "file"].map(|name| scene.call(&format!("read {name} 2")));
    assert_eq!(read_each(), ["da", "da", "in", "fi"]);
    scene.calls(&["open mapped /data/mapped change", "map mapped", "poke mapped 0 before"]);
    scene.calls(&["lock plain", "open rival /data/f read"]);
    scene.call("opendir many /data/many");
    let mut listed = scene.call("readdir many 10");
    scene.calls(&["open gone /data/gone change", "open target /data/target read", "cd /data/sub"]);
    scene.sh("app", "rm /data/gone && mv /data/next /data/target");

    fronted.crash_client();

    assert_eq!(read_each(), ["ta", "ta", "ne", "le"]);
    assert_eq!(scene.call(&format!("peek mapped {FAR} 3")), "far");
    scene.calls(&["poke mapped 6 after", "sync mapped"]);
    assert_eq!(scene.on_host(&format!("head -c 11 {backend}/mapped")), "beforeafter");
    assert_eq!(scene.try_call("lock rival"), Err(Errno::WOULDBLOCK));
    scene.calls(&["close plain", "lock rival"]);

    listed += &scene.call(&format!("readdir many {ENTRIES}"));
    let mut numbers = Vec::from_iter(listed.lines().map(|name| name.parse::<usize>().unwrap()));
    numbers.sort();
    assert_eq!(numbers, Vec::from_iter(1..=ENTRIES));

    scene.call("write gone UN");
    assert_eq!(scene.call("read gone 9"), "linked");
    assert_eq!(scene.call("read target 9"), "old");
    assert_eq!(scene.sh("app", "cat /data/target; ls -A /data | grep -e gone -e mountwright-open; true"), "new");
    let hidden = || scene.on_host(&format!("find {backend} -name '.mountwright-open-*'")).lines().count();
    assert_eq!(hidden(), 2);
    scene.calls(&["close gone", "close target"]);
    until("the hidden files to go", || Ok(hidden() == 0));

    scene.call("open relative f read");
    assert_eq!(scene.call("read relative 5"), "inner");
    assert_eq!(scene.try_call("open refused /ro/f change"), Err(Errno::ROFS));
    scene.await_five_mounts("app");
    assert_eq!(scene.sh("app", "cat /proc/self/mountinfo"), mounts);
    scene.await_events("app", "ClientReplaced", 1);
    assert_eq!(scene.replacements("app"), 0);
    fronted.clear();
}

/// Files of root, of the pod's user, and of the pod's `fsGroup`. The link leads to a path that only the helper has.
const OWNED: &str = "mkdir rights; cd rights; mkdir open closed sticky inherited
    for name in secret public mine grouped closed/f sticky/f; do echo text > $name; done
    printf '#!/bin/sh\\necho ran\\n' | tee program > script
    chmod 600 secret mine; chmod 644 public script; chmod 660 grouped; chmod 755 . program
    chmod 777 open; chmod 700 closed; chmod 1777 sticky; chown 1000:1000 mine; chgrp 2000 grouped inherited
    chmod 2777 inherited; ln -s $PWD/public outside";

/// What the pod's user tries, and whether it may.
const ATTEMPTS: [(&str, bool); 22] = [
    ("cat public", true),
    ("cat secret", false),
    ("echo more >> public", false),
    ("echo more >> mine", true),
    ("echo more >> grouped", true),
    ("ls closed", false),
    ("cat closed/f", false),
    ("touch new", false),
    ("rm -f sticky/f", false),
    ("chmod 666 public", false),
    ("chmod 640 mine", true),
    ("chown 0 mine", false),
    ("touch -d 2001-01-01 public", false),
    ("./program", true),
    ("./script", false),
    ("cat outside", false),
    ("umask 027; touch open/f inherited/f; mkdir open/d inherited/d; ln -s f open/link", true),
    ("echo more >> /ro/rights/mine", false),
    ("touch /sub/new", true),
    ("stat -c '%n %u:%g %A' * open/* inherited/* /sub/new", true),
    ("stat -fc %T /data", true),
    ("awk '$2 ~ /^.(data|ro|sub|file)$/ { print $2, $3, substr($4, 1, 2) }' /proc/mounts | sort", true),
];

/// Returns what each attempt has printed.
fn try_rights(scene: &Scene) -> Vec<String> {
    scene.on_host(&format!("cd {}; {OWNED}", scene.backend()));
    let mut pod = scene.five_mounts("app");
    pod["spec"]["securityContext"]["fsGroup"] = json!(2000);
    scene.start(&pod);
    let attempt = |(attempt, is_allowed): &(&str, bool)| {
        let said = scene.sh("app", &format!("cd /data/rights; (set -e; {attempt}) 2>&1; echo status $?"));
        assert_eq!(said.ends_with("status 0"), *is_allowed, "in {}, `{attempt}` said: {said}", scene.name);
        said
    };
    ATTEMPTS.iter().map(attempt).collect()
}

#[test]
#[ignore = "wide"]
fn a_user_may_do_the_same_with_the_front_as_without_it() {
    let scene = Scene::shared("rights-keep");
    let fronted = scene.fronted_bindfs(json!({}));
    let bare = scene.beside("rights-fail");
    bare.prepare_backend(json!({}));
    assert_eq!(try_rights(&scene), try_rights(&bare));
    assert_eq!([scene.fronts().len(), bare.fronts().len()], [1, 0]);
    fronted.clear();
    bare.clear_remote();
}
