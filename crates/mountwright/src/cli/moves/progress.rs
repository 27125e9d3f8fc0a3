//! What the commands say of a move or a restore while they wait.

use api::volume_move::{
    Phase, Request, TransferProgress,
    reason::{ABANDONED, HELD_UP},
};

use crate::cli::output::plain;

/// What the request is doing, and how far, if it is copying.
pub(super) fn activity(request: &Request) -> (String, Option<TransferProgress>) {
    let Some(ready) = request.ready() else { return ("waiting for the controller".into(), None) };
    let is_copying = request.status.phase == Phase::Copying && ready.reason != HELD_UP;
    let progress = request.status.progress.filter(|progress| is_copying && progress.pass > 0);
    let words = match progress.map(|progress| progress.pass) {
        Some(1) => "copying".into(),
        Some(2) => "checking the copy".into(),
        Some(_) => "copying what has changed".into(),
        None if ready.reason == HELD_UP => format!("held up: {}", plain(&ready.message)),
        None => plain(&ready.message),
    };
    (words, progress)
}

/// For a request that has ended.
pub(super) fn conclusion(request: &Request) -> String {
    let claim = request.claim_key();
    let message = plain(request.ready().map_or("", |ready| &ready.message));
    if request.status.phase != Phase::Succeeded {
        let is_abandoned = request.ready().is_some_and(|ready| ready.reason == ABANDONED);
        return format!("error: claim {claim}{}: {message}", if is_abandoned { "" } else { " is as it was" });
    }
    let mut words = format!("{claim}: {message}.");
    if let Some(milliseconds) = request.status.stopped_milliseconds {
        words += &format!(" No pod could start for {:.1} s.", milliseconds as f64 / 1000.0);
    }
    for original in &request.status.originals {
        let until = original.kept_until.as_ref().map_or("you delete it".into(), |time| time.0.to_string());
        words += &format!(
            "\n  The original {} of claim {} stays in {} until {until}.",
            original.id,
            original.claim_name,
            plain(&original.place)
        );
    }
    words
}
