//! A scene's bucket: the example for rclone or for s3fs under the scene's name, on a MinIO of its own.

use anyhow::ensure;
use lab::{ledger::Ledger, minio::Minio};
use serde_json::json;

use super::{Scene, eventually, until};

#[derive(Clone, Copy, PartialEq)]
pub enum Client {
    Rclone,
    S3fs,
}

pub struct Bucket<'a> {
    scene: &'a Scene,
    client: Client,
    pub minio: Minio,
}

impl Client {
    pub fn example(self) -> &'static str {
        match self {
            Self::Rclone => "examples/remotes/rclone.yaml",
            Self::S3fs => "examples/remotes/s3fs.yaml",
        }
    }
}

impl Scene {
    /// Applies the client's example with these flags added and the keys of `user0`, and makes the claim `data`.
    pub fn bucket(&self, client: Client, flags: &[&str]) -> Bucket<'_> {
        self.bucket_from(&lab::workspace::example(client.example()).unwrap(), client, flags)
    }

    pub fn bucket_from(&self, example: &str, client: Client, flags: &[&str]) -> Bucket<'_> {
        let minio = Minio::start(self, "http", self.name).unwrap();
        let flags: String = flags.iter().map(|flag| format!("      - {flag}\n")).collect();
        let example = minio.in_example(example).replace("datasets", self.name).replace("archive", self.name);
        self.run(&format!("delete storageclass {}", self.name));
        self.apply(&example.replace("    secretName:", &format!("{flags}    secretName:"))).unwrap();
        self.put(self.claim("data", "1Gi", json!({"accessModes": ["ReadWriteMany"]})));
        let bucket = Bucket { scene: self, client, minio };
        bucket.give_keys_of("user0");
        bucket
    }
}

impl Bucket<'_> {
    /// Adds the user, and puts its keys in the filesystem's Secret.
    pub fn give_keys_of(&self, user: &str) {
        self.minio.add_user(user).unwrap();
        let keys = match self.client {
            Client::Rclone => json!({"AWS_ACCESS_KEY_ID": user, "AWS_SECRET_ACCESS_KEY": format!("{user}-password")}),
            Client::S3fs => json!({"passwd": format!("{user}:{user}-password")}),
        };
        self.scene.run(&format!(
            "-n mountwright patch secret {}-keys -p {}",
            self.scene.name,
            json!({"stringData": keys})
        ));
    }

    /// `action` is `disable`, `enable` or `remove`.
    pub fn user(&self, action: &str, user: &str) {
        self.minio.mc(&format!("admin user {action} lab {user}")).unwrap();
    }

    /// Where the claim's objects are.
    pub fn place_of(&self, claim: &str) -> String {
        match self.client {
            Client::Rclone => format!("{}/{}", self.scene.name, self.scene.volume_of(claim)),
            Client::S3fs => self.scene.name.into(),
        }
    }

    /// An object of the claim `data`.
    pub fn read(&self, name: &str) -> anyhow::Result<String> {
        self.minio.mc(&format!("cat lab/{}/{name}", self.place_of("data")))
    }

    /// Writes one, as another node would.
    pub fn write(&self, name: &str, content: &str) {
        self.upload("cp", name, content);
    }

    /// The same as `cp -p` would there, from a file of the year 2001.
    pub fn write_with_an_old_date(&self, name: &str, content: &str) {
        self.upload("cp --attr mtime=1000000000", name, content);
    }

    fn upload(&self, command: &str, name: &str, content: &str) {
        let file = tempfile::NamedTempFile::new_in(self.scene.dir()).unwrap();
        std::fs::write(&file, content).unwrap();
        self.minio.mc(&format!("{command} {} lab/{}/{name}", file.path().display(), self.place_of("data"))).unwrap();
    }

    /// Call it when no client has anything left to upload.
    #[track_caller]
    pub fn assert_whole(&self, ledger: &Ledger, claim: &str) {
        let steps = self.minio.judge(ledger, &self.place_of(claim)).unwrap().unwrap();
        println!("{steps} steps of {} are whole", ledger.name);
    }

    /// Kills the oldest of its clients on node2.
    pub fn kill_client(&self) {
        self.scene.on_host(&format!("kill -KILL $(pgrep -o -f '^(rclone mount :s3:|s3fs ){} ')", self.scene.name));
    }

    #[track_caller]
    pub fn await_no_helper(&self) {
        until("the helpers to go", || Ok(self.scene.helpers().is_empty()));
    }

    /// Waits until another helper is the only one.
    #[track_caller]
    pub fn await_successor_of(&self, old: &str) {
        eventually("the old helper to go", || {
            let helpers = self.scene.helpers();
            ensure!(helpers.len() == 1 && helpers[0] != old, "{helpers:?} {}", self.scene.filesystem_status()?);
            Ok(())
        });
    }
}
