//! Kubelet's registration client sends the socket's path as HTTP/2's `:authority`, and our HTTP/2
//! library resets such a stream as malformed (hyperium/h2, pull request 487). This relay drops that
//! header, which means nothing on a Unix socket, and passes all else on unchanged.

use std::io;

use loona_hpack::{Decoder, Encoder};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, DuplexStream},
    net::UnixStream,
};

// From RFC 9113.
const PREFACE_LENGTH: usize = 24;
const HEADERS: u8 = 0x1;
const CONTINUATION: u8 = 0x9;
const END_STREAM: u8 = 0x1;
const END_HEADERS: u8 = 0x4;
const PADDED: u8 = 0x8;
const PRIORITY: u8 = 0x20;
const PRIORITY_LENGTH: usize = 5;
/// The largest frame that a client may send, and the most headers that our server takes.
const LIMIT: usize = 16 << 10;

/// Returns the connection as the server should see it.
pub(super) fn without_authority(client: UnixStream) -> DuplexStream {
    let (server, relay) = tokio::io::duplex(LIMIT);
    tokio::spawn(async move {
        let (from_client, mut to_client) = client.into_split();
        let (mut from_server, to_server) = tokio::io::split(relay);
        let ended = tokio::select! {
            outcome = filter(from_client, to_server) => outcome,
            outcome = tokio::io::copy(&mut from_server, &mut to_client) => outcome.map(drop),
        };
        tracing::debug!(?ended, "a connection has closed");
    });
    server
}

struct Frame {
    kind: u8,
    flags: u8,
    stream: u32,
    payload: Vec<u8>,
}

impl Frame {
    async fn read(from: &mut (impl AsyncRead + Unpin)) -> io::Result<Self> {
        let mut head = [0; 9];
        from.read_exact(&mut head).await?;
        let [a, b, c, kind, flags, stream @ ..] = head;
        let length = u32::from_be_bytes([0, a, b, c]) as usize;
        if length > LIMIT {
            return Err(io::Error::other("a frame is too large"));
        }
        let mut payload = vec![0; length];
        from.read_exact(&mut payload).await?;
        Ok(Self { kind, flags, stream: u32::from_be_bytes(stream), payload })
    }

    fn to_bytes(&self) -> Vec<u8> {
        let length = (self.payload.len() as u32).to_be_bytes();
        [&length[1..], &[self.kind, self.flags], &self.stream.to_be_bytes(), &self.payload].concat()
    }

    /// The part of a HEADERS frame that holds headers.
    fn fragment(&self) -> Option<&[u8]> {
        let (padding, rest) =
            if self.flags & PADDED == 0 { (&0, &self.payload[..]) } else { self.payload.split_first()? };
        let start = if self.flags & PRIORITY == 0 { 0 } else { PRIORITY_LENGTH };
        rest.get(start..rest.len().checked_sub((*padding).into())?)
    }
}

async fn filter(mut from: impl AsyncRead + Unpin, mut to: impl AsyncWrite + Unpin) -> io::Result<()> {
    let mut preface = [0; PREFACE_LENGTH];
    from.read_exact(&mut preface).await?;
    to.write_all(&preface).await?;
    let mut decoder = Decoder::new();
    let mut encoder = Encoder::new();
    let malformed = || io::Error::other("malformed headers");
    loop {
        let mut frame = Frame::read(&mut from).await?;
        if frame.kind == HEADERS {
            let mut block = frame.fragment().ok_or_else(malformed)?.to_vec();
            let mut flags = frame.flags;
            while flags & END_HEADERS == 0 {
                let more = Frame::read(&mut from).await?;
                if more.kind != CONTINUATION || block.len() > LIMIT {
                    return Err(malformed());
                }
                block.extend(more.payload);
                flags = more.flags;
            }
            let headers = decoder.decode(&block).map_err(|_| malformed())?;
            let kept = headers.iter().filter(|(name, _)| name != b":authority");
            frame.payload = encoder.encode(kept.map(|(name, value)| (&name[..], &value[..])));
            frame.flags = frame.flags & END_STREAM | END_HEADERS;
        }
        to.write_all(&frame.to_bytes()).await?;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn only_the_authority_goes_however_the_headers_are_framed() {
        let sent: [(&[u8], &[u8]); 3] =
            [(b":authority", b"%2Frun%2Fa.sock"), (b":path", b"/a.B/C"), (b"grpc-timeout", b"1S")];
        let mut encoder = Encoder::new();
        // The second block refers back to the first.
        let first = encoder.encode(sent);
        let second = encoder.encode(sent);
        let frame = |kind, flags, payload: &[u8]| Frame { kind, flags, stream: 1, payload: payload.into() }.to_bytes();
        let input = [
            vec![b'P'; PREFACE_LENGTH],
            frame(HEADERS, PADDED | PRIORITY, &[&[2, 0, 0, 0, 0, 9], &first[..7], &[0, 0]].concat()),
            frame(CONTINUATION, END_HEADERS, &first[7..]),
            frame(0, END_STREAM, b"data"),
            frame(HEADERS, END_HEADERS | END_STREAM, &second),
        ];
        let mut output = Vec::new();
        assert_eq!(filter(&input.concat()[..], &mut output).await.unwrap_err().kind(), io::ErrorKind::UnexpectedEof);

        let mut rest = &output[PREFACE_LENGTH..];
        let mut decoder = Decoder::new();
        let expected: Vec<_> = sent[1..].iter().map(|(name, value)| (name.to_vec(), value.to_vec())).collect();
        let headers = Frame::read(&mut rest).await.unwrap();
        assert_eq!((headers.flags, decoder.decode(&headers.payload).unwrap()), (END_HEADERS, expected.clone()));
        assert_eq!(Frame::read(&mut rest).await.unwrap().to_bytes(), input[3]);
        let headers = Frame::read(&mut rest).await.unwrap();
        assert_eq!((headers.flags, decoder.decode(&headers.payload).unwrap()), (END_HEADERS | END_STREAM, expected));
    }
}
