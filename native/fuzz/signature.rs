#![no_main]

libfuzzer_sys::fuzz_target!(|text: &[u8]| {
    if let Err(error) = exla_graph::parse_signature(text) {
        assert!(!error.to_string().is_empty());
    }
});
