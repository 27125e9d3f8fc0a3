//! Which proxy leads to a URL, by the rules of Go, and so of kubectl. proxyvars has those rules for `NO_PROXY`.
//! The matchers in kube and reqwest differ from Go's, and from each other, on subdomains, ports and empty entries.

use std::{fmt, net::Ipv6Addr};

use hyper::Uri;
use proxyvars::NoProxy;

const SCHEMES: [&str; 4] = ["http", "https", "socks5", "socks5h"];

/// It names the setting and never its value, which may hold a password.
#[derive(Debug, PartialEq, thiserror::Error)]
#[error("{0} is not the URL of an http, https or socks5 proxy, with any password percent-encoded")]
pub struct InvalidProxy(&'static str);

/// It is displayed without its user and password.
#[derive(Clone)]
pub struct Proxy(Uri);

impl Proxy {
    pub fn parse(text: &str, setting: &'static str) -> Result<Self, InvalidProxy> {
        let text = text.trim();
        let with_scheme = if text.contains("://") { text.into() } else { format!("http://{text}") };
        let url: Uri = with_scheme.parse().map_err(|_| InvalidProxy(setting))?;
        let has_known_scheme = url.scheme_str().is_some_and(|scheme| SCHEMES.contains(&scheme));
        // A bare `/` or `#` in a password ends the authority early, and we would show the wrong part as the host.
        let ends_early = text.contains('@') && !url.authority().is_some_and(|found| found.as_str().contains('@'));
        if !has_known_scheme || ends_early {
            return Err(InvalidProxy(setting));
        }
        Ok(Self(url))
    }

    /// With the user and the password.
    pub fn url(&self) -> &Uri {
        &self.0
    }

    /// As the URL spells it.
    pub fn password(&self) -> Option<&str> {
        let (user_and_password, _) = self.0.authority()?.as_str().rsplit_once('@')?;
        Some(user_and_password.split_once(':')?.1)
    }
}

impl fmt::Display for Proxy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let port = self.0.port_u16().map(|port| format!(":{port}"));
        write!(f, "{}{}", self.0.host().unwrap_or_default(), port.unwrap_or_default())
    }
}

/// What `HTTPS_PROXY`, `HTTP_PROXY` and `NO_PROXY` say about `target`.
pub fn from_environment(target: &Uri) -> Result<Option<Proxy>, InvalidProxy> {
    choose(target, |name| std::env::var(name).ok())
}

fn choose(target: &Uri, environment: impl Fn(&str) -> Option<String>) -> Result<Option<Proxy>, InvalidProxy> {
    let variable = |name: &str| {
        let spellings = [name.to_owned(), name.to_lowercase()];
        spellings.iter().filter_map(|name| environment(name)).find(|value| !value.is_empty())
    };
    let setting = if target.scheme_str() == Some("https") { "HTTPS_PROXY" } else { "HTTP_PROXY" };
    match variable(setting) {
        Some(proxy) if !is_exempt(target, &variable("NO_PROXY").unwrap_or_default()) => {
            Proxy::parse(&proxy, setting).map(Some)
        }
        _ => Ok(None),
    }
}

/// Unlike Go, proxyvars minds the case of letters, wants brackets around an IPv6 address, and knows loopback
/// only by its addresses.
fn is_exempt(target: &Uri, no_proxy: &str) -> bool {
    let spell = |entry: &str| match entry.trim().parse::<Ipv6Addr>() {
        Ok(address) => format!("[{address}]"),
        Err(_) => entry.to_lowercase(),
    };
    let entries = Vec::from_iter(no_proxy.split(',').chain(["localhost"]).map(spell));
    NoProxy::from(entries.join(",")).matches(&target.to_string().to_lowercase())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(target: &str, variables: &[(&str, &str)]) -> Result<Option<String>, InvalidProxy> {
        let environment = |name: &str| Some(variables.iter().find(|(found, _)| *found == name)?.1.to_owned());
        Ok(choose(&target.parse().unwrap(), environment)?.map(|proxy| proxy.to_string()))
    }

    #[test]
    fn the_scheme_picks_the_variable_and_capitals_come_first() {
        for (target, variables, expected) in [
            ("https://a.test", &[("HTTPS_PROXY", "http://one:1"), ("https_proxy", "two")][..], Some("one:1")),
            ("https://a.test", &[("HTTPS_PROXY", ""), ("https_proxy", "two:2")], Some("two:2")),
            ("https://a.test", &[("HTTP_PROXY", "one"), ("ALL_PROXY", "two")], None),
            ("http://a.test", &[("HTTPS_PROXY", "one"), ("http_proxy", "socks5://me:word@two:2/")], Some("two:2")),
            ("https://a.test", &[("HTTPS_PROXY", "one"), ("no_proxy", "a.test")], None),
            ("https://a.test", &[("HTTPS_PROXY", "not a URL"), ("NO_PROXY", "a.test")], None),
        ] {
            assert_eq!(chosen(target, variables).unwrap().as_deref(), expected, "{variables:?}");
        }
    }

    #[test]
    fn no_proxy_is_read_as_go_reads_it() {
        for (no_proxy, exempt, proxied) in [
            ("", "localhost:6443 127.0.0.2 [::1]:6443", "a.test 10.0.0.1"),
            ("*", "a.test 10.0.0.1", ""),
            ("a.test", "a.test b.a.test B.A.Test:6443", "ba.test test"),
            (".a.test", "b.a.test", "a.test"),
            ("*.A.test", "b.a.test", "a.test"),
            ("a.test:6443,10.0.0.1:443", "a.test:6443 10.0.0.1", "a.test 10.0.0.1:6443"),
            ("10.96.0.0/12,fd00::/8", "10.96.0.1 10.111.0.1:6443 [fd00::1]", "10.112.0.1 [fe00::1]"),
            ("fd00::1", "[fd00::1]:6443", "[fd00::2]"),
            (", <local>, a.test ,,10.0.0.0/33,", "a.test", "b.test 10.0.0.1"),
        ] {
            let is_direct = |host: &str| {
                chosen(&format!("https://{host}"), &[("HTTPS_PROXY", "p"), ("NO_PROXY", no_proxy)]).unwrap().is_none()
            };
            exempt.split_whitespace().for_each(|host| assert!(is_direct(host), "{no_proxy}: {host}"));
            proxied.split_whitespace().for_each(|host| assert!(!is_direct(host), "{no_proxy}: {host}"));
        }
    }

    #[test]
    fn a_url_that_could_be_misread_is_refused() {
        for url in ["ftp://me:word@p", "http://me:wo rd@p", "http://me:12/rd@p", "me:12#rd@p:3128", "http://"] {
            assert_eq!(chosen("https://a.test", &[("HTTPS_PROXY", url)]), Err(InvalidProxy("HTTPS_PROXY")), "{url}");
        }
    }
}
