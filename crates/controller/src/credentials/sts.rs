//! The AssumeRole request, signed with AWS Signature Version 4. Its shape is fixed, and the schema keeps
//! its URL plain, so nothing in it needs the general rules for making a request canonical. aws-sigv4 has those
//! rules, and would bring the AWS SDK's runtime crates along for this one request.

use std::collections::BTreeMap;

use api::{
    credential_rotation::{ACCESS_KEY_ID, SECRET_ACCESS_KEY, SESSION_TOKEN, Sts},
    names::{hex, sha256},
};
use jiff::{SignedDuration, Timestamp};
use ring::hmac;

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
    let mut headers = BTreeMap::from([
        ("content-type", FORM.to_owned()),
        ("host", url.authority().map(ToString::to_string).unwrap_or_default()),
        ("x-amz-date", now.strftime("%Y%m%dT%H%M%SZ").to_string()),
    ]);
    headers.extend(
        keys.get(SESSION_TOKEN).filter(|token| !token.is_empty()).map(|token| ("x-amz-security-token", token.clone())),
    );

    let scope = format!("{}/{}/sts/aws4_request", now.strftime("%Y%m%d"), sts.region.as_deref().unwrap_or("us-east-1"));
    let names = Vec::from_iter(headers.keys().copied()).join(";");
    let lines: String = headers.iter().map(|(name, value)| format!("{name}:{value}\n")).collect();
    let canonical = format!("POST\n{}\n\n{lines}\n{names}\n{}", url.path(), sha256(&body));
    let statement = format!("AWS4-HMAC-SHA256\n{}\n{scope}\n{}", headers["x-amz-date"], sha256(&canonical));
    let sign = |key: Vec<u8>, text: &str| {
        hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &key), text.as_bytes()).as_ref().to_vec()
    };
    let signature =
        scope.split('/').chain([&*statement]).fold(format!("AWS4{}", key(SECRET_ACCESS_KEY)?).into_bytes(), sign);
    let authorization = format!(
        "AWS4-HMAC-SHA256 Credential={}/{scope}, SignedHeaders={names}, Signature={}",
        key(ACCESS_KEY_ID)?,
        hex(&signature)
    );
    headers.insert("authorization", authorization);
    let request =
        headers.into_iter().fold(http::Request::post(url), |request, (name, value)| request.header(name, value));
    request.body(body).map_err(|error| RequestError::KeyUnsendable(sts.secret_ref.name.clone(), error))
}
