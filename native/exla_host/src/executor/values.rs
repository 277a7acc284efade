//! The memory in a running plan's locals.
//!
//! The plan says when each local is emptied. Several may refer to one block, through a view or a
//! loop's state, so blocks are counted: the last reference frees one, and a sole one may overwrite it.

use std::cell::Cell;
use std::marker::PhantomData;
use std::rc::Rc;

use exla_kernels::{Block, Result, copy_bytes};

use crate::plan::Local;

/// Freed blocks up to this size are kept for the run. Larger ones go to the store that all runs share.
const SPARE_UP_TO: usize = 64 << 10;
const SPARE_BLOCKS: usize = 24;

pub struct Argument<'a> {
    start: *mut u8,
    len: usize,
    is_lent: bool,
    is_overwritten: Cell<bool>,
    memory: PhantomData<&'a [u8]>,
}

impl<'a> Argument<'a> {
    pub fn read_only(bytes: &'a [u8]) -> Self {
        Self {
            start: bytes.as_ptr().cast_mut(),
            len: bytes.len(),
            is_lent: false,
            is_overwritten: false.into(),
            memory: PhantomData,
        }
    }

    /// Memory that the run may overwrite, and in which it leaves the result that is aliased to it.
    /// It may be a local that others read, so no reference covers it between the steps that write it.
    ///
    /// # Safety
    /// It must be writable for `'a`, and overlap no other argument.
    pub unsafe fn lent(start: *mut u8, len: usize) -> Self {
        Self { start, len, is_lent: true, is_overwritten: false.into(), memory: PhantomData }
    }

    /// After a run that failed, whether it had begun to write here.
    pub fn is_overwritten(&self) -> bool {
        self.is_overwritten.get()
    }
}

/// Where a result is.
pub enum Outcome {
    Fresh(Block),
    /// In the lent argument at this position.
    InArgument(usize),
}

enum Storage {
    Own(Block),
    Lent(usize),
}

#[derive(Clone)]
pub struct Value {
    /// Nothing for memory that is only read, and outlives the run.
    storage: Option<Rc<Storage>>,
    start: *mut u8,
    len: usize,
}

impl Default for Value {
    fn default() -> Self {
        Self::borrowed(&[])
    }
}

impl From<Block> for Value {
    #[inline]
    fn from(block: Block) -> Self {
        Self { start: block.as_ptr(), len: block.len(), storage: Some(Storage::Own(block).into()) }
    }
}

impl Value {
    fn borrowed(bytes: &[u8]) -> Self {
        Self { storage: None, start: bytes.as_ptr().cast_mut(), len: bytes.len() }
    }

    /// # Safety
    /// The value must be kept for `'a`, and not be written meanwhile.
    #[inline]
    pub unsafe fn bytes<'a>(&self) -> &'a [u8] {
        // SAFETY: the caller's promise.
        unsafe { std::slice::from_raw_parts(self.start, self.len) }
    }

    /// # Safety
    /// The value must be kept for `'a`, and be [writable](Self::is_writable).
    #[inline]
    pub unsafe fn bytes_mut<'a>(&self) -> &'a mut [u8] {
        // SAFETY: the caller's promise.
        unsafe { std::slice::from_raw_parts_mut(self.start, self.len) }
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn address(&self) -> *mut u8 {
        self.start
    }

    /// The same memory from `offset` on.
    pub fn shifted(&self, offset: usize) -> Self {
        let len = self.len.checked_sub(offset).expect("a view is inside its memory");
        Self { storage: self.storage.clone(), start: self.start.wrapping_add(offset), len }
    }

    /// Whether it is a whole block of `size` bytes, which nothing else refers to.
    #[inline]
    pub fn is_writable(&self, size: usize) -> bool {
        self.len == size
            && self.storage.as_ref().is_some_and(|storage| {
                Rc::strong_count(storage) == 1
                    && !matches!(&**storage, Storage::Own(block) if block.len() != size)
            })
    }

    fn lender(&self) -> Option<usize> {
        if let Storage::Lent(position) = **self.storage.as_ref()? { Some(position) } else { None }
    }
}

pub struct Values<'a> {
    pub locals: Vec<Value>,
    arguments: &'a [Argument<'a>],
    spare: Vec<Value>,
    /// For each argument, its memory if it is lent and nothing refers to it any more.
    vacant: Vec<Option<Value>>,
}

