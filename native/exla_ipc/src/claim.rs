//! The right to load something, which one process has at a time and loses when it dies.

use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};

use crate::{liveness, platform};

pub struct Claim {
    lock: File,
    /// The path of the lock file, unless that is to outlast the claim.
    disposable: Option<PathBuf>,
}

pub enum Attempt {
    Won(Claim),
    /// Another has the claim. This is its process id, if that is known yet.
    Lost(Option<u32>),
}

impl Claim {
    /// `file` has just been opened at `path`.
    pub(crate) fn attempt(file: File, path: &Path, disposable: bool) -> io::Result<Attempt> {
        match file.try_lock() {
            Ok(()) if liveness::is_at(&file, path) => {
                platform::mark(&file)?;
                Ok(Attempt::Won(Self { lock: file, disposable: disposable.then(|| path.into()) }))
            }
            Ok(()) | Err(TryLockError::WouldBlock) => {
                Ok(Attempt::Lost(platform::marks(&file).first().copied()))
            }
            Err(TryLockError::Error(error)) => Err(error),
        }
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        // Our lock files are empty. Anything else is the user's own, and only happens to have the name.
        if let Some(path) = &self.disposable
            && self.lock.metadata().is_ok_and(|meta| meta.is_file() && meta.len() == 0)
        {
            let _ = fs::remove_file(path);
        }
    }
}
