//! Why no credential was fetched. A reply may hold a secret anywhere, so an error quotes only what the service
//! marks as its message.

use std::time::Duration;

use api::Explain;
use http::StatusCode;
use jiff::Timestamp;
use runtime::{https::SetupError, proxy::InvalidProxy};

/// The request could not be made ready.
#[derive(Debug, thiserror::Error)]
pub(super) enum RequestError {
    #[error("the source names no service")]
    NoSource,
    #[error("Secret {0} does not exist")]
    SecretMissing(String),
    #[error("Secret {secret} lacks the key {key}")]
    KeyMissing { secret: String, key: &'static str },
    #[error("{field} needs the key {key}, which no Secret has")]
    ValueMissing { field: String, key: String },
    #[error("Secret {0} has a key that cannot be sent: {1}")]
    KeyUnsendable(String, http::Error),
    #[error("the url or a header is not valid: {0}")]
    Malformed(http::Error),
    #[error("the endpoint is not valid: {0}")]
    Endpoint(http::uri::InvalidUri),
    #[error("duration: {0}")]
    Duration(jiff::Error),
    #[error("the response's lifetime is not valid")]
    Lifetime,
    #[error(transparent)]
    Proxy(#[from] InvalidProxy),
    #[error(transparent)]
    Client(#[from] SetupError),
}

impl Explain for RequestError {
    fn cure(&self) -> Option<String> {
        let cure = match self {
            Self::NoSource => "name either sts or http",
            Self::SecretMissing(_) => "create it",
            Self::ValueMissing { .. } => "put the first credential in the target",
            Self::Lifetime => "write lifetime like 1h30m, and up to a year",
            Self::Client(error) => return error.cure(),
            Self::Proxy(_) => "correct it in the controller's environment",
            Self::KeyMissing { .. }
            | Self::KeyUnsendable(..)
            | Self::Malformed(_)
            | Self::Endpoint(_)
            | Self::Duration(_) => {
                return None;
            }
        };
        Some(cure.into())
    }
}

/// The request was sent, and brought no credential.
#[derive(Debug, PartialEq, thiserror::Error)]
pub(super) enum ReplyError {
    #[error("cannot reach {route}: {cause}")]
    Unreachable { route: String, cause: String },
    #[error("{route} did not finish its reply within {deadline:?}")]
    Late { route: String, deadline: Duration },
    #[error("the reply has more than {0} bytes")]
    TooLong(usize),
    #[error("the reply broke off: {0}")]
    BrokenOff(String),
    #[error("the service answered {status}{}", quoted(messages))]
    Status { status: StatusCode, messages: Vec<String> },
    #[error("the service refused, as its {field} is not {expected}{}", quoted(messages))]
    Refused { field: String, expected: String, messages: Vec<String> },
    #[error("the reply is not JSON: {0}")]
    NotJson(String),
    #[error("the reply lacks {0}")]
    FieldMissing(String),
    #[error("the reply lacks {0}")]
    ElementMissing(&'static str),
    #[error("the reply's {0} is not a time")]
    NotATime(String),
    #[error("the reply's {0} is not a number of seconds")]
    NotSeconds(String),
    #[error("the reply has an empty key, or one with a control character")]
    BadKey,
    #[error("the reply's credential expired at {0}")]
    Expired(Timestamp),
    #[error("the reply's credential would last for more than a year")]
    LastsTooLong,
}

impl Explain for ReplyError {
    fn cure(&self) -> Option<String> {
        let cure = match self {
            Self::Status { status: StatusCode::PROXY_AUTHENTICATION_REQUIRED, .. } => {
                "check the proxy's user and password in the controller's HTTP_PROXY"
            }
            Self::ElementMissing(_) => "check that the endpoint is one of STS",
            Self::Expired(_) => "check both clocks",
            Self::LastsTooLong => "check its expiry's field and unit",
            _ => return None,
        };
        Some(cure.into())
    }
}

fn quoted(messages: &[String]) -> String {
    messages.iter().map(|message| format!(": {message}")).collect()
}
