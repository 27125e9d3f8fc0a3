//! The C library's functions by which Ganesha changes a volume (its `FSAL/FSAL_VFS`) or its records of
//! clients (`SAL/recovery/recovery_fs.c`). Each calls the real one, and flushes if that has succeeded.
//! `dlopen` and `lseek64` are replaced for other reasons, which each states.
#![allow(unsafe_code)]

use std::{
    ffi::{CStr, OsStr, c_char, c_int, c_void},
    fs::File,
    io,
    os::{fd::AsRawFd, unix::ffi::OsStrExt},
    path::Path,
    sync::LazyLock,
};

use libc::{O_CREAT, O_TRUNC, dev_t, gid_t, mode_t, off64_t, size_t, timespec, uid_t};

use crate::{flush, flush_parent, flush_volume};

type Text = *const c_char;

/// Defines a function in place of the C library's. After `=>` come a name for the real one's result,
/// and what to flush. Where that result is a descriptor, `close` comes first, for a flush that fails.
macro_rules! flushing {
    ($name:ident($($argument:ident: $kind:ty),*) => $($undo:ident)? |$result:pat_param| $flush:expr) => {
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $kind),*) -> c_int {
            type Real = unsafe extern "C" fn($($kind),*) -> c_int;
            static REAL: LazyLock<Real> = LazyLock::new(|| {
                let address = next_definition(concat!(stringify!($name), "\0"));
                // SAFETY: the C library's function of this name has this signature.
                unsafe { std::mem::transmute::<*mut c_void, Real>(address) }
            });
            // SAFETY: these are the caller's own arguments for that function.
            let result = unsafe { REAL($($argument),*) };
            if result < 0 {
                return result;
            }
            let $result = result;
            let flushed = $flush;
            let Err(error) = flushed else { return result };
            $($undo(result);)?
            fail(&error)
        }
    };
}

// In C, openat's mode is a variadic argument. On Linux, amd64 and arm64 pass one like any other argument.
flushing!(openat64(directory: c_int, name: Text, flags: c_int, mode: mode_t) => close |file| {
    if flags & O_CREAT != 0 { flush(file).and_then(|()| flush(directory)) } else { flush_if_truncated(file, flags) }
});
flushing!(open_by_handle_at(mount: c_int, handle: *mut c_void, flags: c_int) => close |file| {
    flush_if_truncated(file, flags)
});

flushing!(mkdirat(directory: c_int, name: Text, mode: mode_t) => |_| flush(directory));
flushing!(mknodat(directory: c_int, name: Text, mode: mode_t, device: dev_t) => |_| flush(directory));
flushing!(symlinkat(target: Text, directory: c_int, name: Text) => |_| flush(directory));
flushing!(linkat(file: c_int, old: Text, directory: c_int, new: Text, flags: c_int) => |_| flush(directory));
flushing!(unlinkat(directory: c_int, name: Text, flags: c_int) => |_| flush(directory));
flushing!(renameat(from: c_int, old: Text, to: c_int, new: Text) => |_| flush(to).and_then(|()| flush(from)));

flushing!(ftruncate64(file: c_int, length: off64_t) => |_| flush(file));
flushing!(fallocate64(file: c_int, mode: c_int, offset: off64_t, length: off64_t) => |_| flush(file));
flushing!(fchmod(file: c_int, mode: mode_t) => |_| flush(file));
flushing!(fchown(file: c_int, user: uid_t, group: gid_t) => |_| flush(file));
flushing!(futimens(file: c_int, times: *const timespec) => |_| flush(file));
flushing!(fsetxattr(file: c_int, name: Text, value: *const c_void, size: size_t, flags: c_int) => |_| flush(file));
flushing!(fremovexattr(file: c_int, name: Text) => |_| flush(file));

