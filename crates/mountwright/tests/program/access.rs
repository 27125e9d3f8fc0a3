//! kubectl's habits: proxies, contexts and impersonation.

use lab::Output;
use serde_json::json;

use crate::{
    mountwright, mountwright_within,
    servers::{Files, HOST, Reply, Server},
};

fn ask(variables: &[(&str, &str)], flags: &str) -> Output {
    mountwright(variables).args(["doctor", "pvc/data"]).args(flags.split_whitespace()).output().unwrap()
}

#[track_caller]
fn assert_unreachable(output: &Output, words: &str) {
    assert_eq!(output.status.code(), Some(3), "{}", output.stderr);
    assert!(output.stderr.contains(words) && !output.stderr.contains("hunter22"), "{}", output.stderr);
}

#[test]
fn the_proxy_variables_and_proxy_url_choose_the_way() {
    let files = Files::new();
    let cluster = Server::empty_cluster();
    let proxy = Server::proxy_to(&cluster);
    let url = proxy.url();
    let with_port = format!("{HOST}:{}", cluster.port);
    for (host, proxy_url, variables, is_proxied) in [
        (HOST, "", &[("HTTPS_PROXY", url.as_str())][..], true),
        (HOST, "", &[("https_proxy", url.trim_start_matches("http://")), ("NO_PROXY", ",10.0.0.0/8,.test,")], true),
        (HOST, "", &[("HTTP_PROXY", &url)], false),
        (HOST, "", &[("HTTPS_PROXY", &url), ("NO_PROXY", ".test, 0.0.0.0/8,")], false),
        (HOST, "", &[("HTTPS_PROXY", &url), ("no_proxy", &with_port)], false),
        ("127.0.0.1", "", &[("HTTPS_PROXY", &url)], false),
        ("localhost", "", &[("HTTPS_PROXY", &url)], false),
        ("127.0.0.1", &url, &[("NO_PROXY", "*")], true),
    ] {
        let mut config = files.kubeconfig("one", host, &cluster);
        config["clusters"][0]["cluster"]["proxy-url"] = json!(proxy_url);
        mountwright(variables).args(["status", "--kubeconfig", &files.write("config", config)]).run().unwrap();
        assert!(!cluster.take_requests().is_empty());
        let tunnels = proxy.take_requests();
        assert_eq!(!tunnels.is_empty(), is_proxied, "{host} {variables:?}");
        assert!(tunnels.iter().all(|tunnel| tunnel.target == format!("{host}:{}", cluster.port)));
    }
}

#[test]
fn a_proxy_that_fails_is_named_without_its_password() {
    let files = Files::new();
    let cluster = Server::empty_cluster();
    let config = files.write("config", files.kubeconfig("one", HOST, &cluster));
    let address = format!("127.0.0.1:{}", Server::proxy_to(&cluster).port);
    for (url, words) in [
        (format!("http://me:hunter22@{address}"), format!("through the proxy {address}: tunnel error")),
        (format!("ftp://me:hunter22@{address}"), "HTTPS_PROXY is not the URL of".into()),
    ] {
        assert_unreachable(&ask(&[("KUBECONFIG", &config), ("HTTPS_PROXY", &url)], "--log-level trace"), &words);
    }
    assert!(cluster.take_requests().is_empty());
}

#[test]
#[ignore = "wide"]
fn in_a_pod_the_controller_goes_straight_to_the_api_server() {
    let files = Files::new();
    let cluster = Server::empty_cluster();
    let proxy = Server::proxy_to(&cluster);
    let account = [("ca.crt", cluster.certificate.as_str()), ("token", "pod"), ("namespace", "mountwright")];
    let [authority, token, namespace] = account.map(|(name, content)| files.write(name, content));
    // Mounting takes root, which the other tests here do without.
    let script = format!(
        "mount -t tmpfs pod /var/run && \
         install -Dt /var/run/secrets/kubernetes.io/serviceaccount {authority} {token} {namespace} && exec \"$@\""
    );
    let port = cluster.port.to_string();
    let variables =
        [("KUBERNETES_SERVICE_HOST", HOST), ("KUBERNETES_SERVICE_PORT", &port), ("HTTPS_PROXY", &proxy.url())];
    let pod = mountwright_within(&["unshare", "--mount", "sh", "-c", &script, "sh"], &variables);
    let mut controller = pod.arg("controller").spawn().unwrap();
    let request = lab::wait_for("a request", || {
        assert!(controller.is_running(), "{}", controller.stderr()?);
        Ok(cluster.take_requests().pop())
    });
    assert_eq!(request.unwrap().header("authorization"), ["Bearer pod"]);
    assert!(proxy.take_requests().is_empty());
}

