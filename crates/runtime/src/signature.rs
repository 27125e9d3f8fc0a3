//! AWS Signature Version 4, for two requests whose shapes are fixed. Their URLs are canonical as we write them, so
//! they need none of the general rules. aws-sigv4 has those, and would bring the AWS SDK's runtime crates along.

use std::collections::BTreeMap;

use api::names::{hex, sha256};
use jiff::Timestamp;
use ring::hmac;

pub struct Signer<'a> {
    pub key_id: &'a str,
    pub key: &'a str,
    pub token: Option<&'a str>,
    pub region: &'a str,
    pub service: &'a str,
}

impl Signer<'_> {
    /// All the headers of the request, of which `header` is the one that its service asks for.
    pub fn headers(
        &self,
        method: &str,
        url: &http::Uri,
        header: (&'static str, &str),
        body: &str,
        now: Timestamp,
    ) -> BTreeMap<&'static str, String> {
        let mut headers = BTreeMap::from([
            (header.0, header.1.to_owned()),
            ("host", url.authority().map(ToString::to_string).unwrap_or_default()),
            ("x-amz-date", now.strftime("%Y%m%dT%H%M%SZ").to_string()),
        ]);
        headers
            .extend(self.token.filter(|token| !token.is_empty()).map(|token| ("x-amz-security-token", token.into())));

        let scope = format!("{}/{}/{}/aws4_request", now.strftime("%Y%m%d"), self.region, self.service);
        let names = Vec::from_iter(headers.keys().copied()).join(";");
        let lines: String = headers.iter().map(|(name, value)| format!("{name}:{value}\n")).collect();
        let query = url.query().unwrap_or_default();
        let canonical = format!("{method}\n{}\n{query}\n{lines}\n{names}\n{}", url.path(), sha256(body));
        let statement = format!("AWS4-HMAC-SHA256\n{}\n{scope}\n{}", headers["x-amz-date"], sha256(&canonical));
        let sign = |key: Vec<u8>, text: &str| {
            hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &key), text.as_bytes()).as_ref().to_vec()
        };
        let signature = scope.split('/').chain([&*statement]).fold(format!("AWS4{}", self.key).into_bytes(), sign);
        let authorization = format!(
            "AWS4-HMAC-SHA256 Credential={}/{scope}, SignedHeaders={names}, Signature={}",
            self.key_id,
            hex(&signature)
        );
        headers.insert("authorization", authorization);
        headers
    }
}
