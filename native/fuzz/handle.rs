#![no_main]

use std::path::{Component, Path};

use exla_ipc::Handle;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| match Handle::parse(bytes) {
    Ok(Handle::Name(name)) => {
        let parts: Vec<_> =
            Path::new(name.strip_prefix('/').unwrap_or(name)).components().collect();
        assert!(matches!(parts[..], [Component::Normal(_)]) && !name.contains('\0'));
    }
    Ok(Handle::Cuda(handle)) => assert_eq!(handle, bytes),
    Err(error) => assert!(error.to_string().len() < 4096),
});
