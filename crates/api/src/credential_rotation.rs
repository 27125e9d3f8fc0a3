//! `CredentialRotation`: keeps a Secret supplied with short-lived storage credentials.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::{CustomResource, KubeSchema};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Condition;

/// The keys that a rotation writes to its Secret, named as AWS's tools read them.
pub const ACCESS_KEY_ID: &str = "AWS_ACCESS_KEY_ID";
pub const SECRET_ACCESS_KEY: &str = "AWS_SECRET_ACCESS_KEY";
pub const SESSION_TOKEN: &str = "AWS_SESSION_TOKEN";
/// Each new value of this annotation asks for one rotation.
pub const ROTATE: &str = "mountwright.dev/rotate";

const URL: &str = r"^https?://[^\s@/]+(/\S*)?$";
const DURATION: &str = "^([0-9]{1,5}[hms]){1,3}$";
const NAME: &str = "^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$";

#[derive(CustomResource, Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "mountwright.dev",
    version = "v1alpha1",
    kind = "CredentialRotation",
    namespaced,
    status = "CredentialRotationStatus",
    category = "mountwright",
    derive = "PartialEq",
    doc = "Renews the storage credential in a Secret before it expires. It belongs in Mountwright's namespace.",
    printcolumn = r#"{"name": "Ready", "type": "string", "jsonPath": ".status.conditions[0].status"}"#,
    printcolumn = r#"{"name": "Reason", "type": "string", "jsonPath": ".status.conditions[0].reason"}"#,
    printcolumn = r#"{"name": "Rotated", "type": "date", "jsonPath": ".status.lastRotation"}"#,
    printcolumn = r#"{"name": "Expires", "type": "string", "jsonPath": ".status.expiresAt"}"#,
    printcolumn = r#"{"name": "Next", "type": "string", "jsonPath": ".status.nextAttempt"}"#,
    printcolumn = r#"{"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"}"#,
    printcolumn = r#"{"name": "Message", "type": "string", "priority": 1, "jsonPath": ".status.conditions[0].message"}"#
)]
#[serde(rename_all = "camelCase")]
/// Where credentials come from, and where they go.
pub struct CredentialRotationSpec {
    /// The service that issues the credentials.
    pub source: Source,
    /// Where the credentials are stored.
    pub target: Target,
    /// Also rotate at these times: five cron fields, in UTC. The real expiry always comes first.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 200), pattern(r"^\S+( +\S+){4}$"))]
    pub schedule: Option<String>,
    /// Fetch nothing and start no Job.
    #[serde(default)]
    pub suspend: bool,
    /// Jobs to run, in order, after each new credential has been stored.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 16))]
    pub after: Vec<After>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, KubeSchema)]
#[x_kube(validation = Rule::new("has(self.sts) != has(self.http)").message("name either sts or http"))]
#[serde(rename_all = "camelCase")]
pub struct Source {
    /// AssumeRole, as AWS and MinIO offer it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sts: Option<Sts>,
    /// Any service that answers a POST with JSON.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub http: Option<Http>,
    /// The certificate authorities to trust, as PEM. Absent: the public ones.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ca_bundle: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Sts {
    /// The service's URL, such as `https://sts.eu-west-1.amazonaws.com`.
    #[schemars(pattern(r"^https?://[^\s@/?#]+(/[A-Za-z0-9._~-]+)*/?$"))]
    pub endpoint: String,
    /// The region to sign for. Absent: us-east-1.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(pattern("^[A-Za-z0-9_-]+$"))]
    pub region: Option<String>,
    /// The role. MinIO needs none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub role_arn: Option<String>,
    /// The role's external id, if it has one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub external_id: Option<String>,
    /// A Secret with AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, and perhaps AWS_SESSION_TOKEN.
    pub secret_ref: SecretRef,
    /// How long each credential is to last, such as `1h`. Absent: the service decides.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(pattern(DURATION))]
    pub duration: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, KubeSchema)]
#[x_kube(validation = Rule::new("!(has(self.form) && has(self.json))").message("name form or json, not both"))]
#[serde(rename_all = "camelCase")]
pub struct Http {
    /// Where to POST.
    #[schemars(pattern(URL))]
    pub url: String,
    /// A form to send. In a value, `$(KEY)` is that key of the target Secret, or else of `secretRef`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub form: Option<BTreeMap<String, String>>,
    /// A JSON object of strings to send, with `$(KEY)` as in `form`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub json: Option<BTreeMap<String, String>>,
    /// Headers to send, with `$(KEY)` as in `form`.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub headers: BTreeMap<String, String>,
    /// A Secret with further values.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub secret_ref: Option<SecretRef>,
    /// Where the reply has each field, as names or list positions joined by dots, such as `data.ak`.
    pub response: Response,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, KubeSchema)]
#[x_kube(validation = Rule::new("(has(self.expiration) ? 1 : 0) + (has(self.expiresIn) ? 1 : 0) + (has(self.lifetime) ? 1 : 0) == 1")
    .message("name one of expiration, expiresIn and lifetime"))]
#[serde(rename_all = "camelCase")]
pub struct Response {
    /// The access key's id.
    pub access_key_id: String,
    /// The secret key.
    pub secret_access_key: String,
    /// The session token. Absent: there is none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub session_token: Option<String>,
    /// When it expires: in RFC 3339, or in seconds or milliseconds since 1970.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub expiration: Option<String>,
    /// In how many seconds it expires.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub expires_in: Option<String>,
    /// Not a field but a time, such as `12h`, for a service that does not say.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(pattern(DURATION))]
    pub lifetime: Option<String>,
    /// What a reply must say, beyond HTTP's 2xx, to count.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub success: Option<Success>,
    /// The field in which the service explains a refusal.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub message: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Success {
    /// The field with the result.
    pub field: String,
    /// Its value on success, as text, such as `"200"`.
    pub equals: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct SecretRef {
    /// A Secret in this namespace.
    #[schemars(length(max = 253), pattern(NAME))]
    pub name: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Target {
    /// The Secret that gets AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_SESSION_TOKEN. It is made if
    /// missing, keeps its other keys, and outlives this object.
    #[schemars(length(max = 253), pattern(NAME))]
    pub secret_name: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct After {
    /// A suspended CronJob in this namespace, whose Job template is used.
    #[schemars(length(max = 52), pattern(NAME))]
    pub cron_job_name: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
/// The state of the credential.
pub struct CredentialRotationStatus {
    /// `Ready` is true when a valid credential is stored, nothing has failed since, and its Jobs have run.
    pub conditions: Vec<Condition>,
    /// When the stored credential was fetched.
    pub last_rotation: Option<Time>,
    /// When it expires.
    pub expires_at: Option<Time>,
    /// When the next credential will be fetched.
    pub next_attempt: Option<Time>,
    /// Why the last attempt or Job failed, until one succeeds.
    pub last_error: Option<String>,
    /// The Job that has failed and is run again, until it completes.
    pub failed_job: Option<String>,
    /// The Jobs that have completed for the stored credential.
    pub completed_jobs: Vec<String>,
}
