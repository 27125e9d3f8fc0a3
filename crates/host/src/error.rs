//! A failure of the system, together with the step that met it. Every such message reads
//! "cannot STEP: CAUSE". Callers that must tell failures apart use [`Error::kind`].

use std::io;

#[derive(Debug, thiserror::Error)]
#[error("cannot {step}: {cause}")]
pub struct Error {
    step: String,
    cause: io::Error,
}

pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    /// `step` completes the sentence "cannot ...".
    pub fn new(step: impl Into<String>, cause: impl Into<io::Error>) -> Self {
        Self { step: step.into(), cause: cause.into() }
    }

    pub fn kind(&self) -> io::ErrorKind {
        self.cause.kind()
    }

    /// Whether the kernel knows no such filesystem or device.
    pub fn is_unknown_to_the_kernel(&self) -> bool {
        self.cause.raw_os_error() == Some(libc::ENODEV)
    }

    /// Whether this is how a filesystem refuses to mount what it cannot make sense of.
    pub fn is_corruption(&self) -> bool {
        matches!(self.cause.raw_os_error(), Some(libc::EINVAL | libc::EUCLEAN | libc::EBADMSG))
    }

    pub fn is_out_of_space(&self) -> bool {
        use io::ErrorKind::{FileTooLarge, QuotaExceeded, StorageFull};
        matches!(self.kind(), StorageFull | QuotaExceeded | FileTooLarge)
    }
}

pub trait Context<T>: Sized {
    /// Names the step that failed.
    fn context<S: Into<String>>(self, step: impl FnOnce() -> S) -> Result<T>;
}

impl<T, E: Into<io::Error>> Context<T> for std::result::Result<T, E> {
    fn context<S: Into<String>>(self, step: impl FnOnce() -> S) -> Result<T> {
        match self {
            Ok(value) => {
                crate::steps::passed(|| step().into());
                Ok(value)
            }
            Err(cause) => Err(Error::new(step(), cause)),
        }
    }
}

/// Turns "no such file" into `None`. Every other failure stays one: unreadable is not absent.
pub(crate) fn if_present<T>(result: std::result::Result<T, impl Into<io::Error>>) -> io::Result<Option<T>> {
    match result.map_err(Into::into) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}
