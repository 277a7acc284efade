//! XLA's threads flush subnormal numbers to zero. Rust code assumes that they are kept, and a thread
//! that it starts would inherit the mode.

/// Runs `work` in the default floating-point mode. It must not unwind.
#[cfg(target_os = "linux")]
pub fn with_default<T>(work: impl FnOnce() -> T) -> T {
    /// Room for the `fenv_t` of any architecture.
    type Environment = [u64; 16];
    const FE_DFL_ENV: *const Environment = usize::MAX as _;

    unsafe extern "C" {
        fn fegetenv(saved: *mut Environment) -> std::ffi::c_int;
        fn fesetenv(wanted: *const Environment) -> std::ffi::c_int;
    }

    let mut saved = [0; 16];
    // SAFETY: the mode is saved in enough room, and put back.
    unsafe {
        fegetenv(&raw mut saved);
        fesetenv(FE_DFL_ENV);
        let result = work();
        fesetenv(&raw const saved);
        result
    }
}

#[cfg(not(target_os = "linux"))]
pub fn with_default<T>(work: impl FnOnce() -> T) -> T {
    work()
}
