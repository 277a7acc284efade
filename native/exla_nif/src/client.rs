//! Clients, their devices, and the memory in use on each.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use exla_ipc::cuda::Gpu;
use exla_pjrt::{Plugin, Value};
use once_cell::sync::OnceCell;
use parking_lot::{Mutex, RwLock};
use rustler::Atom;

use crate::error::Result;
use crate::lanes::Lanes;
use crate::{exit, gpu, handlers};

#[derive(Clone, Copy, PartialEq)]
pub enum Platform {
    /// OpenXLA's CPU plugin, whose devices all work on ordinary memory.
    Host,
    Cuda,
    Other,
}

pub struct Config {
    pub name: Atom,
    pub platform: Platform,
    pub plugin: PathBuf,
    pub probe: PathBuf,
    pub options: Vec<(String, Value)>,
    /// Whether its tensors may be copied to another device without being asked to.
    pub automatic_transfers: bool,
}

/// A client lives as long as the process, since XLA cannot stop one that is busy.
pub struct Client {
    pub config: Config,
    pub main: exla_pjrt::Client,
    /// A sharded run has `main` to itself. XLA ends the process if one part waits long for another.
    pub turn: RwLock<()>,
    pub lanes: Lanes,
    /// On CUDA, the GPU behind each device.
    pub gpus: Vec<&'static Gpu>,
    /// The bytes in use on each device, their sum, and the highest that the sum has been.
    pub usage: Vec<AtomicUsize>,
    pub allocated: AtomicUsize,
    pub peak: AtomicUsize,
    identity: OnceCell<String>,
}

/// A device, as Elixir names it.
#[derive(Clone, Copy)]
pub struct Place {
    pub client: &'static Client,
    pub device: usize,
}

/// Loads a plugin, after a trial in another process, and gives it our handlers.
pub fn load_plugin(path: &Path, probe: &Path) -> Result<&'static Plugin> {
    static READY: Mutex<Vec<(PathBuf, &'static Plugin)>> = Mutex::new(Vec::new());
    let mut ready = READY.lock();
    if let Some((_, plugin)) = ready.iter().find(|(known, _)| known == path) {
        return Ok(plugin);
    }
    exla_pjrt::probe::check(probe, path)?;
    let _loading = exit::LOADING.lock();
    let plugin = Plugin::load(path)?;
    if !ready.iter().any(|(_, known)| std::ptr::eq(*known, plugin)) {
        exit::ignore_later_destructors(path);
        exit::guard();
        handlers::register(plugin)?;
    }
    ready.push((path.into(), plugin));
    Ok(plugin)
}

impl Client {
    /// Creates a client, or returns the one that an equal configuration made before.
    pub fn open(config: Config) -> Result<&'static Self> {
        static OPEN: Mutex<Vec<&'static Client>> = Mutex::new(Vec::new());
        let mut open = OPEN.lock();
        let key = |c: &Config| {
            (c.name, c.platform, c.plugin.clone(), c.options.clone(), c.automatic_transfers)
        };
        if let Some(client) = open.iter().find(|client| key(&client.config) == key(&config)) {
            return Ok(client);
        }
        let plugin = load_plugin(&config.plugin, &config.probe)?;
        let on_cuda = config.platform == Platform::Cuda;
        if on_cuda {
            gpu::check_driver(plugin)?;
        }
        let main = exla_pjrt::Client::new(plugin, &config.options);
        exit::guard();
        let main = main?;
        let usage = (0..main.device_count()).map(|_| 0.into()).collect();
        let client = Self {
            config,
            gpus: if on_cuda { gpu::of_devices(&main)? } else { Vec::new() },
            main,
            turn: RwLock::new(()),
            lanes: Lanes::new(plugin),
            usage,
            allocated: 0.into(),
            peak: 0.into(),
            identity: OnceCell::new(),
        };
        open.push(Box::leak(Box::new(client)));
        Ok(open[open.len() - 1])
    }

    #[inline]
    pub fn is_host(&self) -> bool {
        self.config.platform == Platform::Host
    }

    pub fn place(&'static self, device: usize) -> Result<Place> {
        let count = self.usage.len();
        (device < count)
            .then_some(Place { client: self, device })
            .ok_or_else(|| exla_pjrt::Error::NoSuchDevice { id: device, count }.into())
    }

    /// Everything that compiled code depends on, besides its program.
    pub fn identity(&self) -> Result<&str> {
        let describe = || -> Result<String> {
            let plugin = self.main.plugin();
            let size = std::fs::metadata(plugin.path()).map_or(0, |meta| meta.len());
            let cpu = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
            let traits = ["model name", "flags", "Features", "CPU part"];
            let first_core = cpu.lines().take_while(|line| !line.is_empty());
            let cpu: Vec<_> = first_core
                .filter(|line| traits.iter().any(|name| line.starts_with(name)))
                .collect();
            Ok(format!(
                "handlers {}\nPJRT {:?}, {size} bytes, {:?}\n{} {}\n{} {cpu:?}\nXLA_FLAGS={}",
                handlers::VERSION,
                plugin.api_version(),
                plugin.attributes()?,
                self.main.platform_name()?,
                self.main.device(0)?.kind()?,
                std::env::consts::ARCH,
                std::env::var("XLA_FLAGS").unwrap_or_default(),
            ))
        };
        self.identity.get_or_try_init(describe).map(String::as_str)
    }
}

/// Where to import something: at `place` or, with `follow`, on the device that it is on.
#[derive(Clone, Copy)]
pub struct Destination {
    pub place: Place,
    pub follow: bool,
}

impl Destination {
    /// The place for memory that is on `gpu`.
    pub fn for_memory_on(self, gpu: &Gpu) -> Place {
        let own = self.place.client.gpus.iter().position(|each| *each == gpu);
        Place { device: own.filter(|_| self.follow).unwrap_or(self.place.device), ..self.place }
    }
}

impl Place {
    pub fn gpu(self) -> Option<&'static Gpu> {
        self.client.gpus.get(self.device).copied()
    }

    pub fn pjrt(self) -> Result<exla_pjrt::Device> {
        Ok(self.client.main.device(self.device)?)
    }

    #[inline]
    pub fn charge(self, bytes: usize) {
        self.client.usage[self.device].fetch_add(bytes, Relaxed);
        let now = self.client.allocated.fetch_add(bytes, Relaxed) + bytes;
        if now > self.client.peak.load(Relaxed) {
            self.client.peak.fetch_max(now, Relaxed);
        }
    }

    #[inline]
    pub fn refund(self, bytes: usize) {
        self.client.usage[self.device].fetch_sub(bytes, Relaxed);
        self.client.allocated.fetch_sub(bytes, Relaxed);
    }
}

impl PartialEq for Place {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self.client, other.client) && self.device == other.device
    }
}

impl std::fmt::Display for Place {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:?}:{}", self.client.config.name, self.device)
    }
}
