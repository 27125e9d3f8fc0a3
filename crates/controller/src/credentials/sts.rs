//! The AssumeRole request. The schema keeps its URL plain, so that it can be signed as it is.

use std::collections::BTreeMap;

use api::credential_rotation::{ACCESS_KEY_ID, SECRET_ACCESS_KEY, SESSION_TOKEN, Sts};
use jiff::{SignedDuration, Timestamp};
use runtime::signature::Signer;

use super::error::RequestError;

pub(super) const FORM: &str = "application/x-www-form-urlencoded";

pub(super) fn form<K: AsRef<str>>(fields: impl IntoIterator<Item = (K, String)>) -> String {
    form_urlencoded::Serializer::new(String::new()).extend_pairs(fields).finish()
}

pub(super) fn request(
    sts: &Sts,
    keys: &BTreeMap<String, String>,
    now: Timestamp,
) -> Result<http::Request<String>, RequestError> {
    let key = |key: &'static str| {
        keys.get(key).ok_or_else(|| RequestError::KeyMissing { secret: sts.secret_ref.name.clone(), key })
    };
    let duration = sts.duration.as_ref().map(|text| text.parse::<SignedDuration>().map_err(RequestError::Duration));
    let fields = [
        ("Action", Some("AssumeRole".into())),
        ("Version", Some("2011-06-15".into())),
        ("RoleSessionName", Some("mountwright".into())),
        ("RoleArn", sts.role_arn.clone()),
        ("ExternalId", sts.external_id.clone()),
        ("DurationSeconds", duration.transpose()?.map(|duration| duration.as_secs().to_string())),
    ];
    let body = form(fields.into_iter().filter_map(|(name, value)| Some((name, value?))));
    let url: http::Uri = sts.endpoint.parse().map_err(RequestError::Endpoint)?;
    let signer = Signer {
        key: key(SECRET_ACCESS_KEY)?,
        key_id: key(ACCESS_KEY_ID)?,
        token: keys.get(SESSION_TOKEN).map(String::as_str),
        region: sts.region.as_deref().unwrap_or("us-east-1"),
        service: "sts",
    };
    let headers = signer.headers("POST", &url, ("content-type", FORM), &body, now);
    let request =
        headers.into_iter().fold(http::Request::post(url), |request, (name, value)| request.header(name, value));
    request.body(body).map_err(|error| RequestError::KeyUnsendable(sts.secret_ref.name.clone(), error))
}
