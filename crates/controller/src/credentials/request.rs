//! One request for a credential, made ready so that nothing but the service can fail it.

use std::collections::BTreeMap;

use api::{
    CredentialRotation, Explain, Problem,
    credential_rotation::{Http, Response, Source},
    secrets::{Secrets, expand},
};
use jiff::{SignedDuration, Timestamp};
use runtime::proxy::{self, Proxy};

use super::{
    error::{ReplyError, RequestError},
    exchange::Exchange,
    reply::{self, Credential},
    rotation::FAILED,
    sts,
};

/// With what we say around them, this much of a service's words fits into an Event.
const LONGEST_CAUSE: usize = 600;

type Values = BTreeMap<String, String>;

pub(super) struct TokenRequest {
    exchange: Exchange,
    reply_format: ReplyFormat,
    /// A service may quote what it was sent.
    sent: Secrets,
}

enum ReplyFormat {
    Sts,
    Json { fields: Box<Response>, lifetime: SignedDuration },
}

/// The names of the Secrets that a rotation reads or writes.
pub(super) fn secrets_of(rotation: &CredentialRotation) -> impl Iterator<Item = &String> {
    let source = &rotation.spec.source;
    let of_sts = source.sts.iter().map(|sts| &sts.secret_ref);
    let of_http = source.http.iter().flat_map(|http| &http.secret_ref);
    of_sts.chain(of_http).map(|secret| &secret.name).chain([&rotation.spec.target.secret_name])
}

impl TokenRequest {
    /// `values` are those of the source's own Secret.
    pub(super) fn new(
        source: &Source,
        mut values: Values,
        of_target: Values,
        now: Timestamp,
    ) -> Result<Self, RequestError> {
        let (request, reply_format) = match (&source.sts, &source.http) {
            (Some(sts), _) => (sts::request(sts, &values, now)?, ReplyFormat::Sts),
            (None, Some(http)) => {
                values.extend(of_target);
                let lifetime = reply::lifetime(&http.response)?;
                (http_request(http, &values)?, ReplyFormat::Json { fields: Box::new(http.response.clone()), lifetime })
            }
            (None, None) => return Err(RequestError::NoSource),
        };
        // A form has the values in this encoding, and the service may quote that too.
        let encode = |(key, value): (&String, &String)| {
            (format!("{key}%"), form_urlencoded::byte_serialize(value.as_bytes()).collect())
        };
        let encoded = Vec::from_iter(values.iter().map(encode));
        values.extend(encoded);
        let proxy = proxy::from_environment(request.uri())?;
        // No key of a Secret has a space in its name.
        values.extend(proxy.as_ref().and_then(Proxy::password).map(|word| ("proxy password".into(), word.into())));
        let exchange = Exchange::new(request, source.ca_bundle.as_deref(), proxy.as_ref())?;
        Ok(Self { exchange, reply_format, sent: Secrets(values) })
    }

    pub(super) async fn send(self) -> Result<Credential, Problem> {
        fetch(self.exchange, &self.reply_format).await.map_err(|error| {
            let problem = error.problem(FAILED);
            let cause =
                self.sent.hide(&problem.cause).chars().filter(|c| !c.is_control()).take(LONGEST_CAUSE).collect();
            Problem { cause, ..problem }
        })
    }
}

async fn fetch(exchange: Exchange, format: &ReplyFormat) -> Result<Credential, ReplyError> {
    let asked_at = Timestamp::now();
    let (status, body) = exchange.run().await?;
    let credential = match format {
        ReplyFormat::Sts => reply::from_sts(status, &body)?,
        ReplyFormat::Json { fields, lifetime } => reply::from_json(fields, *lifetime, status, &body, asked_at)?,
    };
    credential.checked(Timestamp::now())
}

fn http_request(http: &Http, values: &Values) -> Result<http::Request<String>, RequestError> {
    let (content_type, body) = match &http.json {
        Some(fields) => ("application/json", serde_json::json!(fill(fields, values)?).to_string()),
        None => (sts::FORM, sts::form(fill(&http.form.clone().unwrap_or_default(), values)?)),
    };
    let mut headers = BTreeMap::from([("content-type".to_owned(), content_type.to_owned())]);
    headers.extend(fill(&http.headers, values)?.into_iter().map(|(name, value)| (name.to_ascii_lowercase(), value)));
    let request =
        headers.into_iter().fold(http::Request::post(&http.url), |request, (name, value)| request.header(name, value));
    request.body(body).map_err(RequestError::Malformed)
}

/// The fields, with each `$(KEY)` replaced by its value.
fn fill(fields: &Values, values: &Values) -> Result<Values, RequestError> {
    let mut filled = Values::new();
    for (field, template) in fields {
        let mut keys = template.split("$(").skip(1).filter_map(|rest| Some(rest.split_once(')')?.0));
        if let Some(key) = keys.find(|key| !values.contains_key(*key)) {
            return Err(RequestError::ValueMissing { field: field.clone(), key: key.into() });
        }
        filled.insert(field.clone(), expand(template, |key| values.get(key).cloned()));
    }
    Ok(filled)
}
