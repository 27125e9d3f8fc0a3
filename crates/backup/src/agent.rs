//! Asking the node's agent. Each question has a connection of its own, and is repeated while the agent restarts.

use std::{
    fs, io,
    os::fd::OwnedFd,
    path::Path,
    time::{Duration, Instant},
};

use api::{
    Problem,
    backup_job::{Answer, Question, SOCKET, reason},
    helper::JOB_DIR,
};
use host::{
    Context,
    mount::{self, Detached},
    socket,
};
use serde_json::json;

use crate::{Stop, Work};

/// An agent is upgraded well within this.
const PATIENCE: Duration = Duration::from_secs(600);
const RETRY: Duration = Duration::from_millis(200);
/// A class may allow a pause of an hour, which is one answer's work.
const LONGEST_ANSWER: Duration = Duration::from_secs(2 * 3600);
/// For a question that is asked while restic runs.
const QUICK_ANSWER: Duration = Duration::from_secs(2);

fn ask_once(question: &Question, deadline: Duration) -> io::Result<(Answer, Option<OwnedFd>)> {
    let connection = socket::connect(&Path::new(JOB_DIR).join(SOCKET))?;
    connection.set_read_timeout(Some(deadline))?;
    socket::say(&connection, json!(question).to_string().as_bytes(), None)?;
    let (answer, descriptor) = socket::hear(&connection)?;
    Ok((serde_json::from_slice(&answer)?, descriptor))
}

fn judge(answer: Answer) -> Result<Answer, Stop> {
    match answer {
        Answer::NotNow(failure) => Err(Stop::Setback(failure.into())),
        Answer::Refused(failure) => Err(Stop::Failed(failure.into())),
        answer => Ok(answer),
    }
}

/// For a question whose answer can wait. It fails only if the agent says no at once.
pub(crate) fn ask_in_passing(question: &Question) -> Result<(), Stop> {
    ask_once(question, QUICK_ANSWER).map_or(Ok(()), |(answer, _)| judge(answer).map(drop))
}

pub(crate) fn misunderstood() -> Stop {
    let problem = Problem::new(reason::VOLUME_UNAVAILABLE, "the agent's answer does not fit the question");
    Stop::Setback(problem.with_cure("finish the upgrade of the agents"))
}

impl Work {
    pub(crate) fn ask(&self, question: &Question) -> Result<(Answer, Option<OwnedFd>), Stop> {
        let mut heard = Instant::now();
        loop {
            self.restic.go_on()?;
            match ask_once(question, LONGEST_ANSWER) {
                Ok((Answer::Later(doing), _)) => {
                    heard = Instant::now();
                    self.board.say(doing);
                }
                Ok((answer, descriptor)) => return Ok((judge(answer)?, descriptor)),
                Err(error) if heard.elapsed() > PATIENCE => {
                    let problem =
                        Problem::new(reason::VOLUME_UNAVAILABLE, format!("the agent does not answer: {error}"));
                    return Err(Stop::Setback(problem.with_cure("check the agent's pod on the volume's node")));
                }
                Err(_) => self.board.say("waiting for the node's agent"),
            }
            self.board.sleep(RETRY)?;
        }
    }
}

/// A mount of the agent's, in this container alone. So it goes with this process, however that ends.
pub(crate) struct Mounted<'a>(&'a Path);

impl<'a> Mounted<'a> {
    pub(crate) fn at(point: &'a Path, mount: OwnedFd) -> host::Result<Self> {
        fs::create_dir_all(point).context(|| format!("make {}", point.display()))?;
        Detached::from(mount).attach(point).map(|()| Self(point))
    }
}

impl Drop for Mounted<'_> {
    fn drop(&mut self) {
        if let Err(error) = mount::detach(self.0) {
            tracing::warn!(%error, "the mount stays until this pod ends");
        }
    }
}
