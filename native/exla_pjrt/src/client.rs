use std::sync::Arc;

use crate::api::{Api, slice, text};
use crate::{Plugin, Result, Value, sys};

/// A connection to a plugin's devices. Clones refer to the same client.
#[derive(Clone)]
pub struct Client(Arc<Inner>);

struct Inner {
    plugin: &'static Plugin,
    raw: *mut sys::PJRT_Client,
    devices: Vec<*mut sys::PJRT_Device>,
}

// SAFETY: PJRT clients and their devices are thread-safe.
unsafe impl Send for Inner {}
// SAFETY: as above.
unsafe impl Sync for Inner {}

impl Client {
    /// Creates a client. Each plugin defines its own options.
    pub fn new(plugin: &'static Plugin, options: &[(String, Value)]) -> Result<Self> {
        let options: Vec<_> = options.iter().map(|(name, value)| value.to_raw(name)).collect();
        // SAFETY: the options outlive the call, and the device list is the new client's.
        unsafe {
            let created = call!(
                plugin.api,
                PJRT_Client_Create,
                PJRT_Client_Create_Args {
                    create_options: options.as_ptr(),
                    num_options: options.len()
                }
            )?;
            let mut inner = Inner { plugin, raw: created.client, devices: Vec::new() };
            let listed = call!(
                plugin.api,
                PJRT_Client_AddressableDevices,
                PJRT_Client_AddressableDevices_Args { client: inner.raw }
            )?;
            inner.devices =
                slice(listed.addressable_devices, listed.num_addressable_devices).into();
            Ok(Self(Arc::new(inner)))
        }
    }

    pub fn plugin(&self) -> &'static Plugin {
        self.0.plugin
    }

    /// The plugin's name for its hardware, such as `cpu` or `cuda`.
    pub fn platform_name(&self) -> Result<String> {
        // SAFETY: the client is live and owns the string.
        unsafe {
            let args = call!(
                self.api(),
                PJRT_Client_PlatformName,
                PJRT_Client_PlatformName_Args { client: self.raw() }
            )?;
            Ok(text(args.platform_name, args.platform_name_size))
        }
    }

    pub fn device_count(&self) -> usize {
        self.0.devices.len()
    }

    /// Whether a clone, a device, a buffer or an executable would keep it open without this one.
    pub fn is_shared(&self) -> bool {
        Arc::strong_count(&self.0) > 1
    }

    pub(crate) fn api(&self) -> Api {
        self.0.plugin.api
    }

    pub(crate) fn raw(&self) -> *mut sys::PJRT_Client {
        self.0.raw
    }

    pub(crate) fn raw_device(&self, id: usize) -> *mut sys::PJRT_Device {
        self.0.devices[id]
    }
}

impl PartialEq for Client {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Client {}

impl std::hash::Hash for Client {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        Arc::as_ptr(&self.0).hash(state);
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        // SAFETY: buffers and executables hold the client, so none is left.
        let _ = unsafe {
            call!(
                self.plugin.api,
                PJRT_Client_Destroy,
                PJRT_Client_Destroy_Args { client: self.raw }
            )
        };
    }
}
