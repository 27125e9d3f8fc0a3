//! The proof that a location holds nothing. restic would also initialise one that holds other files, or the data of a
//! repository that has lost its keys, which the next prune would then delete.

use std::{path::Path, time::Duration};

use api::{
    Problem,
    backup_job::reason,
    backup_repository::{BackupRepositorySpec, REST_PASSWORD, REST_USERNAME},
    credential_rotation::{ACCESS_KEY_ID, SECRET_ACCESS_KEY, SESSION_TOKEN},
    names::sha256,
    text,
};
use jiff::Timestamp;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use reqwest::{Client, RequestBuilder, StatusCode, header::HeaderMap};
use runtime::{https, proxy::Proxy, signature::Signer};

use crate::settings::{self, Secret};

const DEADLINE: Duration = Duration::from_secs(60);
/// An empty list is far shorter, so the rest of a longer one is not read.
const LONGEST_REPLY: usize = 64 << 10;
const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~');
/// All that a REST server can hold, but for the config that restic has found missing.
const KINDS: [&str; 5] = ["keys", "snapshots", "index", "locks", "data"];

/// A name that the location holds, or `None` if it holds nothing. An error says why that is not known.
type Finding = Result<Option<String>, String>;

pub(crate) async fn prove(spec: &BackupRepositorySpec) -> Result<(), Problem> {
    match look(spec, &settings::read_secret()).await {
        Ok(None) => Ok(()),
        Ok(Some(name)) => {
            let cause = format!("the location has no repository, and is not empty: it holds {name}");
            Err(Problem::new(reason::NOT_EMPTY, cause).with_cure("name an empty directory or prefix"))
        }
        Err(why) => {
            let cause = format!("the location has no repository, and cannot be shown to be empty: {why}");
            Err(Problem::new(reason::NOT_EMPTY, cause).with_cure("let the keys list it, or run `restic init` yourself"))
        }
    }
}

async fn look(spec: &BackupRepositorySpec, secret: &Secret) -> Finding {
    let location = settings::location(spec);
    let Some((kind, url)) = location.split_once(':').filter(|_| spec.url.is_some()) else {
        return in_directory(Path::new(&location));
    };
    let proxy = settings::proxy(spec, secret).map(|proxy| Proxy::parse(proxy, "the proxy"));
    let proxy = proxy.transpose().map_err(|error| error.to_string())?;
    let client = https::client(spec.ca_bundle.as_deref(), proxy.as_ref()).map_err(|error| error.to_string())?;
    if kind == "s3" {
        in_bucket(&client, Bucket::parse(url), spec.region.as_deref(), secret).await
    } else {
        on_rest_server(&client, url, secret).await
    }
}

/// Directories alone are nothing: an `init` that was killed leaves some.
fn in_directory(path: &Path) -> Finding {
    if !path.try_exists().map_err(|error| error.to_string())? {
        return Ok(None);
    }
    for entry in walkdir::WalkDir::new(path) {
        let entry = entry.map_err(|error| error.to_string())?;
        if !entry.file_type().is_dir() {
            return Ok(Some(entry.path().strip_prefix(path).unwrap_or(entry.path()).display().to_string()));
        }
    }
    Ok(None)
}

async fn fetch(request: RequestBuilder) -> Result<(StatusCode, HeaderMap, String), String> {
    let mut reply = request.timeout(DEADLINE).send().await.map_err(https::causes)?;
    let mut body = Vec::new();
    while body.len() < LONGEST_REPLY
        && let Some(chunk) = reply.chunk().await.map_err(https::causes)?
    {
        body.extend(chunk);
    }
    Ok((reply.status(), reply.headers().clone(), String::from_utf8_lossy(&body).into_owned()))
}

async fn on_rest_server(client: &Client, url: &str, secret: &Secret) -> Finding {
    for kind in KINDS {
        let mut request = client.get(format!("{}/{kind}/", url.trim_end_matches('/')));
        request = request.header("accept", "application/vnd.x.restic.rest.v2");
        if let Some(user) = secret.get(REST_USERNAME) {
            request = request.basic_auth(user, secret.get(REST_PASSWORD));
        }
        match fetch(request).await? {
            (StatusCode::NOT_FOUND, ..) => {}
            (StatusCode::OK, _, body) if ["[]", "null"].contains(&body.trim()) => {}
            (StatusCode::OK, _, body) if body.starts_with('[') => return Ok(Some(format!("{kind}/"))),
            (status, ..) => return Err(format!("the server answers {status}, and with no list")),
        }
    }
    Ok(None)
}

#[derive(Debug, PartialEq)]
struct Bucket {
    /// With its scheme.
    endpoint: String,
    name: String,
    /// It is empty, or ends with a slash.
    prefix: String,
}

impl Bucket {
    /// As restic reads what follows `s3:`.
    fn parse(url: &str) -> Self {
        let (scheme, rest) = match url.split_once("://") {
            Some((scheme, rest)) => (scheme, percent_decode_str(rest).decode_utf8_lossy()),
            None => ("https", url.into()),
        };
        let mut parts = text::parts(&rest).into_iter();
        Self {
            endpoint: format!("{scheme}://{}", parts.next().unwrap_or_default()),
            name: parts.next().unwrap_or_default().into(),
            prefix: parts.map(|part| format!("{part}/")).collect(),
        }
    }

