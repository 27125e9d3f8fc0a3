//! One request for a credential, made ready so that nothing but the service can fail it.

use std::collections::BTreeMap;

use api::{
    CredentialRotation,
    credential_rotation::{Http, Response},
    secrets::{Secrets, expand},
};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Secret;
use runtime::ApiError;

use super::{
    exchange::Exchange,
    reply::{self, Credential},
    sts,
    vault::{Vault, values_of},
};
use crate::Controller;

/// With its cause, this much of a service's words fits into an Event.
const LONGEST_MESSAGE: usize = 600;

pub(super) struct Purchase {
    exchange: Exchange,
    /// `None` for STS.
    response: Option<Response>,
    /// A service may quote what it was sent.
    sent: Secrets,
}

pub(super) async fn prepare(
    controller: &Controller,
    rotation: &CredentialRotation,
    vault: &Vault,
) -> Result<Result<Purchase, String>, ApiError> {
    let (source, mut values) = (&rotation.spec.source, BTreeMap::new());
    for name in super::secrets_of(rotation).filter(|name| **name != rotation.spec.target.secret_name) {
        match controller.client.within::<Secret>(&controller.config.namespace).get(name).await? {
            Some(secret) => values = values_of(&secret),
            None => return Ok(Err(format!("Secret {name} does not exist; create it"))),
        }
    }
    let request = match (&source.sts, &source.http) {
        (Some(sts), _) => sts::request(sts, &values, Timestamp::now()),
        (_, Some(http)) => {
            values.extend(vault.secret.iter().flat_map(values_of));
            reply::lifetime(&http.response).and_then(|_| request(http, &values))
        }
        _ => Err("name either sts or http".into()),
    };
    let encoded: Vec<_> = values
        .iter()
        .map(|(key, value)| (format!("{key}%"), form_urlencoded::byte_serialize(value.as_bytes()).collect()))
        .collect();
    values.extend(encoded);
    Ok(request.and_then(|request| Exchange::new(request, source.ca_bundle.as_deref())).map(|exchange| Purchase {
        exchange,
        response: source.http.as_ref().map(|http| http.response.clone()),
        sent: Secrets(values),
    }))
}

fn request(http: &Http, values: &BTreeMap<String, String>) -> Result<http::Request<String>, String> {
    let fill = |fields: &BTreeMap<String, String>| {
        let filled = fields.iter().map(|(name, template)| {
            let mut keys = template.split("$(").skip(1).filter_map(|rest| Some(rest.split_once(')')?.0));
            match keys.find(|key| !values.contains_key(*key)) {
                Some(key) => Err(format!(
                    "{name} needs the key {key}, which no Secret has; put the first credential in the target"
                )),
                None => Ok((name.clone(), expand(template, |key| values.get(key).cloned()))),
            }
        });
        filled.collect::<Result<BTreeMap<_, _>, _>>()
    };
    let (kind, body) = match &http.json {
        Some(fields) => ("application/json", serde_json::json!(fill(fields)?).to_string()),
        None => (sts::FORM, sts::form(fill(&http.form.clone().unwrap_or_default())?)),
    };
    let mut headers = BTreeMap::from([("content-type".to_owned(), kind.to_owned())]);
    headers.extend(fill(&http.headers)?.into_iter().map(|(name, value)| (name.to_ascii_lowercase(), value)));
    let request =
        headers.into_iter().fold(http::Request::post(&http.url), |request, (name, value)| request.header(name, value));
    request.body(body).map_err(|error| format!("the url or a header is not valid: {error}"))
}

impl Purchase {
    pub(super) async fn make(self) -> Result<Credential, String> {
        let asked_at = Timestamp::now();
        let outcome = self.exchange.run().await.and_then(|(status, body)| match &self.response {
            Some(response) => reply::from_json(response, status, &body, asked_at),
            None => reply::from_sts(status, &body),
        });
        outcome
            .and_then(|credential| credential.checked(Timestamp::now()))
            .map_err(|why| self.sent.hide(&why).chars().filter(|c| !c.is_control()).take(LONGEST_MESSAGE).collect())
    }
}
