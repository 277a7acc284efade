//! Aligned host memory.
//!
//! Touching fresh pages costs more than most ops, so freed blocks are kept for a moment and reused.

use std::ptr::NonNull;
use std::sync::Once;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

use super::affinity::unbind_thread;
use super::room::{Reservation, has_headroom, memory_in_use, memory_limit};
use crate::{Error, Result};

/// What XLA needs to use memory without copying it.
pub const ALIGNMENT: usize = 64;

/// Smaller blocks are left to `malloc`, which keeps its own free lists.
const CACHED_FROM: usize = 4 << 10;
const MAPPED_FROM: usize = 128 << 10;
const HUGE_PAGE: usize = 2 << 20;
const CACHE_BYTES: usize = 192 << 20;
const CACHE_BLOCKS: usize = 512;
const CACHE_TIME: Duration = Duration::from_secs(1);

/// Memory whose contents are initialized but arbitrary.
pub struct Block {
    region: Region,
    len: usize,
    _counted: Reservation,
}

#[derive(Clone, Copy)]
struct Region {
    base: NonNull<u8>,
    capacity: usize,
}

// SAFETY: a region is plain memory with one owner.
unsafe impl Send for Region {}
// SAFETY: as above.
unsafe impl Sync for Region {}

struct Cache {
    /// Oldest first, each marked once it has sat through a sweep.
    regions: Vec<(Region, bool)>,
    bytes: usize,
}

static CACHE: Mutex<Cache> = Mutex::new(Cache { regions: Vec::new(), bytes: 0 });
static NEEDS_SWEEP: Condvar = Condvar::new();
/// The sweeper holds this until it has unmapped what it took from the cache.
static UNMAPPING: Mutex<()> = Mutex::new(());

fn capacity_for(len: usize) -> Option<usize> {
    match len {
        ..CACHED_FROM => Some(len),
        // Eight sizes to each doubling, so that near sizes share blocks.
        _ => len.checked_next_multiple_of(1 << (len.ilog2() - 3)),
    }
}

impl Block {
    /// Whether a new block of `len` bytes would now be a reused one, with no fresh pages.
    pub fn is_cached(len: usize) -> bool {
        capacity_for(len).is_some_and(|capacity| CACHE.lock().find(capacity).is_some())
    }

    pub fn new(len: usize) -> Result<Self> {
        let capacity = capacity_for(len).ok_or(Error::OutOfMemory(len))?;
        let (counted, region) = match len {
            ..CACHED_FROM => (Reservation::default(), None),
            _ => (Reservation::new(len)?, CACHE.lock().take(capacity)),
        };
        let region = region.or_else(|| Region::allocate_with_effort(capacity));
        Ok(Self { region: region.ok_or(Error::OutOfMemory(len))?, len, _counted: counted })
    }

    /// Zeros in fresh, small pages, each of which takes memory only once it is written.
    pub fn untouched(len: usize) -> Result<Self> {
        let capacity = capacity_for(len.max(MAPPED_FROM)).ok_or(Error::OutOfMemory(len))?;
        let counted = Reservation::new(len)?;
        let region = Region::allocate_with_effort(capacity).ok_or(Error::OutOfMemory(len))?;
        #[cfg(target_os = "linux")]
        // SAFETY: the advice stays within the new mapping.
        unsafe {
            let size = capacity + region.alignment();
            libc::madvise(region.base.as_ptr().cast(), size, libc::MADV_NOHUGEPAGE)
        };
        Ok(Self { region, len, _counted: counted })
    }

    #[inline]
    pub fn as_ptr(&self) -> *mut u8 {
        let base = self.region.base.as_ptr();
        base.wrapping_add(base.addr().wrapping_neg() % self.region.alignment())
    }
}

impl std::ops::Deref for Block {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the region holds `len` initialized bytes after its aligned start.
        unsafe { std::slice::from_raw_parts(self.as_ptr(), self.len) }
    }
}

