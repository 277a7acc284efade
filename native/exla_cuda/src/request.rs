//! Lets a stream ask the host a question and wait for the answer, with no call blocked on either.
//!
//! A kernel posts a few words in a mailbox in pinned memory, and the stream then waits on a value
//! there, which takes no kernel. Reading and answering need no call of the driver, so they work
//! while other threads are blocked inside it.

use std::ffi::c_void;
use std::mem::offset_of;
use std::ptr::null_mut;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};

use cudarc::driver::sys::CUstreamWaitValue_flags::CU_STREAM_WAIT_VALUE_GEQ;
use cudarc::driver::sys::{CU_MEMHOSTALLOC_DEVICEMAP, CU_MEMHOSTALLOC_PORTABLE, CUfunction};
use parking_lot::Mutex;

use crate::{Address, Gpu, Result, Stream};

const MOST_WORDS: usize = 112;
const MOST_LISTS: usize = 4;

/// Each use has the next ticket, so that nothing has to be reset.
#[repr(C, align(64))]
struct Mailbox {
    /// The GPU writes the ticket here once the words are complete.
    posted: AtomicU32,
    /// And here, once it has read `copy`.
    copied: AtomicU32,
    _own_cache_line: [u32; 14],
    /// The host writes the ticket here.
    answered: AtomicU32,
    _aligned: [u32; 3],
    /// A source and a target, or zeros.
    copy: [AtomicU64; 2],
    _unused: [u64; 4],
    words: [AtomicU64; MOST_WORDS],
}

const _: () = assert!(offset_of!(Mailbox, copy) == 80 && offset_of!(Mailbox, words) == 128);

#[derive(Clone, Copy)]
struct Use {
    mailbox: &'static Mailbox,
    address: Address,
    ticket: u32,
    has_copy: bool,
}

/// The last use of each answered mailbox. None is ever freed, since that waits for the GPU.
static ANSWERED: Mutex<Vec<Use>> = Mutex::new(Vec::new());

/// The addresses of request.ptx's functions in one context.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Kernels {
    post: usize,
    copy: usize,
}

/// A question that a stream will post, and wait at. Dropping it lets the stream go on.
pub struct Request {
    used: Use,
    count: usize,
    is_answered: bool,
}

impl Request {
    /// The words, once the stream has come that far.
    pub fn read(&self) -> Option<Vec<u64>> {
        let Use { mailbox, ticket, .. } = self.used;
        let words = || mailbox.words[..self.count].iter().map(|word| word.load(Relaxed)).collect();
        (mailbox.posted.load(Acquire) == ticket).then(words)
    }

    /// Lets the stream go on, without a copy.
    pub fn answer(self) {
        // SAFETY: there is no copy.
        unsafe { self.answer_with_copy(0, 0) }
    }

    /// # Safety
    /// The stream's GPU must be able to read and to overwrite the size that was given to
    /// [`Stream::ask`] at these addresses, until it has.
    pub unsafe fn answer_with_copy(mut self, source: Address, target: Address) {
        assert!(self.used.mailbox.posted.load(Acquire) == self.used.ticket);
        self.open([source, target]);
        ANSWERED.lock().push(self.used);
    }

    fn open(&mut self, copy: [Address; 2]) {
        let Use { mailbox, ticket, .. } = self.used;
        mailbox.copy.iter().zip(copy).for_each(|(word, address)| word.store(address, Relaxed));
        mailbox.answered.store(ticket, Release);
        self.is_answered = true;
    }
}

impl Drop for Request {
    /// The mailbox is not used again, since the GPU may still write to it.
    fn drop(&mut self) {
        if !self.is_answered {
            self.open([0, 0]);
        }
    }
}

/// A context must be current.
fn next_use(has_copy: bool) -> Result<Use> {
    const BATCH: usize = 64;
    let is_free = |last: &Use| !last.has_copy || last.mailbox.copied.load(Acquire) == last.ticket;
    let take = |answered: &mut Vec<Use>| {
        answered.iter().rposition(is_free).map(|position| answered.swap_remove(position))
    };
    loop {
        if let Some(last) = take(&mut ANSWERED.lock()) {
            return Ok(Use { ticket: last.ticket.wrapping_add(1), has_copy, ..last });
        }
        let flags = CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP;
        // SAFETY: the driver gives whole pages, which are zeroed here and never freed.
        let (mailboxes, first): (&[Mailbox], Address) = unsafe {
            let start: *mut c_void =
                cuda_get!(cuMemHostAlloc(BATCH * size_of::<Mailbox>(), flags))?;
            start.cast::<Mailbox>().write_bytes(0, BATCH);
            let first = cuda_get!(cuMemHostGetDevicePointer_v2(start, 0))?;
            (std::slice::from_raw_parts(start.cast(), BATCH), first)
        };
        let each = mailboxes.iter().zip((first..).step_by(size_of::<Mailbox>()));
        let new =
            each.map(|(mailbox, address)| Use { mailbox, address, ticket: 0, has_copy: false });
        ANSWERED.lock().extend(new);
    }
}

