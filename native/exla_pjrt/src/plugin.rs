use std::fs::File;
use std::mem::offset_of;
use std::path::{Path, PathBuf};
use std::ptr::NonNull;
use std::sync::{Mutex, PoisonError};

use object::read::elf::{FileHeader, ProgramHeader};

use crate::api::{Api, slice};
use crate::{Error, Result, Value, sys};

/// A loaded plugin. Plugins cannot be unloaded, so each lives as long as the process.
pub struct Plugin {
    pub(crate) api: Api,
    path: PathBuf,
    version: (i32, i32),
}

static LOADED: Mutex<Vec<&'static Plugin>> = Mutex::new(Vec::new());

impl Plugin {
    /// Loads and initializes the plugin at `path`, or returns it if that has been done.
    ///
    /// This runs the library's code. See [`crate::probe`] for trying it in another process first.
    pub fn load(path: impl AsRef<Path>) -> Result<&'static Plugin> {
        let path = Self::check_file(path.as_ref())?;
        let unusable = |cause: String| Error::PluginUnusable { path: path.clone(), cause };
        let describe = |error: libloading::Error| match std::error::Error::source(&error) {
            Some(source) => unusable(source.to_string()),
            None => unusable(error.to_string()),
        };

        let mut loaded = LOADED.lock().unwrap_or_else(PoisonError::into_inner);
        // SAFETY: a PJRT plugin exports this symbol with this type. The library is never closed.
        let table = unsafe {
            let library = Box::leak(Box::new(libloading::Library::new(&path).map_err(describe)?));
            let entry = library.get::<unsafe extern "C" fn() -> *mut sys::PJRT_Api>(b"GetPjrtApi");
            entry.map_err(describe)?()
        };
        let api = Api(NonNull::new(table).ok_or_else(|| unusable("it has no API table".into()))?);
        if let Some(plugin) = loaded.iter().find(|plugin| plugin.api.0 == api.0) {
            return Ok(plugin);
        }

        let offset = offset_of!(sys::PJRT_Api, pjrt_api_version);
        // SAFETY: that is the field's type.
        let version = unsafe { api.slot::<sys::PJRT_Api_Version>(offset) }
            .map(|version| (version.major_version, version.minor_version))
            .filter(|(major, _)| *major == sys::PJRT_API_MAJOR as i32)
            .ok_or_else(|| unusable(format!("its API is not version {}", sys::PJRT_API_MAJOR)))?;
        // SAFETY: the call has no inputs, and the lock makes it happen once.
        unsafe { call!(api, PJRT_Plugin_Initialize, PJRT_Plugin_Initialize_Args {}) }?;

        let plugin = Box::leak(Box::new(Plugin { api, path, version }));
        if plugin.is_for_gpus() {
            crate::nvidia::load_unlisted_libraries(&plugin.path);
        }
        loaded.push(plugin);
        Ok(plugin)
    }

    /// Returns the real path of a library that is whole. The dynamic loader maps a truncated one
    /// without complaint and then dies of SIGBUS.
    pub(crate) fn check_file(path: &Path) -> Result<PathBuf> {
        let unusable = |cause: String| Error::PluginUnusable { path: path.into(), cause };
        let real = path.canonicalize().map_err(|_| Error::PluginMissing { path: path.into() })?;
        if cfg!(target_os = "linux") {
            let file = File::open(&real).map_err(|error| unusable(error.to_string()))?;
            let size = file.metadata().map_err(|error| unusable(error.to_string()))?.len();
            let needed =
                mapped_size(file).ok_or_else(|| unusable("not a shared library".into()))?;
            if size < needed {
                return Err(unusable(format!("it is truncated to {size} of {needed} bytes")));
            }
        }
        Ok(real)
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The major and minor version of the PJRT API that the plugin was built with.
    pub fn api_version(&self) -> (i32, i32) {
        self.version
    }

    /// What the plugin says about itself, such as its StableHLO version.
    pub fn attributes(&self) -> Result<Vec<(String, Value)>> {
        // SAFETY: the attributes live as long as the plugin.
        unsafe {
            let args = call!(self.api, PJRT_Plugin_Attributes, PJRT_Plugin_Attributes_Args {})?;
            let attributes = slice(args.attributes, args.num_attributes);
            Ok(attributes.iter().filter_map(|raw| Value::from_raw(raw)).collect())
        }
    }

    /// The `PJRT_Extension_Type` numbers of the plugin's extensions.
    pub fn extension_types(&self) -> Vec<u32> {
        self.extensions().map(|(kind, _)| kind).collect()
    }

    /// Whether the operands of its custom calls are in a GPU's memory.
    pub fn is_for_gpus(&self) -> bool {
        self.extension(sys::PJRT_Extension_Type_Gpu_Custom_Call).is_some()
    }

    pub(crate) fn extension(&self, wanted: u32) -> Option<*mut sys::PJRT_Extension_Base> {
        self.extensions().find(|(kind, _)| *kind == wanted).map(|(_, base)| base)
    }

    fn extensions(&self) -> impl Iterator<Item = (u32, *mut sys::PJRT_Extension_Base)> {
        let offset = offset_of!(sys::PJRT_Api, extension_start);
        // SAFETY: extensions form a list that lives as long as the plugin.
        unsafe {
            let first = self.api.slot(offset).and_then(NonNull::<sys::PJRT_Extension_Base>::new);
            std::iter::successors(first, |node| NonNull::new(node.as_ref().next))
                .map(|node| (node.as_ref().type_, node.as_ptr()))
        }
    }
}

fn mapped_size(file: File) -> Option<u64> {
    let data = object::ReadCache::new(file);
    let header = object::elf::FileHeader64::<object::Endianness>::parse(&data).ok()?;
    let endian = header.endian().ok()?;
    let segments = header.program_headers(endian, &data).ok()?.iter();
    segments.map(|segment| segment.p_offset(endian).saturating_add(segment.p_filesz(endian))).max()
}
