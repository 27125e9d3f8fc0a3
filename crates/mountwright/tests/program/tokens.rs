//! The controller's token requests, with proxy variables in its environment.

use serde_json::{Value, json};

use crate::{
    mountwright,
    servers::{Files, HOST, LOGIN, LOGIN_HEADER, Reply, Request, Server},
};

fn token_service() -> Server {
    Server::https(|_| Reply::Json(200, json!({"id": "new-id", "key": "new-key", "token": "new-token"})))
}

/// An API server that has one CredentialRotation, keeps nothing, and agrees to every write.
fn cluster_with(source: Value) -> Server {
    let rotation = json!({
        "apiVersion": "mountwright.dev/v1alpha1", "kind": "CredentialRotation",
        "metadata": {"name": "keys", "namespace": "mountwright", "uid": "1", "resourceVersion": "1"},
        "spec": {"source": source, "target": {"secretName": "keys"}},
    });
    let lease = json!({"metadata": {"name": "lease"}, "spec": {"holderIdentity": "test"}});
    Server::https(move |request| {
        let has = |part| request.target.contains(part);
        match request.method.as_str() {
            "GET" if has("watch=true") => Reply::Silence,
            "GET" if has("/credentialrotations?") => Reply::list(json!([rotation])),
            "GET" if has("limit=") => Reply::list(json!([])),
            _ if has("/credentialrotations/") => Reply::Json(200, rotation.clone()),
            _ if has("/leases/") => Reply::Json(200, lease.clone()),
            "GET" => Reply::not_found(),
            _ if has("/secrets") => {
                let mut secret: Value = serde_json::from_str(&request.body).unwrap();
                secret["metadata"]["name"] = json!("keys");
                if let Some(annotations) = secret["metadata"]["annotations"].as_object_mut() {
                    annotations.retain(|_, value| !value.is_null());
                }
                Reply::Json(200, secret)
            }
            _ => Reply::Json(200, serde_json::from_str(&request.body).unwrap()),
        }
    })
}

/// Runs a controller until it reports on the rotation. Returns that report, and all that it wrote or logged.
fn rotate(url: &str, service: &Server, variables: &[(&str, &str)]) -> (Value, String) {
    let response = json!({"accessKeyId": "id", "secretAccessKey": "key", "sessionToken": "token", "lifetime": "1h"});
    let cluster = cluster_with(json!({"http": {"url": url, "response": response}, "caBundle": service.certificate}));
    let files = Files::new();
    let config = files.write("config", files.kubeconfig("one", "127.0.0.1", &cluster));
    let command = mountwright(variables).args(["controller", "--identity=test", "--log-level=trace"]);
    let mut controller = command.args(["--kubeconfig", &config]).spawn().unwrap();
    let mut requests: Vec<Request> = Vec::new();
    let report = lab::wait_for("the rotation's status", || {
        assert!(controller.is_running(), "{}", controller.stderr()?);
        requests.extend(cluster.take_requests());
        let report = requests.iter().find(|request| request.target.contains("/credentialrotations/keys/status"));
        Ok(report.map(|request| serde_json::from_str::<Value>(&request.body)).transpose()?)
    });
    let written: String = requests.iter().map(|request| request.body.as_str()).collect();
    (report.unwrap()["status"]["conditions"][0].take(), written + &controller.stderr().unwrap())
}

#[test]
fn a_token_request_takes_the_proxy_unless_its_host_is_exempt() {
    let service = token_service();
    let proxy = Server::proxy_to(&service);
    let url = format!("https://{HOST}:{}/token", service.port);
    for (no_proxy, tunnels) in [(".test,", 1), ("0.0.0.0/8", 0)] {
        let (ready, said) = rotate(&url, &service, &[("https_proxy", &proxy.url()), ("NO_PROXY", no_proxy)]);
        assert_eq!(ready["status"], "True", "{ready}");
        // The new key, in base64.
        assert!(said.contains("bmV3LWtleQ=="));
        assert_eq!(proxy.take_requests().len().min(1), tunnels, "{no_proxy}");
        assert!(service.take_requests()[0].header("proxy-authorization").is_empty());
    }
}

#[test]
fn a_proxys_refusal_is_reported_without_its_password() {
    let service = token_service();
    let proxy = Server::proxy_to(&service);
    let wrong = proxy.url().replace(LOGIN, "me:hunter22");
    for (scheme, variable, words) in [
        ("https", ("HTTPS_PROXY", wrong.as_str()), format!("through the proxy 127.0.0.1:{}", proxy.port)),
        ("https", ("HTTPS_PROXY", &wrong.replace("http", "ftp")), "HTTPS_PROXY is not the URL of".into()),
        ("http", ("HTTP_PROXY", &proxy.url()), "407 Proxy Authentication Required".into()),
    ] {
        let (ready, said) = rotate(&format!("{scheme}://{HOST}:{}/token", service.port), &service, &[variable]);
        assert!(ready["message"].as_str().unwrap().contains(&words), "{ready}");
        for secret in ["hunter22", "s%40cret", "s@cret", LOGIN_HEADER] {
            assert!(!said.contains(secret), "{secret} is in {said}");
        }
    }
    assert!(service.take_requests().is_empty());
}

#[test]
fn a_redirect_is_not_followed_and_only_the_bundle_is_trusted() {
    let service = Server::https(|_| Reply::Redirect("/elsewhere".into()));
    let url = format!("https://127.0.0.1:{}/token", service.port);
    let (ready, _) = rotate(&url, &token_service(), &[]);
    assert!(ready["message"].as_str().unwrap().contains("invalid peer certificate"), "{ready}");
    assert!(service.take_requests().is_empty());

    let (ready, _) = rotate(&url, &service, &[]);
    assert!(ready["message"].as_str().unwrap().contains("307"), "{ready}");
    assert!(service.take_requests().iter().all(|request| request.target == "/token"));
}