impl std::ops::DerefMut for Block {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`, and the block is borrowed exclusively.
        unsafe { std::slice::from_raw_parts_mut(self.as_ptr(), self.len) }
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        if self.len < CACHED_FROM {
            return self.region.free();
        }
        // Unmapping is slow and the caller may be a scheduler, so any excess is the sweeper's job.
        static SWEEPER: Once = Once::new();
        SWEEPER.call_once(|| {
            drop(std::thread::Builder::new().name("exla_sweeper".into()).spawn(sweep))
        });
        let mut cache = CACHE.lock();
        cache.regions.push((self.region, false));
        cache.bytes += self.region.capacity;
        if cache.is_full() {
            NEEDS_SWEEP.notify_one();
        }
    }
}

impl Region {
    #[inline]
    fn alignment(self) -> usize {
        if self.capacity >= HUGE_PAGE { HUGE_PAGE } else { ALIGNMENT }
    }

    /// If need be, it first gives the system back the cached blocks.
    fn allocate_with_effort(capacity: usize) -> Option<Self> {
        Self::allocate(capacity).or_else(|| {
            release_cached_blocks();
            Self::allocate(capacity)
        })
    }

    fn allocate(capacity: usize) -> Option<Self> {
        let mut region = Self { base: NonNull::dangling(), capacity };
        let size = capacity.checked_add(region.alignment())?;
        // Two large allocations must not both be granted the same headroom.
        static MAPPING: Mutex<()> = Mutex::new(());
        let _turn = (capacity >= MAPPED_FROM).then(|| {
            if memory_limit().is_some_and(|limit| memory_in_use() + CACHE.lock().bytes > limit) {
                release_cached_blocks();
            }
            MAPPING.lock()
        });
        if !has_headroom(size) {
            return None;
        }
        // SAFETY: these only allocate, and the advice and the zeros stay within the new memory.
        unsafe {
            if capacity < MAPPED_FROM {
                region.base = NonNull::new(libc::malloc(size).cast())?;
                // Hidden from the optimizer, which would make the pair a slower `calloc`.
                std::hint::black_box(region.base).write_bytes(0, size);
                return Some(region);
            }
            let (access, flags) =
                (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
            let base = libc::mmap(std::ptr::null_mut(), size, access, flags, -1, 0);
            region.base = NonNull::new(base.cast()).filter(|_| base != libc::MAP_FAILED)?;
            #[cfg(target_os = "linux")]
            if capacity >= HUGE_PAGE {
                // A last huge page that is partly empty would add up to half to a small block.
                let is_worth = capacity.wrapping_neg() % HUGE_PAGE <= capacity / 16;
                let ahead = base.addr().wrapping_neg() % HUGE_PAGE;
                let huge = if is_worth { size } else { ahead + capacity - capacity % HUGE_PAGE };
                libc::madvise(base, huge, libc::MADV_HUGEPAGE);
                libc::madvise(base.byte_add(huge), size - huge, libc::MADV_NOHUGEPAGE);
            }
        }
        Some(region)
    }

    fn free(self) {
        let base = self.base.as_ptr().cast();
        // SAFETY: this undoes `allocate`, once, when no block uses the region.
        unsafe {
            if self.capacity < MAPPED_FROM {
                libc::free(base);
            } else {
                libc::munmap(base, self.capacity + self.alignment());
            }
        }
    }
}

impl Cache {
    fn is_full(&self) -> bool {
        self.bytes > CACHE_BYTES || self.regions.len() > CACHE_BLOCKS
    }

    /// The latest match, which is the likeliest to be in the processor's cache.
    fn find(&self, capacity: usize) -> Option<usize> {
        let oldest = self.regions.len().saturating_sub(CACHE_BLOCKS);
        let recent =
            self.regions[oldest..].iter().rposition(|(region, _)| region.capacity == capacity);
        recent.map(|index| oldest + index)
    }

    fn take(&mut self, capacity: usize) -> Option<Region> {
        let index = self.find(capacity)?;
        self.bytes -= capacity;
        Some(self.regions.remove(index).0)
    }

    /// Removes the stale regions, and then the oldest until the rest fit.
    fn evict(&mut self, stale: impl Fn(bool) -> bool) -> Vec<Region> {
        let mut count = 0;
        while let Some(&(region, marked)) = self.regions.get(count) {
            if !stale(marked)
                && self.bytes <= CACHE_BYTES
                && self.regions.len() - count <= CACHE_BLOCKS
            {
                break;
            }
            self.bytes -= region.capacity;
            count += 1;
        }
        self.regions.drain(..count).map(|(region, _)| region).collect()
    }
}

fn sweep() {
    unbind_thread();
    loop {
        let mut cache = CACHE.lock();
        let timed_out =
            !cache.is_full() && NEEDS_SWEEP.wait_for(&mut cache, CACHE_TIME).timed_out();
        let evicted = cache.evict(|marked| marked && timed_out);
        cache.regions.iter_mut().for_each(|(_, marked)| *marked |= timed_out);
        let _unmapping = UNMAPPING.lock();
        drop(cache);
        evicted.into_iter().for_each(Region::free);
    }
}

/// Fails unless `bytes` could be allocated now. It is for code that cannot survive a failure.
pub fn check_room(bytes: usize) -> Result<()> {
    let _counted = Reservation::new(bytes)?;
    let region = Region::allocate(bytes.max(MAPPED_FROM)).ok_or(Error::OutOfMemory(bytes))?;
    region.free();
    Ok(())
}

/// Returns once the system has every freed block back, also those that the sweeper had begun on.
pub fn release_cached_blocks() {
    let evicted = CACHE.lock().evict(|_| true);
    evicted.into_iter().for_each(Region::free);
    drop(UNMAPPING.lock());
}

/// Maps the pages of memory that is about to be read whole, and may be [untouched](Block::untouched).
/// That is faster than a fault for each.
pub fn prefault(bytes: &[u8]) {
    if bytes.len() >= MAPPED_FROM {
        mark!("prefault");
        #[cfg(target_os = "linux")]
        // SAFETY: the advice only reads pages that the slice is in.
        unsafe {
            let before = bytes.as_ptr().addr() % libc::sysconf(libc::_SC_PAGESIZE) as usize;
            let first = bytes.as_ptr().wrapping_sub(before).cast_mut().cast();
            libc::madvise(first, before + bytes.len(), libc::MADV_POPULATE_READ);
        }
    }
}

#[cfg(target_os = "linux")]
#[test]
fn prefaulting_maps_untouched_pages_wherever_the_system_can() {
    let [block, control] = [(); 2].map(|()| Block::untouched(1 << 20).unwrap());
    let is_mapped = |block: &Block| {
        let mut state = 0;
        // SAFETY: it asks about the block's first page, and has room for the answer.
        assert_eq!(unsafe { libc::mincore(block.as_ptr().cast(), 1, &raw mut state) }, 0);
        state & 1 == 1
    };
    assert!(!is_mapped(&block));
    prefault(&block[100..]);
    // SAFETY: the advice stays within the block. QEMU ignores it, and so does Linux before 5.14.
    unsafe { libc::madvise(control.as_ptr().cast(), control.len(), libc::MADV_POPULATE_READ) };
    assert_eq!(is_mapped(&block), is_mapped(&control));
}

#[cfg(target_os = "linux")]
#[test]
fn a_block_takes_little_more_memory_than_its_bytes() {
    let mut block = Block::new(HUGE_PAGE + HUGE_PAGE / 4).unwrap();
    block.fill(1);
    let (beyond, mut state) = (block.as_ptr().wrapping_add(block.len()), 0);
    // SAFETY: it asks about the page after the block, which is in its region, and has room for the answer.
    assert_eq!(unsafe { libc::mincore(beyond.cast(), 1, &raw mut state) }, 0);
    assert_eq!(state & 1, 0);
}
