//! What guests are made of: Debian's kernel, qemu and the storage tools, unpacked into the cache
//! and never installed. Each part is named after its recipe, so clones that differ can share it.

use std::fs::{self, Permissions};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::debian::{apt_get, refresh_lists};
use super::{architecture, cache_dir, find};
use crate::{Cmd, files};

const PACKAGES: [&str; 7] =
    ["dmsetup", "kmod", "lvm2", "qemu-system-x86", "thin-provisioning-tools", "udev", "xfsprogs"];

/// It depends on the current kernel. The smaller cloud kernel lacks 9p.
const KERNEL_PACKAGE: &str = "linux-image-amd64";

/// Loaded at boot. The kernel or modprobe loads any other module on demand.
const MODULES: &str = "virtio_pci virtio_blk virtio_console virtio_rng qemu_fw_cfg 9pnet_virtio 9p overlay \
                       crc32c_generic ext4 loop dm_mod dm_thin_pool";

const INIT: &str = include_str!("../guest/init.sh");

pub(crate) struct Kit {
    /// The unpacked packages, which a guest sees on top of the machine's root.
    pub layer: PathBuf,
    pub kernel: PathBuf,
    pub initramfs: PathBuf,
}

impl Kit {
    /// Where the parts are, once [`Self::ensure`] has made them.
    pub fn locate() -> Self {
        let dir = cache_dir().join(format!("guest-{}", fingerprint((PACKAGES, KERNEL_PACKAGE))));
        let initramfs = dir.join(format!("initramfs-{}", fingerprint((MODULES, INIT))));
        Self { layer: dir.join("layer"), kernel: dir.join("kernel"), initramfs }
    }

    pub fn ensure() -> Result<Self> {
        let _one_installer = super::ensure_debian()?;
        ensure!(architecture()? == "amd64", "the lab's guests need an amd64 machine");
        let kit = Self::locate();
        // The kernel comes last, so it says that the layer is whole.
        if !kit.kernel.exists() {
            kit.unpack_packages().context("cannot unpack the guests' packages")?;
            kit.unpack_kernel().context("cannot unpack the guests' kernel")?;
        }
        if !kit.initramfs.exists() {
            kit.pack_initramfs().context("cannot make the guests' initramfs")?;
        }
        Ok(kit)
    }

    /// Where a program of the layer finds its libraries when it runs on the machine.
    pub fn libraries(&self) -> PathBuf {
        self.layer.join("usr/lib/x86_64-linux-gnu")
    }

    fn unpack_packages(&self) -> Result<()> {
        ensure!(find("apt-get").is_some(), "guests are made of Debian's packages, and apt-get is missing");
        eprintln!("Unpacking {KERNEL_PACKAGE}, {} into {}", PACKAGES.join(", "), self.layer.display());
        refresh_lists();
        let downloads = tempfile::tempdir()?;
        fs::create_dir(downloads.path().join("partial"))?;
        // This also fetches each dependency that the machine lacks.
        apt_get("install")
            .args(["--download-only", "--reinstall", "--no-install-recommends", "-o", "Debug::NoLocking=1", "-o"])
            .arg(format!("Dir::Cache::archives={}", downloads.path().display()))
            .args(PACKAGES)
            .run()?;
        let relations = Cmd::new("apt-cache").args(["depends", KERNEL_PACKAGE]).env("LC_ALL", "C").run()?;
        let kernel = relations.lines().find_map(|line| line.trim().strip_prefix("Depends: "));
        apt_get("download").arg(kernel.context("apt knows no kernel")?).current_dir(&downloads).run()?;

        files::remove_tree(&self.layer)?;
        // As on the machine. Real directories here would hide its links, and all behind them.
        for dir in ["bin", "lib", "sbin"] {
            fs::create_dir_all(self.layer.join("usr").join(dir))?;
            symlink(format!("usr/{dir}"), self.layer.join(dir))?;
        }
        let extract = r#"dpkg-deb --fsys-tarfile "$0" | tar --extract --keep-directory-symlink"#;
        for package in files::list(downloads.path()).iter().filter(|path| path.is_file()) {
            if package.extension().is_some_and(|extension| extension == "deb") {
                Cmd::new("bash").args(["-o", "pipefail", "-c", extract]).arg(package).current_dir(&self.layer).run()?;
            }
        }
        self.kmod("depmod").arg("--basedir").arg(&self.layer).arg(self.release()?).run().map(drop)
    }

