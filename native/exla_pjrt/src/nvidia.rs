//! NVIDIA's libraries, as their wheels lay them out beside the CUDA plugin.

use std::path::Path;

/// The CUDA 12 plugin's search path leaves these out. Once loaded, they are found by name.
const UNLISTED: [&str; 2] = ["cuda_nvrtc/lib/libnvrtc.so.12", "cusolver/lib/libcusolver.so.11"];

pub fn load_unlisted_libraries(plugin: &Path) {
    let Some(root) =
        plugin.ancestors().nth(3).filter(|_| plugin.to_string_lossy().contains("xla_cuda12"))
    else {
        return;
    };
    for library in UNLISTED {
        // SAFETY: they are trusted as the plugin is. If one is missing, the system may have it.
        std::mem::forget(unsafe { libloading::Library::new(root.join("nvidia").join(library)) });
    }
}