// Ganesha uses these for links, sockets and devices, and the last for a directory's default ACL.
flushing!(fchmodat(directory: c_int, name: Text, mode: mode_t, flags: c_int) => |_| flush_volume());
flushing!(fchownat(directory: c_int, name: Text, user: uid_t, group: gid_t, flags: c_int) => |_| flush_volume());
flushing!(utimensat(directory: c_int, name: Text, times: *const timespec, flags: c_int) => |_| flush_volume());
flushing!(setxattr(path: Text, name: Text, value: *const c_void, size: size_t, flags: c_int) => |_| flush_volume());

// The record of a client is a directory.
flushing!(mkdir(path: Text, mode: mode_t) => |_| flush_parent_of(path));
flushing!(rmdir(path: Text) => |_| flush_parent_of(path));

/// Ganesha loads its VFS module with `RTLD_DEEPBIND`, which would bind the module straight to the C library.
/// Ganesha's own builds for AddressSanitizer leave the flag out too.
#[unsafe(no_mangle)]
unsafe extern "C" fn dlopen(path: Text, flags: c_int) -> *mut c_void {
    type Real = unsafe extern "C" fn(Text, c_int) -> *mut c_void;
    // SAFETY: the C library's dlopen has this signature.
    let real = unsafe { std::mem::transmute::<*mut c_void, Real>(next_definition("dlopen\0")) };
    // SAFETY: this is the caller's own path.
    unsafe { real(path, flags & !libc::RTLD_DEEPBIND) }
}

/// Refuses to look for holes, so that Ganesha refuses READ_PLUS and clients fall back to READ. Ganesha 15.13 answers
/// each READ_PLUS as data at offset 0, and Linux then returns EIO or bytes from the wrong place. No setting turns it off.
#[unsafe(no_mangle)]
unsafe extern "C" fn lseek64(file: c_int, offset: off64_t, whence: c_int) -> off64_t {
    type Real = unsafe extern "C" fn(c_int, off64_t, c_int) -> off64_t;
    // SAFETY: the C library's lseek64 has this signature.
    static REAL: LazyLock<Real> =
        LazyLock::new(|| unsafe { std::mem::transmute::<*mut c_void, Real>(next_definition("lseek64\0")) });
    if whence == libc::SEEK_DATA || whence == libc::SEEK_HOLE {
        return fail(&io::Error::from_raw_os_error(libc::ENOTSUP)).into();
    }
    // SAFETY: it takes no pointer.
    unsafe { REAL(file, offset, whence) }
}

fn flush_if_truncated(file: c_int, flags: c_int) -> io::Result<()> {
    if flags & O_TRUNC != 0 { flush(file) } else { Ok(()) }
}

fn flush_parent_of(path: Text) -> io::Result<()> {
    // SAFETY: a system call has just accepted it as a string.
    let path = unsafe { CStr::from_ptr(path) };
    flush_parent(Path::new(OsStr::from_bytes(path.to_bytes())))
}

/// `name` ends with a NUL.
fn next_definition(name: &str) -> *mut c_void {
    // SAFETY: `name` is a C string.
    let address = unsafe { libc::dlsym(libc::RTLD_NEXT, name.as_ptr().cast()) };
    assert!(!address.is_null(), "the C library lacks {name}");
    address
}

fn close(descriptor: c_int) {
    // SAFETY: it has just been opened, and the caller will not get it.
    unsafe { libc::close(descriptor) };
}

fn fail(error: &io::Error) -> c_int {
    // SAFETY: this is the calling thread's own errno.
    unsafe { *libc::__errno_location() = error.raw_os_error().unwrap_or(libc::EIO) };
    -1
}

/// Ganesha's thread acts as the client's user, who may change a file or a directory without the right to read it.
pub(crate) fn as_root<T>(action: impl FnOnce() -> T) -> T {
    // SAFETY: it takes no pointer, and changes only this thread.
    let set_user = |user: uid_t| unsafe { libc::setfsuid(user) }.cast_unsigned();
    let user = set_user(0);
    let outcome = action();
    set_user(user);
    outcome
}

pub(crate) fn syncfs(file: &File) -> io::Result<()> {
    // SAFETY: the descriptor is open.
    if unsafe { libc::syncfs(file.as_raw_fd()) } < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}
