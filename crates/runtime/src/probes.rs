//! Kubelet's probes: `/healthz` answers while the event loop turns, and `/readyz` once the
//! process can do its job. The same port serves `/metrics`, if the process has any. Three fixed paths
//! need no router, so this uses the hyper that kube links already.

use std::{
    convert::Infallible,
    io,
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use http_body_util::Full;
use hyper::{
    Response, StatusCode,
    body::Bytes,
    header::{CONTENT_TYPE, HeaderValue},
    server::conn::http1,
    service::service_fn,
};
use hyper_util::rt::TokioIo;
use tokio::net::TcpListener;

const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";
/// A client that says nothing must not hold a connection for ever.
const CONNECTION_DEADLINE: Duration = Duration::from_secs(10);
/// Accepting fails when descriptors run out; do not spin meanwhile.
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

#[derive(Clone, Default)]
pub struct Probes {
    ready: Arc<AtomicBool>,
    metrics: Arc<OnceLock<Metrics>>,
}

type Metrics = Box<dyn Fn() -> String + Send + Sync>;

impl Probes {
    pub fn set_ready(&self, ready: bool) {
        self.ready.store(ready, Ordering::Relaxed);
    }

    /// `render` gives the present values, in the OpenMetrics text format.
    pub fn offer_metrics(&self, render: impl Fn() -> String + Send + Sync + 'static) {
        self.metrics.get_or_init(|| Box::new(render));
    }

    /// Answers probes on `address` in the background.
    pub async fn serve(&self, address: SocketAddr) -> io::Result<()> {
        let listener = match TcpListener::bind(address).await {
            // `[::]` means every address, also on a kernel without IPv6.
            Err(_) if address.ip() == Ipv6Addr::UNSPECIFIED => {
                TcpListener::bind((Ipv4Addr::UNSPECIFIED, address.port())).await?
            }
            outcome => outcome?,
        };
        let probes = self.clone();
        tokio::spawn(async move {
            loop {
                let Ok((stream, _)) = listener.accept().await else {
                    tokio::time::sleep(ACCEPT_RETRY).await;
                    continue;
                };
                let probes = probes.clone();
                let service = service_fn(move |request| {
                    std::future::ready(Ok::<_, Infallible>(probes.answer(request.uri().path())))
                });
                let connection = http1::Builder::new().serve_connection(TokioIo::new(stream), service);
                tokio::spawn(tokio::time::timeout(CONNECTION_DEADLINE, connection));
            }
        });
        Ok(())
    }

    fn answer(&self, path: &str) -> Response<Full<Bytes>> {
        if let ("/metrics", Some(render)) = (path, self.metrics.get()) {
            let mut response = Response::new(render().into());
            response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(OPEN_METRICS));
            return response;
        }
        let (status, body) = match path {
            "/readyz" if !self.ready.load(Ordering::Relaxed) => (StatusCode::SERVICE_UNAVAILABLE, "not ready\n"),
            "/readyz" | "/healthz" => (StatusCode::OK, "ok\n"),
            _ => (StatusCode::NOT_FOUND, "not found\n"),
        };
        let mut response = Response::new(body.into());
        *response.status_mut() = status;
        response
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_process_is_alive_before_it_is_ready() {
        let probes = Probes::default();
        let statuses = || ["/healthz", "/readyz", "/"].map(|path| probes.answer(path).status().as_u16());
        assert_eq!(statuses(), [200, 503, 404]);
        probes.set_ready(true);
        assert_eq!(statuses(), [200, 200, 404]);
    }
}
