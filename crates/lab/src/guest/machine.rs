//! A guest's hardware, as qemu's command line. Every guest has a system disk with ext4, four blank
//! disks, and a job: the shell script that `init.sh` runs as PID 1.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::Cmd;
use crate::tools::Kit;

/// Where `init.sh` mounts the system disk.
pub(crate) const SYSTEM_MOUNT: &str = "/mnt/guest-disk";

/// Each disk's name under /dev, and its size. The files are sparse.
pub(crate) const DISKS: [(&str, u64); 5] =
    [("system", 16 << 30), ("scratch0", 2 << 30), ("scratch1", 2 << 30), ("scratch2", 2 << 30), ("scratch3", 2 << 30)];

/// A panic ends qemu at once, and `init.sh` starts the other processors.
/// The rest skips checks that are slow or unsound under emulation.
const KERNEL_ARGUMENTS: &str = "console=ttyS0 quiet panic=-1 maxcpus=1 mitigations=off cryptomgr.notests no_timer_check tsc=reliable init_on_alloc=0";

pub(crate) struct Machine {
    pub processors: u8,
    pub memory_mib: u32,
    /// The files of [`DISKS`], in that order.
    pub disks: [PathBuf; 5],
    pub job: PathBuf,
    /// Gets the kernel's messages and the job's output.
    pub console: PathBuf,
}

impl Machine {
    /// Makes new disks. The system disk starts with a copy of the directory `contents`.
    pub fn make_disks(&self, contents: Option<&Path>) -> Result<()> {
        for (file, (_, size)) in self.disks.iter().zip(DISKS) {
            File::create(file)?.set_len(size)?;
        }
        let format = Cmd::new("mkfs.ext4").args(["-q", "-E", "lazy_itable_init,lazy_journal_init"]);
        let format = contents.into_iter().fold(format, |format, dir| format.arg("-d").arg(dir));
        format.arg(&self.disks[0]).run().map(drop)
    }

    /// qemu, with no network. It is killed when the thread that starts it ends.
    pub fn qemu(&self, kit: &Kit) -> Cmd {
        let processor: &[&str] = match kvm_works() {
            true => &["-accel", "kvm", "-accel", "tcg", "-cpu", "max"],
            // The plainest model: emulated vector instructions are slower than doing without.
            false => &["-accel", "tcg", "-cpu", "qemu64"],
        };
        let kernel_arguments = format!("{KERNEL_ARGUMENTS} {}", clock_argument().unwrap_or_default());
        let mut qemu = Cmd::new("setpriv")
            .arg("--pdeathsig=KILL")
            .arg(kit.layer.join("usr/bin/qemu-system-x86_64"))
            .env("LD_LIBRARY_PATH", kit.libraries())
            .env("QEMU_MODULE_DIR", kit.libraries().join("qemu"))
            .args(["-nodefaults", "-no-user-config", "-no-reboot", "-display", "none"])
            .args(processor)
            .args(["-smp", &self.processors.to_string(), "-m", &self.memory_mib.to_string()])
            .args(["-device", "virtio-rng-pci", "-append", &kernel_arguments, "-serial", "chardev:console"])
            .args(output_file("console", &self.console))
            .args(["-fw_cfg", &format!("name=opt/lab/job,file={}", escape(&self.job))])
            .args(export("machine", Path::new("/"), "on"))
            .args(export("layer", &kit.layer, "on"))
            .args(export("modules", &kit.modules, "on"));
        for (option, path) in [
            ("-L", &kit.layer.join("usr/share/qemu")),
            ("-L", &kit.layer.join("usr/share/seabios")),
            ("-kernel", &kit.kernel),
            ("-initrd", &kit.initramfs),
        ] {
            qemu = qemu.arg(option).arg(path);
        }
        for (file, (name, _)) in self.disks.iter().zip(DISKS) {
            // Flushes may be skipped: what has reached the machine's page cache survives qemu.
            let options = "if=none,format=raw,cache=unsafe,discard=unmap,detect-zeroes=unmap";
            qemu = qemu
                .args(["-drive", &format!("id={name},file={},{options}", escape(file))])
                .args(["-device", &format!("virtio-blk-pci,drive={name},serial={name}")]);
        }
        qemu
    }
}

/// Arguments that let the guest write to one of the machine's directories, at the same path.
pub(crate) fn share(dir: &Path) -> impl Iterator<Item = String> {
    let announce = ["-fw_cfg".into(), format!("name=opt/lab/shared,string={}", escape(dir))];
    export("shared", dir, "off").into_iter().chain(announce)
}

/// Arguments that define the character device `id`, which appends to a file.
pub(super) fn output_file(id: &str, file: &Path) -> [String; 2] {
    ["-chardev".into(), format!("file,id={id},append=on,path={}", escape(file))]
}

/// A command line as the shell reads it.
pub(crate) fn shell_words(words: impl IntoIterator<Item = impl AsRef<std::ffi::OsStr>>) -> Vec<u8> {
    let mut line = Vec::new();
    for word in words {
        let parts: Vec<_> = word.as_ref().as_encoded_bytes().split(|byte| *byte == b'\'').collect();
        line.extend([&b" '"[..], &parts.join(&br"'\''"[..]), b"'"].concat());
    }
    line
}

fn export(tag: &str, dir: &Path, read_only: &str) -> [String; 2] {
    let options = format!("security_model=none,multidevs=remap,readonly={read_only}");
    ["-virtfs".into(), format!("local,mount_tag={tag},path={},{options}", escape(dir))]
}

fn escape(path: &Path) -> String {
    path.to_string_lossy().replace(',', ",,")
}

/// Some virtual machines have a /dev/kvm without the processor's support behind it.
fn kvm_works() -> bool {
    let processor = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    processor.split_whitespace().any(|flag| matches!(flag, "vmx" | "svm"))
        && File::options().read(true).write(true).open("/dev/kvm").is_ok()
}

/// The guest counts time by the machine's own TSC. It cannot measure that one's rate reliably while the machine is
/// busy, so it is told. On amd64, Linux gives twice the rate in MHz as its BogoMIPS.
fn clock_argument() -> Option<String> {
    let processor = fs::read_to_string("/proc/cpuinfo").ok()?;
    let bogomips = processor.lines().find_map(|line| line.strip_prefix("bogomips\t: "))?.parse::<f64>().ok()?;
    Some(format!("tsc_early_khz={:.0}", bogomips * 500.0))
}
