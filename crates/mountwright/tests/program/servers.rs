//! Servers on loopback that note each request. They last until the test program ends.

use std::{
    io::{self, BufRead, BufReader, Read, Write},
    net::{Shutdown, TcpListener, TcpStream},
    sync::{Arc, Mutex},
    thread,
};

use rustls::{ServerConfig, ServerConnection, StreamOwned, pki_types::PrivateKeyDer};
use serde_json::{Value, json};

/// Linux takes this address for the machine itself, but the rules for proxies do not count it as loopback.
pub const HOST: &str = "0.0.0.0";
/// `me:s@cret` in a URL, and in a header.
pub const LOGIN: &str = "me:s%40cret";
pub const LOGIN_HEADER: &str = "Basic bWU6c0BjcmV0";

#[derive(Clone, Debug)]
pub struct Request {
    pub method: String,
    pub target: String,
    headers: Vec<(String, String)>,
    pub body: String,
}

impl Request {
    pub fn header(&self, name: &str) -> Vec<&str> {
        let matching = self.headers.iter().filter(|(found, _)| found.eq_ignore_ascii_case(name));
        matching.map(|(_, value)| value.as_str()).collect()
    }

    fn read(stream: &mut impl BufRead) -> io::Result<Self> {
        let mut lines = stream.lines();
        let first = lines.next().ok_or(io::ErrorKind::UnexpectedEof)??;
        let mut words = first.split(' ').map(String::from);
        let method = words.next().unwrap_or_default();
        let target = words.next().unwrap_or_default();
        let mut request = Self { method, target, headers: Vec::new(), body: String::new() };
        for line in lines {
            let line = line?;
            let Some((name, value)) = line.split_once(": ") else { break };
            request.headers.push((name.into(), value.into()));
        }
        let length = request.header("content-length").first().map_or(0, |length| length.parse().unwrap());
        stream.take(length).read_to_string(&mut request.body)?;
        Ok(request)
    }
}

pub enum Reply {
    Json(u16, Value),
    Redirect(String),
    /// None, for as long as the client waits.
    Silence,
}

impl Reply {
    pub fn list(items: Value) -> Self {
        Self::Json(
            200,
            json!({"apiVersion": "v1", "kind": "List", "metadata": {"resourceVersion": "1"}, "items": items}),
        )
    }

    pub fn not_found() -> Self {
        Self::Json(404, json!({"kind": "Status", "status": "Failure", "reason": "NotFound", "code": 404}))
    }

    fn send(self, stream: &mut (impl Read + Write)) -> io::Result<()> {
        let (status, headers, body) = match self {
            Self::Json(status, body) => (status, String::new(), body.to_string()),
            Self::Redirect(url) => (307, format!("Location: {url}\r\n"), String::new()),
            Self::Silence => return io::copy(stream, &mut io::sink()).map(drop),
        };
        let length = body.len();
        let text =
            format!("HTTP/1.1 {status} \r\n{headers}Content-Length: {length}\r\nConnection: close\r\n\r\n{body}");
        stream.write_all(text.as_bytes())?;
        stream.flush()
    }
}

type Log = Arc<Mutex<Vec<Request>>>;

pub struct Server {
    pub port: u16,
    /// As PEM. Empty without TLS.
    pub certificate: String,
    log: Log,
}

impl Server {
    pub fn https(answer: impl Fn(&Request) -> Reply + Send + Sync + 'static) -> Self {
        let made = rcgen::generate_simple_self_signed([HOST, "127.0.0.1", "localhost"].map(String::from)).unwrap();
        let key = PrivateKeyDer::Pkcs8(made.signing_key.serialize_der().into());
        #[expect(deprecated, reason = "so we get the provider that the program has")]
        let tls = ServerConfig::builder().with_no_client_auth();
        let tls = Arc::new(tls.with_single_cert(vec![made.cert.der().clone()], key).unwrap());
        let server = Self::listen(move |socket, log| {
            let mut stream = BufReader::new(StreamOwned::new(ServerConnection::new(tls.clone()).unwrap(), socket));
            let request = Request::read(&mut stream)?;
            log.lock().unwrap().push(request.clone());
            answer(&request).send(stream.get_mut())
        });
        Self { certificate: made.cert.pem(), ..server }
    }

    /// An API server with no objects.
    pub fn empty_cluster() -> Self {
        Self::https(
            |request| if request.target.contains("limit=") { Reply::list(json!([])) } else { Reply::not_found() },
        )
    }

    /// Wants [`LOGIN`], and opens tunnels only to `destination`. It refuses all else, and quotes the password then.
    pub fn proxy_to(destination: &Self) -> Self {
        let port = destination.port;
        Self::listen(move |mut client, log| {
            let request = Request::read(&mut BufReader::new(&client))?;
            log.lock().unwrap().push(request.clone());
            if request.method != "CONNECT" || request.header("proxy-authorization") != [LOGIN_HEADER] {
                return Reply::Json(407, json!({"message": format!("{LOGIN} may not")})).send(&mut client);
            }
            let server = TcpStream::connect(("127.0.0.1", port))?;
            client.write_all(b"HTTP/1.1 200 OK\r\n\r\n")?;
            let pass = |mut from: &TcpStream, mut to: &TcpStream| {
                io::copy(&mut from, &mut to).and_then(|_| to.shutdown(Shutdown::Write))
            };
            thread::scope(|scope| {
                scope.spawn(|| pass(&client, &server));
                pass(&server, &client)
            })
        })
    }

    fn listen(serve: impl Fn(TcpStream, &Log) -> io::Result<()> + Send + Sync + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let server =
            Self { port: listener.local_addr().unwrap().port(), certificate: String::new(), log: Log::default() };
        let shared = Arc::new((serve, server.log.clone()));
        thread::spawn(move || {
            for socket in listener.incoming().flatten() {
                let shared = shared.clone();
                thread::spawn(move || (shared.0)(socket, &shared.1));
            }
        });
        server
    }

    /// A proxy's URL, with the right password.
    pub fn url(&self) -> String {
        format!("http://{LOGIN}@127.0.0.1:{}", self.port)
    }

    /// Those since the last call.
    pub fn take_requests(&self) -> Vec<Request> {
        std::mem::take(&mut self.log.lock().unwrap())
    }
}

/// A directory for kubeconfigs.
pub struct Files(tempfile::TempDir);

impl Files {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub fn write(&self, name: &str, content: impl ToString) -> String {
        let path = self.0.path().join(name);
        std::fs::write(&path, content.to_string()).unwrap();
        path.display().to_string()
    }

    /// A kubeconfig whose cluster, user, token, context and namespace are all called `name`.
    pub fn kubeconfig(&self, name: &str, host: &str, server: &Server) -> Value {
        let authority = self.write(&format!("{name}.pem"), &server.certificate);
        let cluster = json!({"server": format!("https://{host}:{}", server.port), "certificate-authority": authority});
        json!({
            "current-context": name,
            "clusters": [{"name": name, "cluster": cluster}],
            "users": [{"name": name, "user": {"token": name}}],
            "contexts": [{"name": name, "context": {"cluster": name, "user": name, "namespace": name}}],
        })
    }
}
