//! What lies between a receiver and a sender for one connection, where a cluster has two helpers.

use std::{
    io::{self, BufRead, BufReader, Read, Write},
    net::Shutdown,
    os::unix::net::UnixStream,
    path::Path,
    thread,
};

#[derive(Clone, Copy, Default)]
pub struct Line<'a> {
    /// The connection ends after so many bytes from the sender.
    pub cut_after: Option<u64>,
    /// Runs once the pass has its map, before any block is read.
    pub before_reads: Option<&'a (dyn Fn() + Sync)>,
}

impl Line<'_> {
    /// Joins `sender` to the connection that `receive` makes to `socket`, if it makes one.
    pub fn carry<T>(self, socket: &Path, sender: UnixStream, receive: impl FnOnce() -> T) -> T {
        let listener = host::socket::listen(socket).unwrap();
        listener.set_nonblocking(false).unwrap();
        thread::scope(|scope| {
            scope.spawn(|| self.relay(&listener.accept().unwrap().0, &sender));
            let outcome = receive();
            // This ends the wait for a receiver that has not connected.
            host::socket::connect(socket).unwrap();
            outcome
        })
    }

    fn relay(mut self, mut receiver: &UnixStream, mut sender: &UnixStream) {
        let hang_up = move || [receiver, sender].map(|end| end.shutdown(Shutdown::Both));
        let requests = BufReader::new(receiver).lines().map_while(Result::ok);
        let mut replies = sender.take(self.cut_after.unwrap_or(u64::MAX));
        thread::scope(|scope| {
            scope.spawn(move || {
                let _ = io::copy(&mut replies, &mut receiver);
                hang_up()
            });
            for request in requests {
                if let Some(before_reads) = self.before_reads.take_if(|_| request.starts_with(r#"{"Read""#)) {
                    before_reads();
                }
                let _ = sender.write_all(format!("{request}\n").as_bytes());
            }
            let _ = hang_up();
        });
    }
}