    async fn list(&self, client: &Client, region: &str, secret: &Secret) -> Result<(HeaderMap, String), String> {
        let [name, prefix] = [&self.name, &self.prefix].map(|text| utf8_percent_encode(text, RESERVED));
        let url = format!("{}/{name}/?list-type=2&max-keys=2&prefix={prefix}", self.endpoint);
        let key = |name| secret.get(name).map(String::as_str);
        let signer = Signer {
            key_id: key(ACCESS_KEY_ID).unwrap_or_default(),
            key: key(SECRET_ACCESS_KEY).unwrap_or_default(),
            token: key(SESSION_TOKEN),
            region,
            service: "s3",
        };
        let parsed = url.parse::<http::Uri>().map_err(|error| error.to_string())?;
        let headers = signer.headers("GET", &parsed, ("x-amz-content-sha256", &sha256("")), "", Timestamp::now());
        let request = headers.into_iter().fold(client.get(url), |request, (name, value)| request.header(name, value));
        fetch(request).await.map(|(_, headers, body)| (headers, body))
    }
}

async fn in_bucket(client: &Client, mut bucket: Bucket, region: Option<&str>, secret: &Secret) -> Finding {
    let (headers, mut body) = bucket.list(client, region.unwrap_or("us-east-1"), secret).await?;
    // A store that is asked in the wrong region names the right one.
    let named = headers.get("x-amz-bucket-region").and_then(|region| region.to_str().ok().map(String::from));
    let named = named.or_else(|| elements(&body, "Region").pop());
    let is_name = |region: &String| region.chars().all(|c| c.is_ascii_alphanumeric() || c == '-');
    if let Some(region) = named.filter(|named| is_name(named) && read_list(&body, &bucket.prefix).is_err()) {
        if bucket.endpoint == "https://s3.amazonaws.com" {
            bucket.endpoint = format!("https://s3.{region}.amazonaws.com");
        }
        body = bucket.list(client, &region, secret).await?.1;
    }
    read_list(&body, &bucket.prefix)
}

/// The text of each element of this name.
fn elements(xml: &str, name: &str) -> Vec<String> {
    let Ok(document) = roxmltree::Document::parse(xml) else { return Vec::new() };
    let named = document.descendants().filter(|node| node.tag_name().name() == name);
    named.map(|node| node.text().unwrap_or_default().into()).collect()
}

fn read_list(xml: &str, prefix: &str) -> Finding {
    if elements(xml, "ListBucketResult").is_empty() {
        return match elements(xml, "Code").pop() {
            Some(code) if code == "NoSuchBucket" => Ok(None),
            Some(code) => Err(format!("the store answers {code}")),
            None => Err("the store's answer is no list of objects".into()),
        };
    }
    // A console makes a folder as an empty object of the folder's name.
    match elements(xml, "Key").into_iter().find(|key| key != prefix) {
        None if elements(xml, "IsTruncated") != ["false"] => Err("the store's list is cut short".into()),
        found => Ok(found),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_names_the_same_objects_as_for_restic() {
        for (url, endpoint, prefix) in [
            ("https://h:9/b", "https://h:9", ""),
            ("http://h/b/", "http://h", ""),
            ("h/b/one//two/", "https://h", "one/two/"),
            ("https://h/b/a%20b", "https://h", "a b/"),
        ] {
            assert_eq!(
                Bucket::parse(url),
                Bucket { endpoint: endpoint.into(), name: "b".into(), prefix: prefix.into() }
            );
        }
    }

    #[test]
    fn only_a_whole_list_with_no_object_proves_a_prefix_empty() {
        let list = |is_cut: bool, keys: &[&str]| {
            let objects: String = keys.iter().map(|key| format!("<Contents><Key>{key}</Key></Contents>")).collect();
            format!("<ListBucketResult xmlns=\"x\"><IsTruncated>{is_cut}</IsTruncated>{objects}</ListBucketResult>")
        };
        for (xml, expected) in [
            (list(false, &[]), Ok(None)),
            (list(false, &["p/"]), Ok(None)),
            (list(true, &["p/", "p/data/00"]), Ok(Some("p/data/00".into()))),
            (list(true, &[]), Err(())),
            ("<Error><Code>NoSuchBucket</Code></Error>".into(), Ok(None)),
            ("<Error><Code>AccessDenied</Code></Error>".into(), Err(())),
            ("<html>Welcome</html>".into(), Err(())),
            (String::new(), Err(())),
        ] {
            assert_eq!(read_list(&xml, "p/").map_err(drop), expected, "{xml}");
        }
    }

    #[test]
    fn a_directory_is_empty_until_it_has_a_file_anywhere() {
        let root = tempfile::tempdir().unwrap();
        assert_eq!(in_directory(&root.path().join("new")), Ok(None));
        std::fs::create_dir_all(root.path().join("data/00")).unwrap();
        assert_eq!(in_directory(root.path()), Ok(None));
        std::fs::write(root.path().join("data/00/pack"), "").unwrap();
        assert_eq!(in_directory(root.path()), Ok(Some("data/00/pack".into())));
    }
}