    /// An emulated kernel takes seconds to decompress itself, and qemu can boot the ELF inside.
    fn unpack_kernel(&self) -> Result<()> {
        let image = fs::read(self.layer.join(format!("boot/vmlinuz-{}", self.release()?)))?;
        let Some(payload) = xz_payload(&image) else {
            return files::write(&self.kernel, image);
        };
        let draft = self.kernel.with_extension("draft");
        let decompress = Cmd::new("sh").args(["-c", r#"xz --decompress --single-stream >"$0""#]);
        decompress.arg(&draft).stdin(payload).run()?;
        Ok(fs::rename(draft, &self.kernel)?)
    }

    fn pack_initramfs(&self) -> Result<()> {
        let root = tempfile::tempdir()?;
        let root = root.path();
        fs::copy(find("busybox").context("busybox is missing")?, root.join("busybox"))?;
        fs::write(root.join("init"), INIT)?;
        fs::set_permissions(root.join("init"), Permissions::from_mode(0o755))?;

        let plan = (self.kmod("modprobe").arg("--dirname").arg(&self.layer))
            .args(["--set-version", &self.release()?, "--config=/dev/null", "--show-depends", "--all"])
            .args(MODULES.split_whitespace())
            .run()?;
        let mut modules: Vec<_> = Vec::new();
        for module in plan.lines().filter_map(|line| line.strip_prefix("insmod ")).map(str::trim) {
            if !modules.contains(&module) {
                // init loads them in order of name.
                let name = module.rsplit('/').next().unwrap_or(module);
                fs::copy(module, root.join(format!("module-{:02}-{name}", modules.len())))?;
                modules.push(module);
            }
        }
        let draft = self.initramfs.with_extension("draft");
        let pack = Cmd::new("sh").args(["-c", r#"ls | ./busybox cpio -o -H newc >"$0""#]);
        pack.arg(&draft).current_dir(root).run()?;
        Ok(fs::rename(draft, &self.initramfs)?)
    }

    /// The kernel's version, as `uname -r` prints it.
    fn release(&self) -> Result<String> {
        let modules = files::list(&self.layer.join("lib/modules")).pop();
        let release = modules.as_deref().and_then(Path::file_name).context("the kernel has no modules")?;
        Ok(release.to_string_lossy().into_owned())
    }

    /// One of kmod's tools. They are one program, which goes by the name that it is called.
    fn kmod(&self, tool: &str) -> Cmd {
        let kmod = Cmd::new("bash").args(["-c", r#"exec -a "$0" "$@""#, tool]);
        kmod.arg(self.layer.join("bin/kmod")).env("LD_LIBRARY_PATH", self.libraries())
    }
}

fn fingerprint(recipe: impl Hash) -> String {
    let mut hasher = DefaultHasher::new();
    recipe.hash(&mut hasher);
    format!("{:016x}", hasher.finish())
}

/// The offsets are those of `setup_sects` and `payload_offset` in the x86 boot protocol.
fn xz_payload(image: &[u8]) -> Option<&[u8]> {
    let setup = (usize::from(*image.get(0x1f1)?) + 1) * 512;
    let offset = u32::from_le_bytes(*image.get(0x248..)?.first_chunk()?);
    image.get(setup + usize::try_from(offset).ok()?..).filter(|payload| payload.starts_with(b"\xfd7zXZ"))
}
