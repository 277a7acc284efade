//! A fixed number of ranks that take steps together, and outlive the death of any of them.
//!
//! In a step each rank writes its own buffer, arrives, waits for the others, and reads their buffers. It
//! may also overwrite a part of them that no other rank uses, which their owners find a step later.
//! Each has two buffers and alternates between them, so one wait a step is enough.
//!
//! Steps are counted within an epoch. A rank that fails, or that replaces a dead one, enters a later
//! epoch, and no buffer is written in an epoch until every rank has entered it. So whatever a rank is
//! using stays put, and after a death every survivor fails at the same step.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Duration;

use exla_graph::ElementType::{U8, U32};
use exla_graph::TensorType;

use crate::directory::{Directory, GROUPS};
use crate::entry::Label;
use crate::error::Subject;
use crate::format::{Kind, Layout};
use crate::hold::Hold;
use crate::protocol::{self, Condition};
use crate::{Board, Error, Result, Segment, liveness, platform};

pub const MAX_SIZE: usize = 256;
/// The bytes at the start of a buffer that say what its rank is doing.
pub const HEADER: usize = 64;
/// The bytes of data in a buffer. Small buffers stay in the cache, and large ones need fewer steps.
const CAPACITY: usize = 1 << 20;

/// Each rank has a cache line of words, which only it writes.
const LINE: usize = 16;
/// The latest epoch that it has entered.
const ENTERED: usize = 0;
/// The epoch in which `STEPS` counts.
const COUNTING: usize = 1;
const STEPS: usize = 2;

/// The sizes of a group's segment.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Geometry {
    pub size: usize,
    /// The bytes in a buffer after its header: a multiple of 64, and at least 64 for each rank.
    pub capacity: usize,
}

impl Geometry {
    fn types(self) -> Result<[TensorType; 3]> {
        let buffers = TensorType::new(U8, [self.size, 2, HEADER + self.capacity])?;
        Ok([TensorType::new(U32, [self.size, LINE])?, buffers, TensorType::scalar(U32)])
    }

    pub fn layout(self) -> Result<Layout> {
        Ok(Layout::new(Kind::Group, self.types()?, Vec::new()))
    }

    /// Gives `None` unless this is exactly the layout of a group.
    pub fn of(layout: &Layout) -> Option<Self> {
        let &[size, _, bytes] = layout.tensors.get(1)?.1.dims() else { return None };
        let geometry = Self { size, capacity: bytes.checked_sub(HEADER)? };
        let sound = (1..=MAX_SIZE).contains(&size)
            && geometry.capacity.is_multiple_of(64)
            && geometry.capacity >= 64 * size;
        (sound && geometry.layout().ok()? == *layout).then_some(geometry)
    }
}

/// One rank. It holds a lock on a byte of the file, which is how the others know that it lives.
pub struct Member {
    board: Arc<Board>,
    file: File,
    pub geometry: Geometry,
    pub rank: usize,
    epoch: u32,
    /// The steps that it has arrived at in this epoch, once every rank has entered that.
    steps: Option<u64>,
}

pub enum Joining {
    Joined(Member),
    RankTaken,
    /// The group of that name is just being made or removed, so the caller should try again.
    Changing,
}

impl Member {
    /// Takes a rank in a group, which is made if it has no members.
    pub fn join(label: &Label, rank: usize, size: usize) -> Result<Joining> {
        assert!(rank < size && size <= MAX_SIZE);
        let path = Directory::open()?.folder(GROUPS)?.join(label.hex());
        let hold = match liveness::open_or_remove(&path)? {
            Some(file) => Hold::take(file, &path, sweep_of(&path))?,
            None => create(&path, size)?,
        };
        let Some(hold) = hold else { return Ok(Joining::Changing) };
        let subject = Subject::Group(label.to_string());
        let (segment, file) = Segment::open_at(&subject, &path, Kind::Group, None)?;
        let geometry = Geometry::of(&segment.layout).filter(|_| segment.mapping.is_writable());
        let geometry =
            geometry.ok_or_else(|| Error::malformed(subject, "its buffers are not as expected"))?;
        if geometry.size != size {
            return Err(Error::GroupSize { name: label.to_string(), actual: geometry.size, size });
        }
        if !platform::try_lock_byte(&file, rank) {
            return Ok(Joining::RankTaken);
        }
        let board = Board::new(segment.held_by(hold));
        let mut member = Self { board, file, geometry, rank, epoch: 0, steps: None };
        member.enter(member.word(rank, ENTERED).load(Acquire).wrapping_add(1));
        Ok(Joining::Joined(member))
    }

    fn word(&self, rank: usize, word: usize) -> &AtomicU32 {
        &self.board.words(0)[rank * LINE + word]
    }

    fn ranks(&self) -> Range<usize> {
        0..self.geometry.size
    }

    fn enter(&mut self, epoch: u32) {
        (self.epoch, self.steps) = (epoch, None);
        self.word(self.rank, ENTERED).store(epoch, Release);
        self.board.bell().ring();
    }

    /// Leaves the epoch, which the others see at the first step that this rank has not arrived at.
    pub fn give_up(&mut self) {
        if self.steps.is_some() {
            self.enter(self.epoch.wrapping_add(1));
        }
    }

