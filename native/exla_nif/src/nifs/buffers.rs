use std::sync::Arc;

use exla_graph::{Dims, ElementType, Op, TensorType, packing};
use exla_kernels::Block;
use exla_runtime::buffer::Buffer;
use exla_runtime::buffer::share;
use exla_runtime::device::Place;
use exla_runtime::error::{Error, Result, refuse};
use exla_runtime::memory::{Memory, Tensor};
use exla_runtime::program::eager::{EagerOp, Operands, preferred_place};
use exla_runtime::queues::{COMPUTE, RUN, SHORT_COPY};
use rustler::{Binary, Env, Term};
use smallvec::SmallVec;

use crate::reply::{Kept, Reply};
use crate::resource::{Handle, Resource};
use crate::terms::{Bytes, IntoTerm, Operand, Plain, decode, each};

/// Up to this size, a copy is cheaper than a binary that refers to the tensor's memory.
const COPIED_UP_TO: usize = 4096;

/// Memory that a binary refers to.
struct Exposed(Arc<Memory>);

impl Resource for Exposed {}

/// Part of some immutable memory, as a binary.
pub struct View(Exposed, std::ops::Range<usize>);

impl View {
    pub fn of_block(block: Block) -> Self {
        let range = 0..block.len();
        Self(Exposed(Memory::uncharged(block)), range)
    }
}

impl IntoTerm for View {
    fn into_term(self, env: Env<'_>) -> Term<'_> {
        let size = self.0.0.bytes().map_or(0, <[u8]>::len);
        Handle::weighing(size, self.0)
            .to_binary(env, |exposed| &exposed.0.bytes().expect("it is host memory")[self.1])
    }
}

fn copy(tensor: &Tensor, place: Place, shared: Option<u32>) -> Result<Tensor> {
    shared.map_or_else(|| tensor.copy_to(place), |mode| share::copy(tensor, place, mode))
}

/// Runs a job that copies about `bytes` on the host. With `None` it waits for an accelerator, which
/// must not take a thread from the kernels.
pub fn copy_or_wait<'a, T: IntoTerm>(
    reply: Reply<'a>,
    bytes: Option<usize>,
    job: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<Term<'a>> {
    match bytes {
        Some(bytes) => reply.copying(bytes, job),
        None => reply.later(&RUN, job),
    }
}

fn place_data(ty: TensorType, data: &[u8], place: Place, shared: Option<u32>) -> Result<Tensor> {
    match shared {
        _ if ty.element().is_packed() => copy(&Tensor::literal(ty, data, place)?, place, shared),
        Some(mode) => share::from_bytes(ty, data, place, mode),
        None => Tensor::from_bytes(ty, data, place),
    }
}

nifs! {
    /// `shared` is the mode of a new segment to put the data in, or `nil`.
    fn buffer_from_binary<'a>(reply: Reply<'a>, data: Term<'a>, ty: TensorType, place: Place, shared: Option<u32>) {
        let bytes: Binary<'_> = decode(data)?;
        ty.check_size(bytes.len())?;
        if place.client.has_host_memory() && shared.is_none() && bytes.len() <= SHORT_COPY {
            reply.now(bytes.len() as u64, place_data(ty, &bytes, place, None)?)
        } else {
            let data = Kept::new(data);
            reply.later(if place.client.has_host_memory() { &COMPUTE } else { &RUN }, move || data.with(|data| place_data(ty, &decode::<Binary<'_>>(data)?, place, shared)))
        }
    }

    fn buffer_literal<'a>(data: Binary<'a>, element: ElementType, place: Place) {
        Tensor::literal(TensorType::scalar(element), &data, place)?
    }

    /// Reads `size` bytes from `offset`, as Erlang lays them out.
    fn buffer_read<'a>(reply: Reply<'a>, tensor: Tensor, ty: TensorType, offset: usize, size: usize) {
        if ty.element() != tensor.ty.element() || ty.count() != tensor.ty.count() {
            return Err(Error::wrong_type("the buffer", &ty, &tensor.ty));
        }
        let available = tensor.ty.byte_size();
        let Some(end) = offset.checked_add(size).filter(|&end| end <= available) else {
            refuse!("cannot read {size} bytes from offset {offset} of a buffer with {available}");
        };
        let packed = ty.element().is_packed();
        match tensor.memory.bytes() {
            Some(bytes) if !packed && size <= COPIED_UP_TO => reply.now(0, Bytes(bytes[offset..end].into())),
            Some(_) if !packed && tensor.memory.is_immutable() => reply.now(0, View(Exposed(tensor.memory), offset..end)),
            on_host => copy_or_wait(reply, on_host.map(|_| size), move || {
                let mut block = tensor.host_bytes(offset..end)?.into_block()?;
                if packed {
                    packing::flip_order(ty.element(), &mut block);
                }
                Ok(View::of_block(block))
            }),
        }
    }

    fn buffer_copy<'a>(reply: Reply<'a>, tensor: Tensor, place: Place, shared: Option<u32>) {
        let plain = place.client.has_host_memory() && shared.is_none() && tensor.memory.bytes().is_some();
        let on_hosts = place.client.has_host_memory() && tensor.memory.bytes().is_some();
        let size = if tensor.copies_as_view(place) { Some(0) } else if plain { Some(tensor.ty.byte_size()) } else { on_hosts.then_some(usize::MAX) };
        copy_or_wait(reply, size, move || copy(&tensor, place, shared))
    }

    fn buffer_deallocate<'a>(buffer: &'a Buffer) {
        Plain(buffer.deallocate())
    }

    fn buffer_live<'a>(buffer: &'a Buffer) {
        Plain(buffer.with_live(|_, _| ()).is_ok())
    }

    /// The result types of an op.
    fn infer<'a>(op: Op, operands: Vec<TensorType>, element: Option<ElementType>) {
        exla_graph::infer(&op, &operands.iter().collect::<Vec<_>>(), element)?.into_vec()
    }

    /// Runs one op. `shape` is what the caller expects of the first result, and `place` where to
    /// run it. Either may be `nil`.
    fn eager<'a>(reply: Reply<'a>, op: Op, operands: Term<'a>, element: Option<ElementType>, shape: Option<Dims>, place: Option<Place>) {
        let mut given = SmallVec::<[Operand<'_>; 4]>::new();
        each(operands, |operand| decode(operand).map(|operand| given.push(operand)))?;
        let Some((place, committed)) = place.map(|place| (place, true)).or_else(|| preferred_place(given.iter().filter_map(Operand::placement))) else {
            refuse!("an op needs a buffer or a device");
        };
        let mut tensors = Operands::new();
        for operand in &given {
            tensors.push(operand.tensor(place)?);
        }
        let mut call = EagerOp::new(op, tensors, element, place, committed)?;
        if let Some(shape) = shape.filter(|shape| shape[..] != *call.results[0].dims()) {
            refuse!("the result is {}, but shape {shape:?} was expected: a tensor does not match its buffer", call.results[0]);
        }
        if call.is_short() {
            reply.now(call.work, call.run()?)
        } else {
            reply.later(if call.needs_program() { &RUN } else { &COMPUTE }, move || call.run())
        }
    }
}
