//! Programs that XLA has compiled, and a runner for each kind of device.

mod accelerator;
mod compile;
mod host;
mod sharded;
mod trials;

use std::sync::{Arc, OnceLock};

use exla_graph::{IndexFault, Target, TensorType};
use exla_pjrt::{Buffer, Executable};

use super::callback::Run;
use super::source::{Aliasing, Source};
use crate::device::{Client, Copies, Place};
use crate::error::Result;
use crate::memory::{Memory, Tensor};
use crate::sharing::state;

pub struct XlaProgram {
    client: &'static Client,
    source: Arc<Source>,
    executable: Arc<Executable>,
    /// What to store in place of what XLA would serialize. That is the code that it was loaded from,
    /// since XLA leaves the machine code out of a loaded executable. For code that could not be
    /// autotuned it is empty, so that whoever loads the program compiles it afresh.
    stored_code: Option<Vec<u8>>,
    /// On the host, the executable as each lane has loaded it.
    copies: OnceLock<Arc<Copies>>,
    /// What a run allocates, once that has been asked.
    memory_needed: OnceLock<usize>,
}

/// The PJRT client to compile for.
fn home(source: &Source, client: &Client) -> Result<exla_pjrt::Client> {
    let xla = client.xla()?;
    match client.target() {
        Target::Host if source.short => xla.lanes.quick().cloned(),
        Target::Host if source.ordered => xla.lanes.pool.first(),
        _ => Ok(xla.main.clone()),
    }
}

impl XlaProgram {
    fn new(
        client: &'static Client,
        source: Arc<Source>,
        executable: Executable,
        stored_code: Option<Vec<u8>>,
    ) -> Self {
        let (copies, memory_needed) = Default::default();
        Self { client, source, executable: executable.into(), stored_code, copies, memory_needed }
    }

    /// # Safety
    /// `code` must be `source` as a client of the same identity compiled and serialized it.
    pub unsafe fn load(client: &'static Client, source: Arc<Source>, code: &[u8]) -> Result<Self> {
        // SAFETY: the caller's promise.
        let executable = unsafe { home(&source, client)?.deserialize(code) }?;
        Ok(Self::new(client, source, executable, Some(code.into())))
    }

    pub fn serialize(&self) -> Result<Vec<u8>> {
        Ok(self.stored_code.clone().map_or_else(|| self.executable.serialize(), Ok)?)
    }

    pub fn result_types(&self) -> &[TensorType] {
        let all = self.executable.result_types();
        &all[..all.len().saturating_sub(self.source.checked.into())]
    }

    /// The results of a run, unless it met an index that was out of range.
    fn accept(&self, mut outputs: Vec<Buffer>, place: Place) -> Result<Vec<Buffer>> {
        if let Some(fault) = outputs.pop_if(|_| self.source.checked) {
            refuse_fault(&result(fault, place, None)?.all_bytes()?)?;
        }
        Ok(outputs)
    }

    /// Whether a run on these is known to be short.
    pub fn is_short(&self, arguments: &[Tensor]) -> bool {
        self.client.target() == Target::Host && host::is_short(self, arguments)
    }

    /// Runs on checked arguments. A program with effects needs a `run`. On an accelerator, the
    /// results may be returned before they are computed.
    pub fn run(
        &self,
        place: Place,
        arguments: &mut Vec<Tensor>,
        aliasing: Aliasing,
        run: Option<&Arc<Run>>,
    ) -> Result<Vec<Tensor>> {
        match self.client.target() {
            Target::Host | Target::HostXla => {
                host::run(self, place, arguments, aliasing, run.map(|run| &**run))
            }
            Target::Cuda | Target::Portable => {
                accelerator::run(self, place, arguments, aliasing, run)
            }
        }
    }

    /// The bytes that a run allocates: for scratch space, and for results that take no argument's memory.
    fn allocations(&self) -> [usize; 2] {
        let types = self.result_types();
        let results: usize = types.iter().map(TensorType::byte_size).sum();
        let aliased: usize =
            self.source.aliases.iter().map(|alias| types[alias.1].byte_size()).sum();
        let needed =
            self.memory_needed.get_or_init(|| self.executable.memory_needed().unwrap_or(0));
        [needed.saturating_sub(results), results - aliased]
    }

    /// The aliased arguments that pass `may_overwrite`.
    fn donated(&self, arguments: &[Tensor], may_overwrite: impl Fn(&Tensor) -> bool) -> Vec<usize> {
        let has_bytes = |ty: &TensorType| !ty.element().is_packed() && ty.count() > 0;
        let aliased = self.source.aliases.iter().map(|alias| alias.0);
        aliased.filter(|&i| has_bytes(&arguments[i].ty) && may_overwrite(&arguments[i])).collect()
    }

    /// For each result, the argument that it is aliased to. It is empty if none is.
    fn aliased<'a>(&self, arguments: &'a [Tensor]) -> Vec<Option<&'a Tensor>> {
        let aliases = &self.source.aliases;
        let mut sources =
            vec![None; if aliases.is_empty() { 0 } else { self.result_types().len() }];
        aliases
            .iter()
            .for_each(|&(parameter, result)| sources[result] = Some(&arguments[parameter]));
        sources
    }
}

/// Fails if the bytes of an [`IndexFault`] tell of one.
pub(super) fn refuse_fault(bytes: &[u8]) -> Result<()> {
    let Some(IndexFault { index, axis, dims }) = IndexFault::read(bytes) else { return Ok(()) };
    Err(match dims.is_empty() {
        true => exla_kernels::Error::NegativeShift { is_left: axis == 1, amount: index }.into(),
        false => exla_kernels::Error::IndexOutOfBounds { index, axis, dims }.into(),
    })
}

/// Whether nothing but this call refers to a tensor's memory.
fn is_unshared(tensor: &Tensor) -> bool {
    tensor.memory.is_private() && Arc::strong_count(&tensor.memory) == 1
}

/// A result as a tensor, copied into `slot` if it has one.
fn result(output: Buffer, place: Place, slot: Option<&Tensor>) -> Result<Tensor> {
    let ty = output.tensor_type().clone();
    let tensor = Tensor::committed(ty, place, Memory::plugin(output, place)?);
    let Some(slot) = slot else { return Ok(tensor) };
    state::write_slot(slot, &tensor).map(|()| slot.clone())
}
