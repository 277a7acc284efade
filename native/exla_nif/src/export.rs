//! The pointers that we issue.
//!
//! An export is held by its source and, for a while, by a lease. It is valid until both are gone,
//! or until it is released. Importers find it by its handle and never trust an address.

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, LazyLock, Weak};
use std::time::{Duration, Instant};

use exla_ipc::Name;
use parking_lot::{Condvar, Mutex};

use crate::buffer::Buffer;
use crate::error::{Error, Result, refuse};
use crate::memory::Storage;
use crate::tensor::Tensor;

const LOCAL_PREFIX: &str = "exla-local:1:";

/// What tells one of a source's pointers from its others.
#[derive(Clone, Copy, PartialEq)]
pub enum Flavor {
    Local { address: usize },
    Shared { mode: u32 },
}

pub struct Export {
    pub handle: String,
    pub flavor: Flavor,
    /// Dropped in this order on release: the name must not outlast the memory's hold on its file.
    held: Mutex<Option<(Option<Name>, Option<Tensor>)>>,
}

/// The exports of one source.
#[derive(Default)]
pub struct Exports(Vec<Arc<Export>>);

static ISSUED: LazyLock<Mutex<HashMap<String, Weak<Export>>>> = LazyLock::new(Mutex::default);

#[derive(Default)]
struct Leases {
    by_end: BTreeMap<(Instant, String), Arc<Export>>,
    ends: HashMap<String, Instant>,
    timed: bool,
}

static LEASES: LazyLock<Mutex<Leases>> = LazyLock::new(Mutex::default);
static LEASE_ADDED: Condvar = Condvar::new();

impl Export {
    /// An export by `name`, or a local one if there is none.
    pub fn new(flavor: Flavor, name: Option<Name>, tensor: Option<Tensor>) -> Arc<Self> {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        let local = || {
            format!(
                "{LOCAL_PREFIX}{}:{}",
                exla_ipc::process_token(),
                NEXT.fetch_add(1, Ordering::Relaxed)
            )
        };
        let handle = name.as_ref().map_or_else(local, |name| name.as_str().into());
        let export = Arc::new(Self { handle, flavor, held: Mutex::new(Some((name, tensor))) });
        ISSUED.lock().insert(export.handle.clone(), Arc::downgrade(&export));
        export
    }

    /// Finds a pointer that this process issued.
    pub fn find(handle: &str) -> Result<Arc<Self>> {
        if !handle.contains(exla_ipc::process_token()) {
            refuse!(
                "this pointer was not issued by this OS process. Between processes, use `mode: :ipc`, and release it where it was made"
            );
        }
        let found = ISSUED.lock().get(handle).cloned();
        found
            .and_then(|export| export.upgrade())
            .filter(|export| export.is_live())
            .ok_or(Error::StalePointer)
    }

    pub fn tensor(&self) -> Result<Tensor> {
        self.held.lock().as_ref().and_then(|(_, tensor)| tensor.clone()).ok_or(Error::StalePointer)
    }

    fn is_live(&self) -> bool {
        self.held.lock().is_some()
    }

    pub fn release(&self) {
        self.held.lock().take();
        let lease = LEASES.lock().remove(&self.handle);
        drop(lease);
    }

    /// Keeps the export for at least `duration` from now, or until it is released.
    pub fn lease(self: &Arc<Self>, duration: Option<Duration>) -> Result<()> {
        const FOREVER: Duration = Duration::from_secs(1 << 32);
        let end = Instant::now() + duration.map_or(FOREVER, |duration| duration.min(FOREVER));
        let mut leases = LEASES.lock();
        if !leases.timed {
            let timer = std::thread::Builder::new().name("exla_leases".into()).spawn(end_leases);
            timer.map_err(|error| Error::Limit(format!("cannot start a thread: {error}")))?;
            leases.timed = true;
        }
        if self.is_live() && leases.ends.get(&self.handle).is_none_or(|&known| known < end) {
            leases.remove(&self.handle);
            leases.ends.insert(self.handle.clone(), end);
            leases.by_end.insert((end, self.handle.clone()), self.clone());
            if leases.by_end.first_key_value().is_some_and(|((first, _), _)| *first == end) {
                LEASE_ADDED.notify_one();
            }
        }
        Ok(())
    }
}

