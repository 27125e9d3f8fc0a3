//! A client's keys, read from the files of its Secret, which kubelet keeps current. An AWS SDK gets the current
//! keys by running this program as its `credential_process`, so new keys need no new client.

use std::{
    collections::BTreeMap,
    ffi::{OsStr, OsString},
    fs,
    path::Path,
    time::{Duration, SystemTime},
};

use api::{
    credential_rotation::{ACCESS_KEY_ID, SECRET_ACCESS_KEY, SESSION_TOKEN},
    helper::{CREDENTIAL_MARGIN, FROM_SECRET, PROGRAM, SECRET_DIR, SHARED_DIR},
    secrets::Secrets,
};
use host::Context;
use parking_lot::Mutex;
use serde_json::json;

/// How long an SDK is to keep a credential. It may be revoked long before its real expiry.
const CACHED_LIFE: Duration = Duration::from_secs(5);
/// Writable in any container.
const CONFIG: &str = "/dev/shm/mountwright-aws-config";

const KEPT_VERSIONS: usize = 8;

/// The latest versions of the Secret that we have read. We read it at least every few seconds.
static SEEN: Mutex<Vec<Secrets>> = Mutex::new(Vec::new());

/// The text without the secrets of any version that the client may have had lately.
pub fn hide(text: &str) -> String {
    read_secret();
    SEEN.lock().iter().fold(text.to_owned(), |text, secrets| secrets.hide(&text))
}

/// The Secret's keys, all of one version of it.
pub fn read_secret() -> BTreeMap<String, String> {
    let current = || Path::new(SECRET_DIR).join("..data").canonicalize().ok();
    loop {
        let Some(version) = current() else { return BTreeMap::new() };
        let entries = fs::read_dir(&version).into_iter().flatten().flatten();
        let pair =
            |entry: fs::DirEntry| Some((entry.file_name().into_string().ok()?, fs::read_to_string(entry.path()).ok()?));
        let values: BTreeMap<_, _> = entries.filter_map(pair).filter(|(_, value)| !value.contains('\0')).collect();
        // Kubelet moves the link, and then removes the old version.
        if current() == Some(version) {
            let mut seen = SEEN.lock();
            if seen.iter().all(|known| known.0 != values) {
                seen.truncate(KEPT_VERSIONS - 1);
                seen.insert(0, Secrets(values.clone()));
            }
            return values;
        }
    }
}

/// A value that was made from a file, without the marks that an editor leaves.
pub fn unmarked(value: &str) -> &str {
    value.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n'])
}

/// The variables that a client must not inherit: the keys that the Secret had when the helper started, and has no
/// longer. Kubelet gives us each key a second time under a prefix, which is how we know them.
pub(crate) fn withdrawn(environment: &BTreeMap<OsString, OsString>, secret: &BTreeMap<String, String>) -> Vec<String> {
    let mut names = Vec::new();
    for (marker, value) in environment {
        let Some(key) = marker.to_str().and_then(|name| name.strip_prefix(FROM_SECRET)) else { continue };
        names.push(format!("{FROM_SECRET}{key}"));
        // With another value, the variable is the podTemplate's own. If the whole Secret has been deleted,
        // the keys that it had are the client's only way to repair its pods' mounts.
        if !secret.is_empty() && !secret.contains_key(key) && environment.get(OsStr::new(key)) == Some(value) {
            names.push(key.into());
        }
    }
    names
}

/// Has the client's SDK ask us for its keys. The variables that hold keys are removed, because the SDK would prefer them.
pub(crate) fn redirect(variables: &mut BTreeMap<String, Option<String>>) -> host::Result<()> {
    let config = format!("[default]\ncredential_process = {SHARED_DIR}/{PROGRAM} credential-process\n");
    fs::write(CONFIG, config).context(|| format!("write {CONFIG}"))?;
    variables.extend([ACCESS_KEY_ID, SECRET_ACCESS_KEY, SESSION_TOKEN].map(|name| (name.into(), None)));
    variables.extend(
        [("AWS_CONFIG_FILE", CONFIG), ("AWS_SDK_LOAD_CONFIG", "1")]
            .map(|(name, value)| (name.into(), Some(value.into()))),
    );
    Ok(())
}

/// What `credential_process` prints.
pub fn document() -> Result<String, crate::Error> {
    let margin = std::env::var(CREDENTIAL_MARGIN).ok().and_then(|seconds| seconds.parse().ok()).unwrap_or(0);
    document_of(&read_secret(), margin, SystemTime::now())
}

fn document_of(values: &BTreeMap<String, String>, margin: u32, now: SystemTime) -> Result<String, crate::Error> {
    let value =
        |name: &'static str| values.get(name).map(|value| unmarked(value).trim_end()).ok_or(crate::Error::NoKey(name));
    let life = Duration::from_secs(margin.into()) + CACHED_LIFE;
    let expiry = jiff::Timestamp::try_from(now + life).unwrap_or_default();
    let mut document = json!({"Version": 1, "AccessKeyId": value(ACCESS_KEY_ID)?, "SecretAccessKey": value(SECRET_ACCESS_KEY)?,
        "Expiration": format!("{expiry:.0}")});
    if let Ok(token) = value(SESSION_TOKEN) {
        document["SessionToken"] = token.into();
    }
    Ok(document.to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_expire_five_seconds_past_the_margin_of_the_clients_sdk() {
        use api::fuse_client::Program;
        let keys = [ACCESS_KEY_ID, SECRET_ACCESS_KEY].map(|name| (name.into(), "k".into())).into();
        for (program, time) in
            [(Program::Rclone, "00:00:05"), (Program::Mountpoint, "00:05:05"), (Program::S3fs, "00:20:05")]
        {
            let document = document_of(&keys, program.credential_margin(), SystemTime::UNIX_EPOCH).unwrap();
            assert!(document.contains(&format!(r#""Expiration":"1970-01-01T{time}Z""#)), "{document}");
        }
    }

    #[test]
    fn keys_that_were_saved_by_an_editor_read_like_clean_ones() {
        let of = |key: &str| {
            let keys = [ACCESS_KEY_ID, SECRET_ACCESS_KEY, SESSION_TOKEN].map(|name| (name.into(), key.into())).into();
            document_of(&keys, 0, SystemTime::UNIX_EPOCH).unwrap()
        };
        for saved in ["k\n", "k\r\n", "k \n", "\u{feff}k\r\n"] {
            assert_eq!(of(saved), of("k"), "{saved:?}");
        }
    }

    #[test]
    fn a_key_that_has_left_the_secret_is_withdrawn_unless_the_template_sets_it() {
        let mut environment = BTreeMap::from([("PATH".into(), "/bin".into())]);
        for (key, value) in [("KEPT", "old"), ("GONE", "old"), ("OVERRIDDEN", "own")] {
            environment.insert(key.into(), value.into());
            environment.insert(format!("{FROM_SECRET}{key}").into(), "old".into());
        }
        let names = withdrawn(&environment, &[("KEPT".into(), "new".into())].into());
        assert_eq!(Vec::from_iter(names.iter().filter(|name| !name.starts_with(FROM_SECRET))), ["GONE"]);
        assert_eq!(names.len(), 4);
    }
}