impl<'a> Values<'a> {
    pub fn new(
        count: usize,
        constants: &'a [(Local, Block)],
        parameters: &[Local],
        arguments: &'a [Argument<'a>],
    ) -> Self {
        assert_eq!(parameters.len(), arguments.len());
        let mut locals = vec![Value::default(); count];
        constants.iter().for_each(|(local, block)| locals[*local] = Value::borrowed(block));
        for (position, (&local, argument)) in parameters.iter().zip(arguments).enumerate() {
            let storage = argument.is_lent.then(|| Storage::Lent(position).into());
            locals[local] = Value { storage, start: argument.start, len: argument.len };
        }
        let lends = arguments.iter().any(|argument| argument.is_lent);
        Self {
            locals,
            arguments,
            spare: Vec::new(),
            vacant: vec![None; if lends { arguments.len() } else { 0 }],
        }
    }

    /// Writable memory with arbitrary contents.
    #[inline]
    pub fn allocate(&mut self, size: usize) -> Result<Value> {
        if let Some(at) = self.spare.iter().rposition(|value| value.len == size) {
            return Ok(self.spare.remove(at));
        }
        Block::new(size).map(Value::from)
    }

    /// Gives a local a copy of its value, unless it alone refers to that.
    pub fn make_writable(&mut self, local: Local) -> Result<()> {
        let size = self.locals[local].len;
        if !self.locals[local].is_writable(size) {
            let copy = self.allocate(size)?;
            // SAFETY: the local keeps its value, and the copy has just been allocated.
            unsafe { copy_bytes(self.locals[local].bytes(), copy.bytes_mut()) };
            self.locals[local] = copy;
        }
        Ok(())
    }

    /// Notes that a step is about to write to these locals.
    #[inline]
    pub fn note_writes(&self, locals: &[Local]) {
        if !self.vacant.is_empty() {
            let lenders = locals.iter().filter_map(|&local| self.locals[local].lender());
            lenders.for_each(|position| self.arguments[position].is_overwritten.set(true));
        }
    }

    pub fn take_vacant(&mut self, argument: usize) -> Option<Value> {
        self.vacant.get_mut(argument)?.take()
    }

    #[inline]
    pub fn release(&mut self, value: Value) {
        match value.lender() {
            _ if !value.is_writable(value.len) => {}
            Some(position) if value.len == self.arguments[position].len => {
                self.vacant[position] = Some(value)
            }
            None if value.len <= SPARE_UP_TO => {
                if self.spare.len() == SPARE_BLOCKS {
                    self.spare.remove(0);
                }
                self.spare.push(value);
            }
            _ => {}
        }
    }

    #[inline]
    pub fn empty(&mut self, locals: &[Local]) {
        for &local in locals {
            let value = std::mem::take(&mut self.locals[local]);
            self.release(value);
        }
    }

    /// Gives each result memory of its own: the argument that is aliased to it, if that is lent.
    pub fn finish(
        self,
        results: impl Iterator<Item = Value>,
        aliases: &[(usize, usize)],
    ) -> Result<Vec<Outcome>> {
        let mut outcomes = Vec::with_capacity(results.size_hint().0);
        let mut homes = vec![None; if self.vacant.is_empty() { 0 } else { outcomes.capacity() }];
        for &(parameter, result) in aliases.iter().filter(|alias| self.arguments[alias.0].is_lent) {
            homes[result] = Some(parameter);
        }
        for (index, mut value) in results.enumerate() {
            let home = homes.get(index).copied().flatten();
            if let Some(home) = home.filter(|&home| {
                self.arguments[home].start == value.start && value.lender() == Some(home)
            }) {
                outcomes.push(Outcome::InArgument(home));
                continue;
            }
            let whole = value.storage.take_if(
                |storage| matches!(&**storage, Storage::Own(block) if block.len() == value.len),
            );
            outcomes.push(Outcome::Fresh(match whole.map(Rc::try_unwrap) {
                Some(Ok(Storage::Own(block))) => block,
                _shared => {
                    let mut block = Block::new(value.len)?;
                    // SAFETY: the value, or what was taken from it, keeps the memory.
                    copy_bytes(unsafe { value.bytes() }, &mut block);
                    block
                }
            }));
        }
        // Only now has every result left the arguments that are not its own.
        for (outcome, home) in outcomes.iter_mut().zip(homes) {
            if let (Outcome::Fresh(block), Some(home)) = (&outcome, home) {
                let Argument { start, len, .. } = self.arguments[home];
                // SAFETY: the argument is lent, and no value refers to it any more.
                copy_bytes(block, unsafe { std::slice::from_raw_parts_mut(start, len) });
                *outcome = Outcome::InArgument(home);
            }
        }
        Ok(outcomes)
    }
}