impl Drop for Export {
    fn drop(&mut self) {
        ISSUED.lock().remove(&self.handle);
    }
}

impl Leases {
    fn remove(&mut self, handle: &str) -> Option<Arc<Export>> {
        let (handle, end) = self.ends.remove_entry(handle)?;
        self.by_end.remove(&(end, handle))
    }
}

fn end_leases() {
    loop {
        let mut leases = LEASES.lock();
        match leases.by_end.keys().next().cloned() {
            Some((end, handle)) if end <= Instant::now() => {
                let ended = leases.remove(&handle);
                drop(leases);
                drop(ended);
            }
            Some((end, _)) => drop(LEASE_ADDED.wait_until(&mut leases, end)),
            None => LEASE_ADDED.wait(&mut leases),
        }
    }
}

impl Exports {
    pub fn find(&self, flavor: Flavor) -> Option<Arc<Export>> {
        self.0.iter().find(|export| export.flavor == flavor && export.is_live()).cloned()
    }

    /// Adds `export`, unless another thread has just added its like. Returns the one that is kept.
    pub fn add(&mut self, export: Arc<Export>) -> Arc<Export> {
        self.0.retain(|known| known.is_live());
        self.find(export.flavor).unwrap_or_else(|| {
            self.0.push(export.clone());
            export
        })
    }

    pub fn any_live(&self) -> bool {
        self.0.iter().any(|export| export.is_live())
    }

    pub fn release_all(&self) {
        self.0.iter().for_each(|export| export.release());
    }
}

/// A pointer to the buffer's own memory.
pub fn local(buffer: &Buffer) -> Result<Arc<Export>> {
    let mut tensor = buffer.tensor()?;
    if !tensor.place.client.is_host() && tensor.memory.bytes().is_some() {
        tensor = tensor.copy_to(tensor.place, None)?;
        buffer.with_live(|memory, _| *memory = tensor.memory.clone())?;
    }
    let address = match tensor.memory.storage() {
        Storage::Device(on_device) => on_device.address()?,
        _ => tensor.memory.host_address(),
    };
    tensor.memory.mark_lent();
    let flavor = Flavor::Local { address: address.expose_provenance() };
    buffer.with_live(|_, exports| {
        exports.find(flavor).unwrap_or_else(|| exports.add(Export::new(flavor, None, Some(tensor))))
    })
}

/// A name for the buffer's data in shared memory. The buffer moves there, unless it already is.
pub fn shared(buffer: &Buffer, mode: u32) -> Result<Arc<Export>> {
    let flavor = Flavor::Shared { mode };
    if let Some(export) = buffer.with_live(|_, exports| exports.find(flavor))? {
        return Ok(export);
    }
    if !buffer.place.client.is_host() {
        refuse!(
            "this client's plugin cannot share memory. Copy the tensor to the :host client first"
        );
    }
    let tensor = buffer.tensor()?;
    let whole = |segment: &&Arc<exla_ipc::Segment>| {
        segment.mode == mode
            && segment.layout.kind == exla_ipc::format::Kind::Tensor
            && segment.layout.tensors[0].1 == tensor.ty
    };
    if let Some(Ok(name)) = tensor.memory.segment().filter(whole).map(|segment| segment.link()) {
        return buffer
            .with_live(|_, exports| exports.add(Export::new(flavor, Some(name), Some(tensor))));
    }

    let copy =
        Tensor::from_bytes(tensor.ty.clone(), &tensor.all_bytes()?, tensor.place, Some(mode))?;
    let name = copy.memory.segment().expect("it was made shared").link()?;
    let export = Export::new(flavor, Some(name), Some(copy.clone()));
    buffer.with_live(|memory, exports| {
        let kept = exports.add(export.clone());
        // A tensor that follows someone's writes, or is shared already, must stay where it is.
        if Arc::ptr_eq(&kept, &export) && memory.is_private() && memory.is_immutable() {
            *memory = copy.memory;
        }
        kept
    })
}