    /// Whether a rank has done what this one waits for: entered the epoch, or arrived at the step.
    fn is_there(&self, rank: usize) -> bool {
        match self.steps {
            None => self.word(rank, ENTERED).load(Acquire) == self.epoch,
            Some(0) => true,
            Some(steps) => {
                self.word(rank, COUNTING).load(Acquire) == self.epoch
                    && Condition::AtLeast(steps as u32).holds(self.word(rank, STEPS).load(Acquire))
            }
        }
    }

    /// A later epoch that another rank has entered, while this one has not begun its own.
    fn overtaken(&self) -> Option<u32> {
        let entered = self.ranks().map(|rank| self.word(rank, ENTERED).load(Acquire));
        entered
            .take_while(|_| self.steps.is_none())
            .find(|&epoch| epoch != self.epoch && Condition::AtLeast(self.epoch).holds(epoch))
    }

    /// Whether this rank may now read the buffers of the last step, and write its own for the next.
    pub fn is_ready(&mut self) -> bool {
        if let Some(epoch) = self.overtaken() {
            self.enter(epoch);
        }
        let ready = self.ranks().all(|rank| self.is_there(rank));
        if ready && self.steps.is_none() {
            self.word(self.rank, STEPS).store(0, Relaxed);
            self.word(self.rank, COUNTING).store(self.epoch, Release);
            self.steps = Some(0);
        }
        ready
    }

    /// Blocks until [`Self::is_ready`] may hold, or for `timeout`.
    pub fn sleep(&self, timeout: Duration) {
        let ready = || self.overtaken().is_some() || self.ranks().all(|rank| self.is_there(rank));
        self.board.sleep_unless(timeout, ready);
    }

    /// The ranks that this one is waiting for.
    pub fn awaited(&self) -> Vec<usize> {
        self.ranks().filter(|&rank| !self.is_there(rank)).collect()
    }

    /// A rank that will never arrive at this step. It takes a system call for each that is late.
    pub fn lost(&self) -> Option<usize> {
        self.steps?;
        let gone = |rank| {
            self.word(rank, ENTERED).load(Acquire) != self.epoch
                || !platform::is_byte_locked_elsewhere(&self.file, rank)
        };
        // A rank may arrive and exit at any moment, so its arrival is looked for again.
        self.awaited().into_iter().find(|&rank| gone(rank) && !self.is_there(rank))
    }

    fn buffer_at(&self, rank: usize, step: u64) -> *mut [u8] {
        assert!(rank < self.geometry.size);
        let (segment, size) = (&self.board.segment, HEADER + self.geometry.capacity);
        let offset = segment.layout.tensors[1].0 + (2 * rank + (step % 2) as usize) * size;
        std::ptr::slice_from_raw_parts_mut(segment.mapping.as_ptr().wrapping_add(offset), size)
    }

    /// The buffers that this rank may use until it arrives again. It must be ready.
    pub fn buffers(&mut self) -> Buffers<'_> {
        Buffers { step: self.steps.expect("the member is ready"), member: self }
    }

    /// Says that this rank has written its buffer, and has finished with those of the last step.
    pub fn arrive(&mut self) {
        let steps = self.steps.expect("the member is ready") + 1;
        self.steps = Some(steps);
        protocol::arrive(self.word(self.rank, STEPS), &self.board.bell(), steps as u32);
    }
}

/// The buffers between two waits. All lie in the mapping, against which the geometry was checked.
pub struct Buffers<'a> {
    member: &'a Member,
    step: u64,
}

impl Buffers<'_> {
    /// This rank's buffer for the next step. It holds what the ranks left in it two steps before.
    pub fn outgoing(&mut self) -> &mut [u8] {
        // SAFETY: no other rank uses it until this one arrives.
        unsafe { &mut *self.member.buffer_at(self.member.rank, self.step + 1) }
    }

    /// A range of a rank's buffer of the last step, which no rank may be overwriting.
    pub fn incoming(&self, rank: usize, range: Range<usize>) -> &[u8] {
        // SAFETY: its owner leaves it alone until this rank arrives.
        unsafe { &*self.part(rank, range) }
    }

    /// A range of each other rank's buffer of the last step, which no other rank may be using.
    pub fn incoming_mut(&mut self, range: Range<usize>) -> Vec<&mut [u8]> {
        let others = self.member.ranks().filter(|&rank| rank != self.member.rank);
        // SAFETY: as in `incoming`, and no two buffers overlap.
        others.map(|rank| unsafe { &mut *self.part(rank, range.clone()) }).collect()
    }

    fn part(&self, rank: usize, range: Range<usize>) -> *mut [u8] {
        let whole = self.member.buffer_at(rank, self.step);
        assert!(range.start <= range.end && range.end <= whole.len());
        std::ptr::slice_from_raw_parts_mut(
            whole.cast::<u8>().wrapping_add(range.start),
            range.len(),
        )
    }
}

fn sweep_of(path: &Path) -> impl Fn() + use<> {
    let path = path.to_owned();
    move || drop(liveness::open_or_remove(&path))
}

/// Makes the segment and links it at `path`, unless another has just done so.
fn create(path: &Path, size: usize) -> Result<Option<Arc<Hold>>> {
    let segment = Segment::create(Geometry { size, capacity: CAPACITY }.layout()?, 0o600)?;
    let hold = segment.hold_own(sweep_of(path))?;
    match fs::hard_link(segment.path(), path) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(None),
        linked => Ok(linked.map(|()| Some(hold))?),
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        // Closing would not do: a mapping of the file keeps the lock.
        platform::unlock_byte(&self.file, self.rank);
        self.board.bell().ring();
    }
}