impl Kernels {
    /// Loads the kernels, and has them answer one request, which shows that the card can.
    pub(crate) fn load(gpu: &Gpu) -> Result<Option<Self>> {
        let stream = Stream::new(gpu)?;
        let ptx = concat!(include_str!("request.ptx"), "\0");
        // SAFETY: the text and the names end in NUL. The module is never unloaded.
        let kernels = unsafe {
            let module = cuda_get!(cuModuleLoadData(ptx.as_ptr().cast()))?;
            let find = |name: &std::ffi::CStr| {
                cuda_get!(cuModuleGetFunction(module, name.as_ptr()))
                    .map(CUfunction::expose_provenance)
            };
            Self { post: find(c"exla_post")?, copy: find(c"exla_copy")? }
        };
        // SAFETY: it reads no words, and makes no copy.
        let mut request = unsafe { kernels.ask(&stream, &[], Some(1)) }?;
        request.open([0, 0]);
        stream.wait()?;
        Ok(request.read().map(|_| kernels))
    }

    /// # Safety
    /// As for [`Stream::ask`].
    unsafe fn ask(
        self,
        stream: &Stream,
        lists: &[[u64; 2]],
        copy: Option<usize>,
    ) -> Result<Request> {
        const THREADS: usize = 256;
        let mut padded = [[0; 2]; MOST_LISTS];
        padded[..lists.len()].copy_from_slice(lists);
        let used @ Use { mut address, mut ticket, .. } = next_use(copy.is_some())?;
        let count = lists.iter().map(|list| list[1] as usize).sum();
        let request = Request { used, count, is_answered: false };
        let field = |offset| used.address + offset as Address;
        // SAFETY: the arguments have the types of the kernels' parameters, and the fields are words
        // of pinned memory. The rest is the caller's promise.
        unsafe {
            let mailbox = (&raw mut address).cast();
            let arguments = [mailbox, (&raw mut ticket).cast(), (&raw mut padded).cast()];
            launch(stream, self.post, (1, 1), arguments)?;
            let (answered, until) =
                (field(offset_of!(Mailbox, answered)), CU_STREAM_WAIT_VALUE_GEQ);
            cuda!(cuStreamWaitValue32_v2(stream.raw, answered, ticket, until as u32))?;
            if let Some(mut size) = copy {
                let blocks = size.div_ceil(THREADS * 32).clamp(1, 1024);
                launch(stream, self.copy, (blocks, THREADS), [mailbox, (&raw mut size).cast()])?;
                let copied = field(offset_of!(Mailbox, copied));
                cuda!(cuStreamWriteValue32_v2(stream.raw, copied, ticket, 0))?;
            }
        }
        Ok(request)
    }
}

/// # Safety
/// `kernel` must be of the stream's context, and be safe to run on what `arguments` point to.
unsafe fn launch<const N: usize>(
    stream: &Stream,
    kernel: usize,
    (blocks, threads): (usize, usize),
    mut arguments: [*mut c_void; N],
) -> Result<()> {
    let (kernel, all) = (std::ptr::with_exposed_provenance_mut(kernel), arguments.as_mut_ptr());
    let (blocks, threads) = (blocks as u32, threads as u32);
    // SAFETY: the caller's promise. The driver copies the arguments before it returns.
    unsafe {
        cuda!(cuLaunchKernel(kernel, blocks, 1, 1, threads, 1, 1, 0, stream.raw, all, null_mut()))
    }
}

impl Stream {
    /// Queues a request with the words of `lists`, each an address and a count. With a `copy`, the
    /// answer may have that many bytes copied. It gives `None` if the card or the size rules that out.
    ///
    /// # Safety
    /// Each list must be aligned, and readable when the stream comes to it.
    pub unsafe fn ask(&self, lists: &[[u64; 2]], copy: Option<usize>) -> Result<Option<Request>> {
        let words: u64 = lists.iter().map(|list| list[1]).sum();
        let fits = lists.len() <= MOST_LISTS && words <= MOST_WORDS as u64;
        let kernels = self.gpu().filter(|_| fits).and_then(Gpu::kernels);
        // SAFETY: the caller's promise.
        kernels.map(|kernels| unsafe { kernels.ask(self, lists, copy) }).transpose()
    }
}
