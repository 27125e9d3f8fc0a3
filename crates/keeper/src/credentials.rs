//! A client's keys, read from the files of its Secret, which kubelet keeps current. An AWS SDK gets the current
//! keys by running this program as its `credential_process`, so new keys need no new client.

use std::{
    collections::BTreeMap,
    fs,
    path::Path,
    time::{Duration, SystemTime},
};

use api::{
    credential_rotation::{ACCESS_KEY_ID, SECRET_ACCESS_KEY, SESSION_TOKEN},
    helper::{PROGRAM, SECRET_DIR, SHARED_DIR},
    secrets::Secrets,
};
use host::Context;
use parking_lot::Mutex;
use serde_json::json;

/// An SDK keeps a credential until the expiry that it was told, and the real one may be revoked sooner.
const REPORTED_LIFE: Duration = Duration::from_secs(5);
/// Writable in any container.
const CONFIG: &str = "/dev/shm/mountwright-aws-config";

const KEPT_VERSIONS: usize = 8;

/// The latest versions of the Secret that we have read. We read it at least every few seconds.
static SEEN: Mutex<Vec<Secrets>> = Mutex::new(Vec::new());

/// The text without the secrets of any version that the client may have had lately.
pub(crate) fn hide(text: &str) -> String {
    read_secret();
    SEEN.lock().iter().fold(text.to_owned(), |text, secrets| secrets.hide(&text))
}

/// The Secret's keys, all of one version of it.
pub(crate) fn read_secret() -> BTreeMap<String, String> {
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
    let values = read_secret();
    let value = |name: &'static str| values.get(name).map(|value| value.trim_end()).ok_or(crate::Error::NoKey(name));
    let expiry = jiff::Timestamp::try_from(SystemTime::now() + REPORTED_LIFE).unwrap_or_default();
    let mut document = json!({"Version": 1, "AccessKeyId": value(ACCESS_KEY_ID)?, "SecretAccessKey": value(SECRET_ACCESS_KEY)?,
        "Expiration": format!("{expiry:.0}")});
    if let Ok(token) = value(SESSION_TOKEN) {
        document["SessionToken"] = token.into();
    }
    Ok(document.to_string())
}
