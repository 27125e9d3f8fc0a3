//! The two helpers of a transfer. Together they lead from a socket on the receiving node to the source's agent, or to
//! rsync, over TLS. Both have the same key, which was made for this transfer, and each trusts only that.

use std::{io, net::SocketAddr, path::Path, sync::Arc, time::Duration};

use api::{
    helper::{CERTIFICATE, CERTIFIED_NAME, IMPORT_DIR, KEYS_DIR, PRIVATE_KEY, TRANSFER_DIR, TRANSFER_PORT},
    local_volume::SOURCE_SOCKET,
};
use host::Context;
use rustls::{
    ClientConfig, RootCertStore, ServerConfig,
    pki_types::{CertificateDer, PrivateKeyDer, ServerName, pem::PemObject},
    server::WebPkiClientVerifier,
};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpListener, TcpStream, UnixListener, UnixStream},
    time::timeout,
};
use tokio_rustls::{TlsAcceptor, TlsConnector};

/// For each direction of a connection.
const BUFFER: usize = 256 << 10;
/// For connecting, and for the handshake.
const DEADLINE: Duration = Duration::from_secs(10);
/// A peer that has acknowledged nothing for this long is gone, or cut off.
const SILENCE: Duration = Duration::from_secs(20);
const KEEPALIVE: Duration = Duration::from_secs(5);

/// What the helper on the source's node leads to.
#[derive(Clone, Copy)]
pub enum Source {
    Agent,
    /// The files of another driver's volume.
    Files,
}

struct Keys {
    acceptor: TlsAcceptor,
    connector: TlsConnector,
}

impl Keys {
    fn read(directory: &Path) -> io::Result<Self> {
        let read = || {
            let certificate = CertificateDer::from_pem_file(directory.join(CERTIFICATE))?;
            let key = PrivateKeyDer::from_pem_file(directory.join(PRIVATE_KEY))?;
            let mut roots = RootCertStore::empty();
            roots.add(certificate.clone())?;
            let roots = Arc::new(roots);
            #[expect(deprecated, reason = "the other provider would need cmake, and be a second one in the program")]
            let provider = Arc::new(rustls::crypto::ring::default_provider());
            let versions = &[&rustls::version::TLS13];
            let clients = WebPkiClientVerifier::builder_with_provider(roots.clone(), provider.clone()).build()?;
            let server = ServerConfig::builder_with_provider(provider.clone())
                .with_protocol_versions(versions)?
                .with_client_cert_verifier(clients)
                .with_single_cert(vec![certificate.clone()], key.clone_key())?;
            let client = ClientConfig::builder_with_provider(provider)
                .with_protocol_versions(versions)?
                .with_root_certificates(roots)
                .with_client_auth_cert(vec![certificate], key)?;
            Ok(Self { acceptor: Arc::new(server).into(), connector: Arc::new(client).into() })
        };
        read().map_err(|error: Box<dyn std::error::Error + Send + Sync>| io::Error::other(error))
    }
}

/// The helper on the source's node. It runs for ever.
pub async fn send(source: Source) -> host::Result<()> {
    let keys = Keys::read(Path::new(KEYS_DIR)).context(|| "read the transfer's keys")?;
    let listener = match TcpListener::bind(("::", TRANSFER_PORT)).await {
        // The node's kernel has no IPv6.
        Err(_) => TcpListener::bind(("0.0.0.0", TRANSFER_PORT)).await,
        bound => bound,
    };
    let daemon = match source {
        Source::Agent => None,
        Source::Files => Some(host::rsync::Daemon::of(IMPORT_DIR)?),
    };
    let open = move || {
        let Some(daemon) = daemon else { return host::socket::connect(&Path::new(TRANSFER_DIR).join(SOURCE_SOCKET)) };
        let (own_end, rsyncs) = std::os::unix::net::UnixStream::pair()?;
        std::thread::spawn(move || daemon.serve(rsyncs).inspect_err(|error| tracing::warn!("{error}")));
        Ok(own_end)
    };
    accept(listener.context(|| format!("listen on port {TRANSFER_PORT}"))?, keys.acceptor, open).await
}

/// The helper on the receiving node. It runs for ever.
pub async fn receive(peer: SocketAddr) -> host::Result<()> {
    let keys = Keys::read(Path::new(KEYS_DIR)).context(|| "read the transfer's keys")?;
    let listener = host::socket::listen(&Path::new(TRANSFER_DIR).join(SOURCE_SOCKET)).and_then(UnixListener::from_std);
    forward(listener.context(|| "listen for the agent")?, keys.connector, peer).await
}

