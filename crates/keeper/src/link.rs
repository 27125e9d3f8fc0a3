//! The connection to the agent. The agent may come and go; the keeper only ever tells it the present.

use std::{
    io::{BufReader, Write},
    os::unix::net::UnixStream,
    path::Path,
    sync::{Arc, mpsc::Sender},
    thread,
    time::{Duration, Instant},
};

use api::helper::{SHARED_DIR, SOCKET};
use parking_lot::Mutex;

use crate::{
    Event,
    protocol::{self, Report},
};

const RECONNECT: Duration = Duration::from_millis(100);
/// After an uninstall, nobody would ever dismiss a helper that has been deleted.
const ABANDONED_AFTER: Duration = Duration::from_secs(3600);
/// An agent that has stopped reading must not stop us.
const WRITE_DEADLINE: Duration = Duration::from_secs(1);

pub(crate) struct Link(Arc<Mutex<State>>);

struct State {
    report: Report,
    agent: Option<UnixStream>,
}

impl Link {
    pub(crate) fn start(report: Report, events: Sender<Event>) -> Self {
        let shared = Arc::new(Mutex::new(State { report, agent: None }));
        let link = Self(shared.clone());
        thread::spawn(move || {
            let mut last_contact = Instant::now();
            loop {
                if let Ok(stream) = UnixStream::connect(Path::new(SHARED_DIR).join(SOCKET))
                    && stream.set_write_timeout(Some(WRITE_DEADLINE)).is_ok()
                {
                    let mut state = shared.lock();
                    state.agent = stream.try_clone().ok();
                    send(&mut state);
                    drop(state);
                    protocol::orders(BufReader::new(&stream)).for_each(|order| drop(events.send(Event::Order(order))));
                    let _ = stream.shutdown(std::net::Shutdown::Both);
                    last_contact = Instant::now();
                } else if last_contact.elapsed() >= ABANDONED_AFTER {
                    let _ = events.send(Event::Abandoned);
                    last_contact = Instant::now();
                }
                thread::sleep(RECONNECT);
            }
        });
        link
    }

    pub(crate) fn report(&self, report: &Report) {
        let mut state = self.0.lock();
        if state.report != *report {
            state.report = report.clone();
            send(&mut state);
        }
    }
}

fn send(State { report, agent }: &mut State) {
    if let Some(broken) = agent.take_if(|stream| stream.write_all(&protocol::to_line(report)).is_err()) {
        let _ = broken.shutdown(std::net::Shutdown::Both);
    }
}
