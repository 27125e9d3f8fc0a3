//! The connection to the agent. The agent may come and go, so the keeper queues nothing: it sends its whole
//! report at each change, and again on each new connection.

use std::{
    io::{BufReader, Write},
    net::Shutdown,
    os::unix::net::UnixStream,
    path::{Path, PathBuf},
    sync::{Arc, mpsc::Sender},
    thread,
    time::{Duration, Instant},
};

use api::helper::{SHARED_DIR, SOCKET};
use parking_lot::{Condvar, Mutex};

use crate::{
    Event,
    protocol::{self, Report},
};

const RECONNECT: Duration = Duration::from_millis(100);
/// After an uninstall, nobody would ever dismiss a helper that has been deleted.
const ABANDONED_AFTER: Duration = Duration::from_secs(3600);
/// An agent that has stopped reading must not stop us.
const WRITE_DEADLINE: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub(crate) struct Link {
    state: Arc<Mutex<State>>,
    closed: Arc<Condvar>,
}

struct State {
    report: Report,
    /// If there is a connection, the whole of `report` has been written to it.
    agent: Option<UnixStream>,
    /// `report` is the last one.
    is_closing: bool,
    /// An agent has had the last report, and has then hung up.
    is_closed: bool,
}

impl Link {
    pub(crate) fn start(report: Report, events: Sender<Event>) -> Self {
        Self::start_at(Path::new(SHARED_DIR).join(SOCKET), report, events)
    }

    fn start_at(socket: PathBuf, report: Report, events: Sender<Event>) -> Self {
        let state = State { report, agent: None, is_closing: false, is_closed: false };
        let link = Self { state: Arc::new(Mutex::new(state)), closed: Arc::default() };
        let for_thread = link.clone();
        thread::spawn(move || for_thread.stay_connected(&socket, &events));
        link
    }

    /// Returns once the report is written, or is known to have no agent to go to.
    pub(crate) fn report(&self, report: &Report) {
        let mut state = self.state.lock();
        if state.report != *report {
            state.report = report.clone();
            state.send();
        }
    }

    /// Waits until an agent has read the last report, even one that is not running yet. An agent shows
    /// that by hanging up when it comes to the end of the stream. One that is killed just then loses the report.
    pub(crate) fn close(self, deadline: Duration) {
        let mut state = self.state.lock();
        state.is_closing = true;
        state.end_stream_if_closing();
        self.closed.wait_while_for(&mut state, |state| !state.is_closed, deadline);
    }

    fn stay_connected(&self, socket: &Path, events: &Sender<Event>) {
        let mut last_contact = Instant::now();
        while !self.state.lock().is_closed {
            if let Ok(stream) = UnixStream::connect(socket)
                && stream.set_write_timeout(Some(WRITE_DEADLINE)).is_ok()
            {
                self.converse(&stream, events);
                last_contact = Instant::now();
            } else if last_contact.elapsed() >= ABANDONED_AFTER {
                let _ = events.send(Event::Abandoned);
                last_contact = Instant::now();
            }
            thread::sleep(RECONNECT);
        }
    }

    /// Returns when the connection has ended.
    fn converse(&self, stream: &UnixStream, events: &Sender<Event>) {
        let mut state = self.state.lock();
        state.agent = stream.try_clone().ok();
        state.send();
        state.end_stream_if_closing();
        drop(state);

        for order in protocol::orders(BufReader::new(stream)) {
            let _ = events.send(Event::Order(order));
        }
        let _ = stream.shutdown(Shutdown::Both);

        let mut state = self.state.lock();
        let has_had_the_report = state.agent.take().is_some();
        state.is_closed = state.is_closing && has_had_the_report;
        self.closed.notify_all();
    }
}

impl State {
    /// A connection that does not take the whole report is ended. The next connection gets the report again.
    fn send(&mut self) {
        if let Some(stream) = &mut self.agent
            && stream.write_all(&protocol::to_line(&self.report)).is_err()
        {
            let _ = stream.shutdown(Shutdown::Both);
            self.agent = None;
        }
    }

    fn end_stream_if_closing(&self) {
        if self.is_closing
            && let Some(stream) = &self.agent
        {
            let _ = stream.shutdown(Shutdown::Write);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::{io, os::unix::net::UnixListener, sync::mpsc};

    use super::*;

    #[test]
    fn the_last_report_reaches_an_agent_that_starts_only_after_it_was_made() {
        let directory = tempfile::tempdir().unwrap();
        let socket = directory.path().join("socket");
        let link = Link::start_at(socket.clone(), Report::default(), mpsc::channel().0);
        let last = Report { cut_short: true, ..Report::default() };
        link.report(&last);
        let state = link.state.clone();
        let keeper = thread::spawn(move || link.close(Duration::from_secs(60)));

        let (stream, _) = UnixListener::bind(&socket).unwrap().accept().unwrap();
        assert_eq!(io::read_to_string(&stream).unwrap().as_bytes(), protocol::to_line(&last));
        assert!(!keeper.is_finished());
        drop(stream);
        keeper.join().unwrap();
        assert!(state.lock().is_closed);
    }
}
