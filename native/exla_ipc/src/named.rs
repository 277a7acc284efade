//! Segments under names that users choose. Each lives while any process holds a lock on it.

use std::fs::{self, File};
use std::path::PathBuf;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use crate::error::failed_to;
use crate::format::Kind;
use crate::owner::{Directory, random_hex};
use crate::platform::shm_path;
use crate::{Error, Result, Segment};

const MAX_NAME: usize = 120;

static HELD: Mutex<Vec<Weak<File>>> = Mutex::new(Vec::new());

/// One process's claim on a named segment. The last to let go removes the name.
pub struct Hold(Arc<File>);

impl Hold {
    fn new(file: File) -> Result<Self> {
        file.lock_shared().map_err(failed_to("lock"))?;
        let (file, mut held) = (Arc::new(file), HELD.lock());
        held.retain(|other| other.strong_count() > 0);
        held.push(Arc::downgrade(&file));
        Ok(Self(file))
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        // Closing would not do: a mapping of the file keeps the lock.
        let _ = self.0.unlock();
        crate::sweep();
    }
}

/// Lets go of everything, and says whether anything was held.
pub(crate) fn release_all() -> bool {
    let files: Vec<_> = HELD.lock().iter().filter_map(Weak::upgrade).collect();
    files.iter().for_each(|file| drop(file.unlock()));
    !files.is_empty()
}

/// The name is written in hexadecimal, so that any bytes are only data.
fn path_of(directory: &Directory, name: &[u8]) -> Result<PathBuf> {
    if name.is_empty() || name.len() > MAX_NAME {
        return Err(Error::invalid_name(name));
    }
    Ok(directory
        .path
        .join(name.iter().fold("named-".to_string(), |path, byte| path + &format!("{byte:02x}"))))
}

impl Segment {
    /// Makes `name` refer to this segment, in one step, in place of any other.
    pub fn publish_as(&self, name: &[u8]) -> Result<Hold> {
        let source = shm_path(self.own_name().expect("only a segment's maker publishes it"));
        let hold = Hold::new(File::open(&source).map_err(failed_to("open"))?)?;
        let directory = Directory::lock()?;
        let (staged, path) =
            (directory.path.join(format!("staged-{}", random_hex())), path_of(&directory, name)?);
        fs::hard_link(source, &staged)
            .and_then(|()| fs::rename(&staged, path))
            .map_err(failed_to("name"))?;
        Ok(hold)
    }

    /// Opens the container that is published as `name`, and holds it while the segment lives.
    pub fn open_named(name: &[u8]) -> Result<Self> {
        let directory = Directory::lock()?;
        directory.sweep();
        let (segment, file) = Self::open_at(
            &String::from_utf8_lossy(name),
            &path_of(&directory, name)?,
            Kind::Container,
            None,
        )?;
        *segment.hold.lock() = Some(Hold::new(file)?);
        Ok(segment)
    }
}
