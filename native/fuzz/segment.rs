#![no_main]

use exla_ipc::format::{ALIGNMENT, Layout, VERSION};

fn check(segment: &[u8]) {
    let read = |buffer: &mut [u8], offset: usize| {
        segment
            .get(offset..offset + buffer.len())
            .map(|part| buffer.copy_from_slice(part))
            .is_some()
    };
    for (offset, ty) in
        Layout::decode("fuzz", segment.len(), read).map_or(vec![], |layout| layout.tensors)
    {
        assert!(offset.is_multiple_of(ALIGNMENT) && offset + ty.byte_size() <= segment.len());
    }
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    check(bytes);
    // With a valid footer, the input gets past the checksum.
    let (length, checksum) = (bytes.len() as u64, crc32fast::hash(bytes));
    check(
        &[
            &[0; 1024],
            bytes,
            &length.to_le_bytes(),
            &checksum.to_le_bytes(),
            &VERSION.to_le_bytes(),
            b"EXLASHM\0",
        ]
        .concat(),
    );
});
