//! The directory that every helper pod mounts. It holds the keeper program and the agent's socket.

use std::{fs, io, os::unix::fs::PermissionsExt, path::Path};

use api::{
    helper::{PROGRAM, SOCKET},
    node_remotes::HELPERS_DIR,
};
use host::Context;
use tokio::net::UnixListener;

pub(super) fn install_and_listen(home: &Path) -> host::Result<UnixListener> {
    let directory = home.join(HELPERS_DIR);
    install_keeper(&directory).context(|| format!("put the keeper in {}", directory.display()))?;
    listen(&directory).context(|| format!("listen on {}", directory.join(SOCKET).display()))
}

/// Helpers run this very program, which is static and so needs nothing from their images. A helper
/// that is running keeps the file that it started from.
fn install_keeper(directory: &Path) -> io::Result<()> {
    let draft = directory.join("draft");
    fs::create_dir_all(directory)?;
    fs::copy("/proc/self/exe", &draft)?;
    fs::set_permissions(&draft, fs::Permissions::from_mode(0o755))?;
    fs::rename(draft, directory.join(PROGRAM))
}

fn listen(directory: &Path) -> io::Result<UnixListener> {
    UnixListener::from_std(host::socket::listen(&directory.join(SOCKET))?)
}
