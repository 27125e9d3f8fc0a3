//! An export's directory: a file of settings, the volume's mount point, and the server's records of its clients.
//! The keeper runs the server only while the settings have rules and the volume is mounted.

use std::{
    fs::{self, File},
    os::fd::AsFd,
    path::{Path, PathBuf},
};

use api::{
    Problem,
    node_exports::{EXPORTS_DIR, NodeExport, RECOVERY, SETTINGS},
};
use engine::Error;
use host::{Context, beneath, dir::Dir, mount};

use super::Shares;

struct ExportDirectory {
    dir: Dir,
    path: PathBuf,
    /// The settings as they were when the directory was opened. They are empty if it is new.
    stored: NodeExport,
}

impl ExportDirectory {
    fn read(dir: Dir, path: PathBuf) -> host::Result<Self> {
        let stored = dir.read(SETTINGS)?.and_then(|text| serde_json::from_slice(&text).ok()).unwrap_or_default();
        Ok(Self { dir, path, stored })
    }

    fn store(&self, export: &NodeExport) -> host::Result<()> {
        if *export != self.stored {
            self.dir.replace(SETTINGS, serde_json::json!(export).to_string().as_bytes())?;
            self.dir.sync()?;
        }
        Ok(())
    }

    fn mount_point(&self, export: &NodeExport) -> PathBuf {
        self.path.join(export.data_path())
    }
}

impl Shares {
    /// Makes the export's directory what `export` says. Returns what is wrong with its volume.
    pub(super) fn set_up_directory(&self, export: &NodeExport) -> Result<Option<Problem>, Error> {
        let home = self.config.home();
        let inside = Path::new(EXPORTS_DIR).join(&export.name);
        let dir = Dir::root(&home)?.resolve_or_create(&Path::new("/").join(&inside))?;
        let directory = ExportDirectory::read(dir, home.join(inside))?;
        directory.dir.create_dir(RECOVERY, 0o700)?;
        // Before mounting, because after a crash only this file says what to unmount.
        if directory.stored.name.is_empty() {
            directory.store(export)?;
        }
        let point = directory.mount_point(export);
        if let Some(parent) = point.parent() {
            fs::create_dir_all(parent).context(|| format!("make {}", point.display()))?;
        }
        if let Some(refusal) = self.mount_volume(export, &point)? {
            self.stop_serving(&directory, export)?;
            return Ok(Some(refusal));
        }
        directory.store(export)?;
        // A volume with a fault is served all the same, so that its data can be copied out.
        self.check_volume(export, &point)
    }

    pub(super) fn remove_directory(&self, name: &str) -> Result<(), Error> {
        let home = self.config.home();
        let inside = Path::new(EXPORTS_DIR).join(name);
        let Some(dir) = Dir::root(&home)?.resolve(&Path::new("/").join(&inside))? else { return Ok(()) };
        let directory = ExportDirectory::read(dir, home.join(inside))?;
        self.stop_serving(&directory, &directory.stored)?;

        let path = &directory.path;
        let opened = File::open(path).context(|| format!("open {}", path.display()))?;
        beneath::remove_tree(opened.as_fd(), RECOVERY)?;
        for level in directory.mount_point(&directory.stored).ancestors().take_while(|level| level != path) {
            mount::remove_point(level)?;
        }
        directory.dir.remove_file(SETTINGS)?;
        directory.dir.remove_file(&Dir::draft_of(SETTINGS))?;
        Ok(mount::remove_point(path)?)
    }

    fn stop_serving(&self, directory: &ExportDirectory, export: &NodeExport) -> Result<(), Error> {
        directory.store(&NodeExport { rules: Vec::new(), ..export.clone() })?;
        // This fails until the keeper has stopped the server. The keeper's report then queues the export again.
        self.unmount_volume(export, &directory.mount_point(export))
    }
}
