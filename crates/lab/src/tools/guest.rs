//! What guests are made of: Debian's kernel, qemu and the storage tools, unpacked into the cache
//! and never installed. Each part is named after its recipe, so clones that differ can share it.

use std::fs::{self, Permissions};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::debian::{apt_get, refresh_lists};
use super::{architecture, cache_dir, find};
use crate::platform::Kernel;
use crate::{Cmd, files};

const PACKAGES: [&str; 7] =
    ["dmsetup", "kmod", "lvm2", "qemu-system-x86", "thin-provisioning-tools", "udev", "xfsprogs"];

/// Most of a kernel's modules are for hardware that no guest has.
const UNUSED_MODULES: [&str; 7] = [
    "sound",
    "drivers/gpu",
    "drivers/iio",
    "drivers/media",
    "drivers/net/ethernet",
    "drivers/net/wireless",
    "drivers/staging",
];

/// Loaded at boot. The kernel or modprobe loads any other module on demand.
const MODULES: &str = "virtio_pci virtio_blk virtio_console virtio_rng qemu_fw_cfg 9pnet_virtio 9p overlay \
                       crypto-crc32c ext4 loop dm_mod dm_thin_pool";

const INIT: &str = include_str!("../guest/init.sh");

pub(crate) struct Kit {
    /// The unpacked packages, which a guest sees on top of the machine's root.
    pub layer: PathBuf,
    /// One more such layer, with the kernel's package.
    pub modules: PathBuf,
    pub kernel: PathBuf,
    pub initramfs: PathBuf,
}

impl Kit {
    /// Where the parts are, once [`Self::ensure`] has made them.
    pub fn locate(kernel: Kernel) -> Self {
        let tools = cache_dir().join(format!("guest-{}", fingerprint(PACKAGES)));
        let linux = tools.join(format!("linux-{}", kernel.name()));
        Self {
            layer: tools.join("layer"),
            modules: linux.join("modules"),
            kernel: linux.join("kernel"),
            initramfs: linux.join(format!("initramfs-{}", fingerprint((MODULES, INIT)))),
        }
    }