#[test]
fn flags_choose_from_the_merged_kubeconfigs() {
    let files = Files::new();
    let [one, two] = [Server::empty_cluster(), Server::empty_cluster()];
    let first = files.write("first", files.kubeconfig("one", HOST, &one));
    let second = files.write("second", files.kubeconfig("two", HOST, &two));
    let blank = files.write("blank", json!({"current-context": "", "clusters": null}));
    let list = format!("{blank}.missing:{blank}::{first}:{second}");
    for (flags, cluster, user, namespace) in [
        ("", &one, "one", "one"),
        ("--context=", &one, "one", "one"),
        ("--context two", &two, "two", "two"),
        ("--cluster two", &two, "one", "one"),
        ("--user two", &one, "two", "one"),
        ("--context two -n team", &two, "two", "team"),
        (&format!("--kubeconfig {second}"), &two, "two", "two"),
    ] {
        let output = ask(&[("KUBECONFIG", &list)], flags);
        let requests = cluster.take_requests();
        let request = requests.first().unwrap_or_else(|| panic!("{flags}: {}", output.stderr));
        assert!(output.stderr.contains(&format!("namespace {namespace} has no claim")), "{flags}: {}", output.stderr);
        assert_eq!(request.header("authorization"), [format!("Bearer {user}")], "{flags}");
    }

    let broken = files.write("broken", "users:\n- name: a\n  user: {token: hunter22]\n");
    for (flags, words) in [
        ("--context three", "no context \"three\""),
        ("--cluster three", "no cluster \"three\""),
        ("--user three", "no user \"three\""),
        (&format!("--kubeconfig {blank}"), "no current context"),
        (&format!("--kubeconfig {blank}.missing"), "blank.missing"),
        (&format!("--kubeconfig {broken}"), "line 3"),
    ] {
        assert_unreachable(&ask(&[("KUBECONFIG", &list)], flags), words);
    }
    assert_unreachable(&ask(&[], ""), "this is not a pod");
}

#[test]
fn a_server_that_the_kubeconfigs_authority_did_not_sign_gets_no_token() {
    let files = Files::new();
    let cluster = Server::empty_cluster();
    let mut config = files.kubeconfig("one", HOST, &cluster);
    files.write("one.pem", Server::empty_cluster().certificate);
    assert_unreachable(&ask(&[("KUBECONFIG", &files.write("config", &config))], ""), "certificate");
    assert!(cluster.take_requests().is_empty());

    config["clusters"][0]["cluster"]["insecure-skip-tls-verify"] = json!(true);
    ask(&[("KUBECONFIG", &files.write("config", &config))], "");
    assert!(!cluster.take_requests().is_empty());
}

#[test]
fn a_credential_plugin_hears_of_the_cluster_and_gives_the_token() {
    let files = Files::new();
    let cluster = Server::empty_cluster();
    let mut config = files.kubeconfig("one", HOST, &cluster);
    let version = "client.authentication.k8s.io/v1";
    let credential = json!({"apiVersion": version, "kind": "ExecCredential", "status": {"token": "fresh"}});
    let script = format!("case $KUBERNETES_EXEC_INFO in *:{}*) echo '{credential}';; esac", cluster.port);
    config["users"][0]["user"] = json!({"exec": {
        "apiVersion": version, "command": "/bin/sh", "args": ["-c", script],
        "provideClusterInfo": true, "interactiveMode": "Never",
    }});
    ask(&[("KUBECONFIG", &files.write("config", config))], "");
    assert_eq!(cluster.take_requests()[0].header("authorization"), ["Bearer fresh"]);
}

#[test]
fn each_request_impersonates_whom_the_flags_name() {
    let files = Files::new();
    let cluster = Server::empty_cluster();
    let config = files.write("config", files.kubeconfig("one", HOST, &cluster));
    let variables = [("KUBECONFIG", config.as_str())];
    mountwright(&variables).args("--as ada status --as-group a --as-group b --as-uid 7".split(' ')).run().unwrap();
    let requests = cluster.take_requests();
    assert!(requests.len() > 1);
    for request in requests {
        assert_eq!(request.header("impersonate-user"), ["ada"]);
        assert_eq!(request.header("impersonate-group"), ["a", "b"]);
        assert_eq!(request.header("impersonate-uid"), ["7"]);
    }
    assert_unreachable(&ask(&variables, "--as-group a"), "give --as too");
}

#[test]
fn a_silent_server_is_given_up_after_the_request_timeout() {
    let files = Files::new();
    let config = files.write("config", files.kubeconfig("one", HOST, &Server::https(|_| Reply::Silence)));
    let variables = [("KUBECONFIG", config.as_str())];
    let command = mountwright(&variables).args(["status", "--request-timeout=200ms"]);
    let well_within_the_default = std::time::Duration::from_secs(20);
    assert_unreachable(&command.deadline(well_within_the_default).output().unwrap(), "did not answer in time");
    assert_eq!(ask(&variables, "--request-timeout=soon").status.code(), Some(2));
}