async fn accept(
    listener: TcpListener,
    acceptor: TlsAcceptor,
    open: impl Fn() -> io::Result<std::os::unix::net::UnixStream> + Clone + Send + 'static,
) -> ! {
    loop {
        let Ok((connection, _)) = listener.accept().await else {
            // Accepting fails when descriptors run out.
            tokio::time::sleep(KEEPALIVE).await;
            continue;
        };
        let (acceptor, open) = (acceptor.clone(), open.clone());
        spawn(async move {
            let peer = timeout(DEADLINE, acceptor.accept(tuned(connection)?)).await??;
            let source = open()?;
            source.set_nonblocking(true)?;
            join(peer, UnixStream::from_std(source)?).await
        });
    }
}

async fn forward(listener: UnixListener, connector: TlsConnector, peer: SocketAddr) -> ! {
    loop {
        let Ok((agent, _)) = listener.accept().await else {
            tokio::time::sleep(KEEPALIVE).await;
            continue;
        };
        let connector = connector.clone();
        spawn(async move {
            let name = ServerName::try_from(CERTIFIED_NAME).map_err(io::Error::other)?;
            let connect = async { connector.connect(name, tuned(TcpStream::connect(peer).await?)?).await };
            join(timeout(DEADLINE, connect).await??, agent).await
        });
    }
}

fn spawn(connection: impl Future<Output = io::Result<()>> + Send + 'static) {
    tokio::spawn(async move {
        if let Err(error) = connection.await {
            tracing::warn!(%error, "a connection has failed");
        }
    });
}

fn tuned(connection: TcpStream) -> io::Result<TcpStream> {
    use rustix::net::sockopt;
    connection.set_nodelay(true)?;
    sockopt::set_socket_keepalive(&connection, true)?;
    sockopt::set_tcp_keepidle(&connection, KEEPALIVE)?;
    sockopt::set_tcp_keepintvl(&connection, KEEPALIVE)?;
    sockopt::set_tcp_keepcnt(&connection, (SILENCE.as_secs() / KEEPALIVE.as_secs()) as u32)?;
    Ok(connection)
}

async fn join(mut peer: impl AsyncRead + AsyncWrite + Unpin, mut local: UnixStream) -> io::Result<()> {
    tokio::io::copy_bidirectional_with_sizes(&mut peer, &mut local, BUFFER, BUFFER).await.map(drop)
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use tokio::io::AsyncReadExt;

    use super::*;

    fn new_keys() -> Keys {
        let directory = tempfile::tempdir().unwrap();
        let made = rcgen::generate_simple_self_signed([CERTIFIED_NAME.into()]).unwrap();
        std::fs::write(directory.path().join(CERTIFICATE), made.cert.pem()).unwrap();
        std::fs::write(directory.path().join(PRIVATE_KEY), made.signing_key.serialize_pem()).unwrap();
        Keys::read(directory.path()).unwrap()
    }

    #[tokio::test]
    async fn only_a_helper_with_the_same_keys_reaches_the_source() {
        let own = new_keys();
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        let open = || {
            let (own_end, mut sources) = std::os::unix::net::UnixStream::pair()?;
            sources.write_all(b"data").map(|()| own_end)
        };
        tokio::spawn(accept(listener, own.acceptor, open));

        // It trusts the source, and has nothing to show for itself.
        let mut anonymous = ClientConfig::clone(own.connector.config());
        let provider = anonymous.crypto_provider().clone();
        let builder = ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions().unwrap();
        anonymous.client_auth_cert_resolver =
            builder.with_root_certificates(RootCertStore::empty()).with_no_client_auth().client_auth_cert_resolver;
        let mut impostor = anonymous.clone();
        let other = new_keys().connector;
        impostor.client_auth_cert_resolver = other.config().client_auth_cert_resolver.clone();

        let strangers = [anonymous, impostor].map(|config| TlsConnector::from(Arc::new(config)));
        for (connector, wanted) in
            strangers.into_iter().chain([other]).map(|one| (one, "")).chain([(own.connector, "data")])
        {
            let directory = tempfile::tempdir().unwrap();
            let socket = directory.path().join(SOURCE_SOCKET);
            tokio::spawn(forward(UnixListener::bind(&socket).unwrap(), connector, address));
            let mut got = String::new();
            let _ = UnixStream::connect(&socket).await.unwrap().read_to_string(&mut got).await;
            assert_eq!(got, wanted);
        }
    }
}
