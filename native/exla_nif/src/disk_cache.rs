//! Compiled programs in files. A file holds machine code, so it is used only if it is intact, is
//! for exactly this program and machine, and cannot have been written by another user.

use std::fs::{DirBuilder, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::client::Client;
use crate::dump::{self, Dump};
use crate::error::Result;
use crate::program::{Program, Source};

pub enum Location {
    /// The first program takes this path, and others that share it go beside it.
    File(PathBuf),
    Directory(PathBuf),
}

pub enum Outcome {
    Loaded,
    Compiled,
    NotSaved(String),
}

pub fn load_or_compile(
    client: &'static Client,
    source: Arc<Source>,
    location: &Location,
) -> Result<(Program, Outcome)> {
    let key = dump::key(&source, client)?;
    let candidates = match location {
        Location::File(path) => vec![path.clone(), path.with_added_extension(&key[..32])],
        Location::Directory(directory) => vec![directory.join(key).with_extension("exla")],
    };
    let mut vacant = None;
    for path in &candidates {
        match read(path) {
            Some(dump) if !dump.source.is_same_program(&source) => continue,
            Some(dump) => match dump.load_code(client, &source) {
                Some(program) => return Ok((program, Outcome::Loaded)),
                None => continue,
            },
            None => vacant = vacant.or(Some(path)),
        }
    }

    let program = Program::compile(client, source)?;
    let path = vacant.unwrap_or(&candidates[candidates.len() - 1]);
    let outcome = match write(path, &dump::encode(&program)?) {
        Ok(()) => Outcome::Compiled,
        Err(error) => Outcome::NotSaved(format!("{}: {error}", path.display())),
    };
    Ok((program, outcome))
}

fn read(path: &Path) -> Option<Dump> {
    let mut file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path).ok()?;
    // SAFETY: this call cannot fail.
    let user = unsafe { libc::geteuid() };
    file.metadata().ok().filter(|meta| {
        meta.is_file() && [user, 0].contains(&meta.uid()) && meta.mode() & 0o022 == 0
    })?;
    let mut bytes = Vec::new();
    file.read_to_end(&mut bytes).ok()?;
    Dump::decode(&bytes).ok()
}

/// Readers see the old file or the whole new one.
fn write(path: &Path, bytes: &[u8]) -> io::Result<()> {
    if path.symlink_metadata().is_ok_and(|meta| !meta.is_file() && !meta.is_symlink()) {
        return Err(io::Error::other("it is not a regular file"));
    }
    let directory = path.parent().ok_or(io::ErrorKind::InvalidInput)?;
    DirBuilder::new().recursive(true).mode(0o700).create(directory)?;
    let mut staged = tempfile::NamedTempFile::new_in(directory)?;
    staged.write_all(bytes)?;
    staged.persist(path).map(drop).map_err(|error| error.error)
}
