//! Reads a credential from a service's reply.

use api::credential_rotation::Response;
use http::StatusCode;
use jiff::{SignedDuration, Timestamp};
use serde_json::Value;

use super::error::{ReplyError, RequestError};

/// Beyond this, the time is in another unit or means "never", and nothing would be rotated.
const LONGEST_LIFE: SignedDuration = SignedDuration::from_hours(366 * 24);
/// As seconds this is in the year 5138, and as milliseconds in 1973.
const FIRST_MILLISECOND: i64 = 100_000_000_000;

/// It has no `Debug`, so that it cannot reach a log.
pub(super) struct Credential {
    pub(super) id: String,
    pub(super) key: String,
    pub(super) token: Option<String>,
    pub(super) expires_at: Timestamp,
}

impl Credential {
    pub(super) fn checked(self, now: Timestamp) -> Result<Self, ReplyError> {
        let is_bad = |part: &String| part.is_empty() || part.contains(char::is_control);
        if [&self.id, &self.key].into_iter().chain(&self.token).any(is_bad) {
            Err(ReplyError::BadKey)
        } else if self.expires_at <= now {
            Err(ReplyError::Expired(self.expires_at))
        } else if now.duration_until(self.expires_at) > LONGEST_LIFE {
            Err(ReplyError::LastsTooLong)
        } else {
            Ok(self)
        }
    }
}

/// The life of a credential whose reply names no expiry, or zero. It is read before the request is sent, because
/// the request may spend a credential.
pub(super) fn lifetime(fields: &Response) -> Result<SignedDuration, RequestError> {
    let Some(text) = &fields.lifetime else { return Ok(SignedDuration::ZERO) };
    let is_valid = |life: &SignedDuration| (SignedDuration::from_secs(1)..=LONGEST_LIFE).contains(life);
    text.parse().ok().filter(is_valid).ok_or(RequestError::Lifetime)
}

pub(super) fn from_json(
    fields: &Response,
    lifetime: SignedDuration,
    status: StatusCode,
    body: &[u8],
    asked_at: Timestamp,
) -> Result<Credential, ReplyError> {
    let reply = serde_json::from_slice::<Value>(body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body));
    let text = |path: &String| match reply.as_ref().ok()?.pointer(&format!("/{}", path.replace('.', "/")))? {
        Value::String(text) => Some(text.clone()),
        scalar @ (Value::Number(_) | Value::Bool(_)) => Some(scalar.to_string()),
        _ => None,
    };
    let messages = Vec::from_iter(fields.message.as_ref().and_then(text));
    if !status.is_success() {
        return Err(ReplyError::Status { status, messages });
    }
    if let Err(error) = &reply {
        return Err(ReplyError::NotJson(error.to_string()));
    }
    if let Some(success) = &fields.success
        && text(&success.field).as_ref() != Some(&success.equals)
    {
        return Err(ReplyError::Refused { field: success.field.clone(), expected: success.equals.clone(), messages });
    }
    let field = |path: &String| text(path).ok_or_else(|| ReplyError::FieldMissing(path.clone()));
    let expires_at = if let Some(path) = &fields.expiration {
        time(&field(path)?).ok_or_else(|| ReplyError::NotATime(path.clone()))?
    } else if let Some(path) = &fields.expires_in {
        let later = |seconds: f64| asked_at.checked_add(SignedDuration::try_from_secs_f64(seconds).ok()?).ok();
        field(path)?.parse().ok().and_then(later).ok_or_else(|| ReplyError::NotSeconds(path.clone()))?
    } else {
        asked_at + lifetime
    };
    let token = fields.session_token.as_ref().map(field).transpose()?;
    Ok(Credential { id: field(&fields.access_key_id)?, key: field(&fields.secret_access_key)?, token, expires_at })
}

fn time(text: &str) -> Option<Timestamp> {
    match text.parse::<f64>().map(|number| number as i64) {
        Ok(number) if number >= FIRST_MILLISECOND => Timestamp::from_millisecond(number).ok(),
        Ok(number) => Timestamp::from_second(number).ok(),
        Err(_) => text.parse().ok(),
    }
}

