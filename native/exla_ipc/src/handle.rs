use std::path::PathBuf;

use crate::format::CudaHandle;
use crate::platform::shm_path;
use crate::{Error, Result};

/// What the handle of an IPC pointer is.
#[derive(Debug)]
pub enum Handle<'a> {
    /// The name of a segment.
    Name(&'a str),
    Cuda(CudaHandle),
}

impl<'a> Handle<'a> {
    pub fn parse(bytes: &'a [u8]) -> Result<Self> {
        match std::str::from_utf8(bytes) {
            Ok(name) if checked_path(name).is_ok() => Ok(Self::Name(name)),
            _ => bytes.try_into().map(Self::Cuda).map_err(|_| Error::invalid_name(bytes)),
        }
    }
}

/// The path of a segment, unless its name would lead anywhere else.
pub(crate) fn checked_path(name: &str) -> Result<PathBuf> {
    let bare = name.strip_prefix('/').unwrap_or(name);
    let valid = (1..=255).contains(&bare.len())
        && !bare.contains(['/', '\0'])
        && bare != "."
        && bare != "..";
    valid.then(|| shm_path(bare)).ok_or_else(|| Error::invalid_name(name.as_bytes()))
}
