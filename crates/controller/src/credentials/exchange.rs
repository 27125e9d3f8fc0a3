//! One HTTP request and its reply, within limits of time and size.

use std::time::Duration;

use reqwest::Client;
use runtime::{
    https::{self, SetupError, causes},
    proxy::Proxy,
};

use super::error::{ReplyError, RequestError};

const DEADLINE: Duration = Duration::from_secs(30);
/// The longest session tokens have some kilobytes.
const LARGEST_REPLY: usize = 64 << 10;

pub(super) struct Exchange {
    client: Client,
    request: reqwest::Request,
    /// The service's host, and the proxy's, for messages.
    route: String,
    deadline: Duration,
}

impl Exchange {
    pub(super) fn new(
        request: http::Request<String>,
        ca_bundle: Option<&str>,
        proxy: Option<&Proxy>,
    ) -> Result<Self, RequestError> {
        let mut route = request.uri().host().unwrap_or_default().to_owned();
        if let Some(proxy) = proxy {
            route = format!("{route} through the proxy {proxy}");
        }
        let client = https::client(ca_bundle, proxy)?;
        Ok(Self { client, request: request.try_into().map_err(SetupError::from)?, route, deadline: DEADLINE })
    }

    pub(super) async fn run(self) -> Result<(http::StatusCode, Vec<u8>), ReplyError> {
        let Self { client, request, route, deadline } = self;
        let exchange = async {
            let unreachable = |error| ReplyError::Unreachable { route: route.clone(), cause: causes(error) };
            let mut reply = client.execute(request).await.map_err(unreachable)?;
            let mut body = Vec::new();
            while let Some(chunk) = reply.chunk().await.map_err(|error| ReplyError::BrokenOff(causes(error)))? {
                if body.len() + chunk.len() > LARGEST_REPLY {
                    return Err(ReplyError::TooLong(LARGEST_REPLY));
                }
                body.extend_from_slice(&chunk);
            }
            Ok((reply.status(), body))
        };
        let late = |_| Err(ReplyError::Late { route: route.clone(), deadline });
        tokio::time::timeout(deadline, exchange).await.unwrap_or_else(late)
    }
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};

    use super::*;

    /// The server sends `start`, then `more` over and over, and never closes first.
    async fn fails(start: &'static str, more: &'static str, deadline: Duration) -> String {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let request =
            http::Request::post(format!("http://{}", listener.local_addr().unwrap())).body(String::new()).unwrap();
        std::thread::spawn(move || {
            let mut stream = listener.accept().unwrap().0;
            let _ = stream.read(&mut [0; 1024]).and_then(|_| stream.write_all(start.as_bytes()));
            while !more.is_empty() && stream.write_all(more.as_bytes()).is_ok() {}
            let _ = stream.read_to_end(&mut Vec::new());
        });
        Exchange { deadline, ..Exchange::new(request, None, None).unwrap() }.run().await.unwrap_err().to_string()
    }

    #[tokio::test]
    async fn a_reply_that_never_ends_is_given_up() {
        assert!(fails("HTTP/1.1 200 OK\r\n\r\n", "on and on ", DEADLINE).await.contains("more than 65536 bytes"));
        assert!(fails("HTTP/1.1 200 OK\r\n\r\n{", "", Duration::from_millis(100)).await.contains("did not finish"));
        assert!(fails("gibberish\r\n\r\n", "", DEADLINE).await.contains("cannot reach 127.0.0.1"));
    }
}