    pub fn ensure(kernel: Kernel) -> Result<Self> {
        let _one_installer = super::ensure_debian()?;
        ensure!(architecture()? == "amd64", "the lab's guests need an amd64 machine");
        let kit = Self::locate(kernel);
        let layer_is_whole = kit.layer.with_extension("complete");
        if !layer_is_whole.exists() {
            kit.unpack_packages().context("cannot unpack the guests' packages")?;
            files::write(&layer_is_whole, "")?;
        }
        // The kernel comes last, so it says that the modules are whole.
        if !kit.kernel.exists() {
            kit.unpack_modules(kernel).context("cannot unpack the guests' kernel modules")?;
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
        eprintln!("Unpacking {} into {}", PACKAGES.join(", "), self.layer.display());
        refresh_lists();
        let downloads = tempfile::tempdir()?;
        fs::create_dir(downloads.path().join("partial"))?;
        // This also fetches each dependency that the machine lacks.
        apt_get("install")
            .args(["--download-only", "--reinstall", "--no-install-recommends", "-o", "Debug::NoLocking=1", "-o"])
            .arg(format!("Dir::Cache::archives={}", downloads.path().display()))
            .args(PACKAGES)
            .run()?;
        unpack(downloads.path(), &self.layer, &[])
    }

    fn unpack_modules(&self, kernel: Kernel) -> Result<()> {
        eprintln!("Unpacking Linux ({}) into {}", kernel.name(), self.modules.display());
        let downloads = tempfile::tempdir()?;
        super::kernel::download(kernel, downloads.path())?;
        unpack(downloads.path(), &self.modules, &UNUSED_MODULES.map(|dir| format!("--exclude=*/kernel/{dir}")))?;
        // Otherwise the emulated guest would decompress each module that it loads.
        let compressed = Cmd::new("find").arg(&self.modules).args(["-name", "*.ko.xz"]);
        compressed.args(["-exec", "xz", "--decompress", "{}", "+"]).run()?;
        self.kmod("depmod").arg("--basedir").arg(&self.modules).arg(self.release()?).run().map(drop)
    }

    /// An emulated kernel takes seconds to decompress itself, and qemu can boot the ELF inside.
    fn unpack_kernel(&self) -> Result<()> {
        let release = self.release()?;
        let places = [format!("boot/vmlinuz-{release}"), format!("lib/modules/{release}/vmlinuz")];
        let image = places.iter().find_map(|place| fs::read(self.modules.join(place)).ok());
        let image = image.with_context(|| format!("its packages have none of {places:?}"))?;
        let Some((program, payload)) = compressed_payload(&image) else {
            return files::write(&self.kernel, image);
        };
        let draft = self.kernel.with_extension("draft");
        let decompress = Cmd::new("sh").args(["-c", r#""$1" --decompress >"$0""#]);
        decompress.arg(&draft).arg(program).stdin(payload).run()?;
        Ok(fs::rename(draft, &self.kernel)?)
    }

    fn pack_initramfs(&self) -> Result<()> {
        let root = tempfile::tempdir()?;
        let root = root.path();
        fs::copy(find("busybox").context("busybox is missing")?, root.join("busybox"))?;
        fs::write(root.join("init"), INIT)?;
        fs::set_permissions(root.join("init"), Permissions::from_mode(0o755))?;

        let plan = (self.kmod("modprobe").arg("--dirname").arg(&self.modules))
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
        let modules = files::list(&self.modules.join("lib/modules")).pop();
        let release = modules.as_deref().and_then(Path::file_name).context("the kernel has no modules")?;
        Ok(release.to_string_lossy().into_owned())
    }

    /// One of kmod's tools. They are one program, which goes by the name that it is called.
    fn kmod(&self, tool: &str) -> Cmd {
        let kmod = Cmd::new("bash").args(["-c", r#"exec -a "$0" "$@""#, tool]);
        kmod.arg(self.layer.join("bin/kmod")).env("LD_LIBRARY_PATH", self.libraries())
    }
}

/// Makes `layer` anew, from the packages in `downloads`. `options` are for tar.
fn unpack(downloads: &Path, layer: &Path, options: &[String]) -> Result<()> {
    files::remove_tree(layer)?;
    // As on the machine. Real directories here would hide its links, and all behind them.
    for dir in ["bin", "lib", "sbin"] {
        fs::create_dir_all(layer.join("usr").join(dir))?;
        symlink(format!("usr/{dir}"), layer.join(dir))?;
    }
    let extract = r#"dpkg-deb --fsys-tarfile "$0" | tar --extract --keep-directory-symlink "$@""#;
    for package in files::list(downloads) {
        if package.extension().is_some_and(|extension| extension == "deb") {
            let bash = Cmd::new("bash").args(["-o", "pipefail", "-c", extract]);
            bash.arg(package).args(options).current_dir(layer).run()?;
        }
    }
    Ok(())
}

fn fingerprint(recipe: impl Hash) -> String {
    let mut hasher = DefaultHasher::new();
    recipe.hash(&mut hasher);
    format!("{:016x}", hasher.finish())
}

/// The program that decompresses the kernel inside `image`, and its input. The offsets are those of
/// `setup_sects`, `payload_offset` and `payload_length` in the x86 boot protocol.
fn compressed_payload(image: &[u8]) -> Option<(&'static str, &[u8])> {
    let field = |offset: usize| usize::try_from(u32::from_le_bytes(*image.get(offset..)?.first_chunk()?)).ok();
    let start = (usize::from(*image.get(0x1f1)?) + 1) * 512 + field(0x248)?;
    // The last four bytes give the decompressed size.
    let payload = image.get(start..start + field(0x24c)?.checked_sub(4)?)?;
    match payload {
        [0xfd, b'7', b'z', b'X', b'Z', ..] => Some(("xz", payload)),
        [0x28, 0xb5, 0x2f, 0xfd, ..] => Some(("zstd", payload)),
        _ => None,
    }
}