pub(super) fn from_sts(status: StatusCode, body: &[u8]) -> Result<Credential, ReplyError> {
    let reply = str::from_utf8(body).ok().and_then(|text| roxmltree::Document::parse(text).ok());
    let text = |name: &str| {
        let element = reply.as_ref()?.descendants().find(|node| node.tag_name().name() == name)?;
        Some(element.text()?.trim().to_owned())
    };
    if !status.is_success() {
        return Err(ReplyError::Status {
            status,
            messages: ["Code", "Message"].into_iter().filter_map(text).collect(),
        });
    }
    let field = |name| text(name).ok_or(ReplyError::ElementMissing(name));
    Ok(Credential {
        id: field("AccessKeyId")?,
        key: field("SecretAccessKey")?,
        token: Some(field("SessionToken")?),
        expires_at: time(&field("Expiration")?).ok_or_else(|| ReplyError::NotATime("Expiration".into()))?,
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    const NOW: i64 = 1_800_000_000;

    fn read(status: u16, body: &str) -> Result<i64, ReplyError> {
        let map = json!({"accessKeyId": "data.0.ak", "secretAccessKey": "data.0.sk", "expiration": "data.0.end",
            "success": {"field": "code", "equals": "200"}, "message": "message"});
        let map = serde_json::from_value(map).unwrap();
        let now = Timestamp::from_second(NOW).unwrap();
        let credential =
            from_json(&map, SignedDuration::ZERO, status.try_into().unwrap(), body.as_bytes(), now)?.checked(now)?;
        Ok(credential.expires_at.as_second() - NOW)
    }

    fn reply(key: &str, end: Value) -> String {
        json!({"code": 200, "data": [{"ak": "id", "sk": key, "end": end}]}).to_string()
    }

    #[test]
    fn an_expiry_may_come_in_any_usual_form() {
        for end in [
            json!("2027-01-15T09:00:00Z"),
            json!("2027-01-15 17:00:00+08:00"),
            json!(NOW + 3600),
            json!("1800003600000"),
        ] {
            assert_eq!(read(200, &reply("hunter22", end)), Ok(3600));
        }
    }

    #[test]
    fn a_bad_reply_is_named_but_not_quoted() {
        for (status, body, why) in [
            (403, r#"{"message": "spent"}"#.into(), "403 Forbidden: spent"),
            (302, "hunter22".into(), "302 Found"),
            (200, "hunter22".into(), "not JSON"),
            (200, r#"{"code": "hunter22", "message": "no"}"#.into(), "code is not 200: no"),
            (200, r#"{"code": 200, "data": null}"#.into(), "lacks data.0.end"),
            (200, reply("", json!(NOW + 9)), "empty key"),
            (200, reply("hunter22", json!("hunter22")), "not a time"),
            (200, reply("hunter22", json!(NOW)), "expired at"),
            (200, reply("hunter22", json!("9999-01-01T00:00:00Z")), "more than a year"),
        ] {
            let error = read(status, &body).unwrap_err().to_string();
            assert!(error.contains(why) && !error.contains("hunter22"), "{error}");
        }
    }

    proptest! {
        #![proptest_config(testkit::seeded())]

        #[test]
        fn a_reply_that_is_cut_short_gives_no_credential(cut in 1..150usize) {
            let xml = "<R><AccessKeyId>id</AccessKeyId><SecretAccessKey>key</SecretAccessKey><SessionToken>token</SessionToken>\
                <Expiration>2027-01-15T09:00:00Z</Expiration></R>";
            let json = reply("key", json!(NOW + 9));
            prop_assert!(from_sts(StatusCode::OK, xml.as_bytes()).is_ok() && read(200, &json).is_ok());
            prop_assert!(from_sts(StatusCode::OK, &xml.as_bytes()[..xml.len() - cut]).is_err());
            prop_assert!(read(200, &json[..json.len().saturating_sub(cut)]).is_err());
        }
    }
}
