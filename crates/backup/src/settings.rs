//! A repository's spec and its Secret, as restic's arguments and variables. No secret becomes an argument.

use std::{collections::BTreeMap, time::Duration};

use api::{
    Bytes, Problem,
    backup_job::reason,
    backup_repository::{BackupRepositorySpec, PASSWORD, PROXY, REST_PASSWORD, REST_USERNAME},
    credential_rotation::{ACCESS_KEY_ID, SECRET_ACCESS_KEY},
    helper::{REPOSITORY_DIR, RESTIC_CACHE_DIR},
    text,
};
use keeper::credentials;

pub(crate) const CA_FILE: &str = "/tmp/ca.pem";
/// It has restic ask this program for its keys every few seconds, so a run outlives the keys that it began with.
pub(crate) const KEYS_FILE: &str = "/tmp/aws-credentials";
pub(crate) const KEYS_FILE_TEXT: &str =
    "[default]\ncredential_process = /usr/local/bin/mountwright credential-process\n";

pub(crate) type Secret = BTreeMap<String, String>;

/// The Secret as it is now.
pub(crate) fn read_secret() -> Secret {
    let values =
        credentials::read_secret().into_iter().map(|(key, value)| (key, credentials::unmarked(&value).to_owned()));
    values.filter(|(_, value)| !value.is_empty()).collect()
}

/// As restic's `--repo`.
pub(crate) fn location(spec: &BackupRepositorySpec) -> String {
    let on_claim = || {
        let path = spec.claim.as_ref().and_then(|claim| claim.path.as_deref()).unwrap_or_default();
        format!("{REPOSITORY_DIR}/{}", text::parts(path).join("/"))
    };
    spec.url.clone().unwrap_or_else(on_claim)
}

pub(crate) fn proxy<'a>(spec: &'a BackupRepositorySpec, secret: &'a Secret) -> Option<&'a String> {
    secret.get(PROXY).or(spec.proxy.as_ref())
}

pub(crate) fn arguments(spec: &BackupRepositorySpec) -> Vec<String> {
    let stuck_after = spec.retry_for().clamp(Duration::from_secs(5), Duration::from_secs(300));
    let mut args = vec![
        "--json".to_owned(),
        format!("--repo={}", location(spec)),
        format!("--stuck-request-timeout={}s", stuck_after.as_secs()),
    ];
    for (flag, rate) in [("upload", spec.upload_bytes_per_second), ("download", spec.download_bytes_per_second)] {
        args.extend(
            rate.filter(|rate| *rate > Bytes::ZERO).map(|rate| format!("--limit-{flag}={}", rate.0.div_ceil(1024))),
        );
    }
    args.extend(spec.ca_bundle.as_ref().map(|_| format!("--cacert={CA_FILE}")));
    args.extend(spec.read_only.then(|| "--no-lock".into()));
    args
}

/// `memory` is the container's limit in bytes.
pub(crate) fn variables(
    spec: &BackupRepositorySpec,
    secret: &Secret,
    memory: Option<u64>,
) -> Result<BTreeMap<&'static str, String>, Problem> {
    // With no keys, restic would ask the address of a cloud's metadata service for some.
    let keys = if spec.is_s3() { &[PASSWORD, ACCESS_KEY_ID, SECRET_ACCESS_KEY][..] } else { &[PASSWORD] };
    if let Some(key) = keys.iter().find(|key| !secret.contains_key(**key)) {
        let problem = Problem::new(reason::INVALID_SETTINGS, format!("its Secret lacks the key {key}"));
        return Err(problem.with_cure(format!("add that to Secret {}", spec.secret_name)));
    }
    let fixed = [
        ("PATH", "/usr/bin"),
        ("RESTIC_CACHE_DIR", RESTIC_CACHE_DIR),
        ("RESTIC_PROGRESS_FPS", "1"),
        // Each view is on another device, and restic would store every directory again for that alone.
        ("RESTIC_FEATURES", "device-id-for-hardlinks"),
        ("AWS_SHARED_CREDENTIALS_FILE", KEYS_FILE),
    ];
    let mut variables = BTreeMap::from(fixed.map(|(name, value)| (name, value.to_owned())));
    for name in [PASSWORD, REST_USERNAME, REST_PASSWORD] {
        variables.extend(secret.get(name).map(|value| (name, value.clone())));
    }
    for name in ["HTTPS_PROXY", "HTTP_PROXY"] {
        variables.extend(proxy(spec, secret).map(|proxy| (name, proxy.clone())));
    }
    variables.extend(spec.region.clone().map(|region| ("AWS_DEFAULT_REGION", region)));
    // Go then collects harder near the limit, where it would otherwise be killed with much of its heap unused.
    variables.extend(memory.map(|limit| ("GOMEMLIMIT", (limit / 10 * 8).to_string())));
    Ok(variables)
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    fn spec(url: &str) -> BackupRepositorySpec {
        let spec = json!({"url": url, "secretName": "s", "allowedNamespaces": {}, "uploadBytesPerSecond": "1Mi",
            "downloadBytesPerSecond": 0, "proxy": "http://plain"});
        from_value(spec).unwrap()
    }

    fn secret(keys: &[&str]) -> Secret {
        keys.iter().map(|key| (key.to_string(), format!("{key}'s value"))).collect()
    }

    #[test]
    fn restic_never_runs_without_the_keys_that_its_store_needs() {
        for (url, keys, lacks) in [
            ("rest:http://h", &[][..], Some(PASSWORD)),
            ("rest:http://h", &[PASSWORD], None),
            ("s3:h/b", &[PASSWORD, ACCESS_KEY_ID], Some(SECRET_ACCESS_KEY)),
            ("s3:h/b", &[PASSWORD, ACCESS_KEY_ID, SECRET_ACCESS_KEY], None),
        ] {
            let refusal = variables(&spec(url), &secret(keys), None).err();
            assert_eq!(
                refusal.map(|problem| problem.cause),
                lacks.map(|key| format!("its Secret lacks the key {key}"))
            );
        }
    }

    #[test]
    fn a_secret_can_set_nothing_but_its_own_keys() {
        let secret = secret(&[PASSWORD, PROXY, "RESTIC_PASSWORD_COMMAND", "LD_PRELOAD"]);
        let variables = variables(&spec("rest:http://h"), &secret, None).unwrap();
        let from_secret = variables.iter().filter(|(_, value)| value.ends_with("'s value")).map(|(name, _)| *name);
        assert_eq!(Vec::from_iter(from_secret), ["HTTPS_PROXY", "HTTP_PROXY", PASSWORD]);
    }

    #[test]
    fn a_rate_is_in_kibibytes_and_zero_is_none() {
        assert_eq!(arguments(&spec("s3:h/b"))[3..], ["--limit-upload=1024"]);
    }
}
