//! Programs that XLA has compiled.

use std::sync::{Arc, OnceLock};

use exla_graph::rewrite::Log;
use exla_graph::{KERNEL_TARGET, TensorType};
use exla_pjrt::{Buffer, CompileOptions, Device, Executable, Launch, probe};

use super::callback::Run;
use super::source::{Aliasing, Source, Stage};
use crate::device::{Claim, Client, Copies, Place, Platform, TUNING, Ticket};
use crate::error::{Error, Result, refuse};
use crate::memory::{Memory, Tensor};
use crate::queues::reap;
use crate::sharing::state;

pub struct XlaProgram {
    client: &'static Client,
    source: Arc<Source>,
    executable: Arc<Executable>,
    /// What to store in place of what XLA would serialize. That is the code that it was loaded from,
    /// since XLA leaves the machine code out of a loaded executable. For code that could not be
    /// autotuned it is empty, so that whoever loads the program compiles it afresh.
    stored_code: Option<Vec<u8>>,
    copies: OnceLock<Arc<Copies>>,
}

/// The PJRT client to compile for.
fn home(source: &Source, client: &Client) -> Result<exla_pjrt::Client> {
    let xla = client.xla()?;
    match client.is_host() {
        true if source.short => xla.lanes.quick().cloned(),
        true if source.ordered => xla.lanes.pool.first(),
        _ => Ok(xla.main.clone()),
    }
}

impl XlaProgram {
    pub fn compile(client: &'static Client, source: Arc<Source>, log: &mut Log) -> Result<Self> {
        let (home, plugin) = (home(&source, client)?, &client.config.plugin);
        source.check_room(Stage::Compiling)?;
        let text =
            source.text_to_compile(client.is_host() && home.plugin().takes_handlers(), log)?;
        if home.plugin().is_for_gpus() && text.contains(&format!("\"{KERNEL_TARGET}\"")) {
            refuse!(
                "the program needs linear algebra that only the host has. For a GPU, compile it \
                 from Nx.LinAlg with that client"
            );
        }
        // A dump from the host may have a `map` that makes a GPU's compiler abort.
        let risky = home.plugin().is_for_gpus() && text.contains("\"stablehlo.map\"");
        if (source.foreign || risky)
            && let Some(code) = probe::compile(&plugin.probe, &plugin.path, &text)?
            // SAFETY: the same plugin has just compiled it, on this machine.
            && let Ok(program) = unsafe { Self::load(client, source.clone(), &code) }
        {
            return Ok(program);
        }
        let options = CompileOptions { partitions: source.partitions, ..CompileOptions::default() };
        let permit = (client.config.platform == Platform::Cuda).then(|| TUNING.permit());
        let (options, stored_code) = match permit {
            Some(None) => {
                log.record("no_autotuning");
                (options.without_autotuning(), Some(Vec::new()))
            }
            _ => (options, None),
        };
        let executable = home.compile(&text, &options)?.into();
        drop(text);
        Ok(Self { client, source, executable, stored_code, copies: OnceLock::new() })
    }

    /// # Safety
    /// `code` must be `source` as a client of the same identity compiled and serialized it.
    pub unsafe fn load(client: &'static Client, source: Arc<Source>, code: &[u8]) -> Result<Self> {
        // SAFETY: the caller's promise.
        let executable = unsafe { home(&source, client)?.deserialize(code) }?.into();
        let stored_code = Some(code.into());
        Ok(Self { client, source, executable, stored_code, copies: OnceLock::new() })
    }

    pub fn serialize(&self) -> Result<Vec<u8>> {
        Ok(self.stored_code.clone().map_or_else(|| self.executable.serialize(), Ok)?)
    }

    pub fn result_types(&self) -> &[TensorType] {
        self.executable.result_types()
    }

    /// The bytes of a run's results and scratch space, or zero if the plugin does not say.
    pub fn memory_needed(&self) -> usize {
        self.executable.memory_needed().unwrap_or(0)
    }

    fn loaded_on(&self, lane: &exla_pjrt::Client) -> Result<Arc<Executable>> {
        if self.executable.client() == lane {
            return Ok(self.executable.clone());
        }
        let pool = &self.client.xla()?.lanes.pool;
        let mut copies = self.copies.get_or_init(|| pool.new_copies()).lock();
        if let Some(copy) = copies.iter().find(|copy| copy.client() == lane) {
            return Ok(copy.clone());
        }
        self.source.check_room(Stage::Compiling)?;
        // SAFETY: the code comes straight from the same plugin.
        copies.push(unsafe { lane.deserialize(&self.serialize()?) }?.into());
        Ok(copies[copies.len() - 1].clone())
    }

    /// Whether a run on these is known to be short.
    pub fn is_short(&self, arguments: &[Tensor]) -> bool {
        let viewable =
            |tensor: &Tensor| tensor.memory.bytes().is_some() && !tensor.ty.element().is_packed();
        self.source.short && self.client.is_host() && arguments.iter().all(viewable)
    }

    /// Runs on checked arguments. An ordered program needs a `run`. On an accelerator, the results
    /// may be returned before they are computed.
    pub fn run(
        &self,
        place: Place,
        arguments: Vec<Tensor>,
        aliasing: Aliasing,
        run: Option<&Run>,
    ) -> Result<Vec<Tensor>> {
        let (on_host, aliases) = (self.client.is_host(), &self.source.aliases);
        let xla = self.client.xla()?;
        let claim = match (on_host, self.source.ordered) {
            (false, calls_back) => Some(Claim::Accelerator { calls_back }),
            (true, true) => Some(Claim::Lane),
            (true, false) => (!self.source.short).then_some(Claim::HostDevice(place.device)),
        };
        let is_abandoned = || run.is_some_and(Run::is_abandoned);
        let seat = claim.map(|claim| xla.lanes.seat(claim, is_abandoned)).transpose()?;
        let lane = seat.as_ref().and_then(|seat| seat.lane.as_ref());
        let copy = lane.map(|lane| self.loaded_on(lane)).transpose()?;
        let executable = copy.as_ref().unwrap_or(&self.executable);
        let on_main = *executable.client() == xla.main;
        let device = executable.client().device(if on_main { place.device } else { 0 })?;
        run.inspect(|run| run.note_start());
        let run_id = run.filter(|_| self.source.ordered).map(|run| run.id);

        let may_overwrite = |tensor: &Tensor| match tensor.memory.device_buffer() {
            _ if tensor.ty.element().is_packed() || tensor.ty.count() == 0 => false,
            _ if aliasing == Aliasing::Fill => on_host,
            buffer => {
                let here = on_host == buffer.is_none()
                    && (on_host || (tensor.place == place && !tensor.is_device_view()));
                here && tensor.memory.is_private() && Arc::strong_count(&tensor.memory) == 1
            }
        };
        let donated: Vec<_> = aliases
            .iter()
            .map(|alias| alias.0)
            .filter(|&index| may_overwrite(&arguments[index]))
            .collect();
        let mut lends =
            vec![false; if on_host && !donated.is_empty() { arguments.len() } else { 0 }];
        donated.iter().filter(|_| on_host).for_each(|&index| lends[index] = true);

        let mut buffers = Vec::with_capacity(arguments.len() + 1);
        for (index, Tensor { ty, memory, .. }) in arguments.iter().enumerate() {
            buffers.push(match lends.get(index) {
                // SAFETY: the memory is writable, and a result that takes its place holds it below.
                Some(true) => unsafe { device.lend(memory.host_address(), ty) }?.into(),
                _ => memory.as_buffer(ty, &device, on_host)?,
            });
        }
        if let Some(id) = run_id {
            buffers.push(device.buffer_from_slice(&[id], &[])?.into());
        }
        let borrowed: Vec<_> = buffers.iter().map(|buffer| &**buffer).collect();
        let can_block = self.source.ordered && self.client.config.platform == Platform::Cuda;
        let _ban = can_block.then(|| TUNING.ban());
        let ticket = self.may_queue(&arguments).then(|| place.queue().join());
        // Either of those may have waited.
        if is_abandoned() {
            return Err(Error::Abandoned);
        }
        // SAFETY: nothing else refers to a donated argument.
        let outputs = unsafe {
            match ticket {
                Some(ticket) => self.enqueue(ticket, &device, &arguments, &borrowed, &donated),
                None => Ok(executable.run_donating(&device, &borrowed, &donated)?),
            }
        }?;

        let mut sources = vec![None; if aliases.is_empty() { 0 } else { outputs.len() }];
        aliases
            .iter()
            .for_each(|&(parameter, result)| sources[result] = Some(&arguments[parameter]));
        let each = outputs.into_iter().enumerate().map(|(index, output)| {
            let (ty, source) =
                (output.tensor_type().clone(), sources.get(index).copied().flatten());
            match source {
                Some(source) if on_host && output.address()? == source.memory.host_address() => {
                    Ok(Tensor::committed(ty, place, source.memory.clone()))
                }
                Some(slot) if aliasing == Aliasing::Fill => {
                    state::write_slot(slot, &ty, &result(output, &ty, place)?.all_bytes()?)
                        .map(|()| slot.clone())
                }
                _ => result(output, &ty, place),
            }
        });
        each.collect()
    }

    /// Whether nobody could tell that a run goes on after it has returned. Whoever has the address of
    /// an argument could, by writing or freeing it as soon as the call is over.
    fn may_queue(&self, arguments: &[Tensor]) -> bool {
        let stays = |memory: &Memory| memory.device_buffer().is_none() || memory.is_immutable();
        !self.client.is_host()
            && !self.source.ordered
            && !self.result_types().is_empty()
            && arguments.iter().all(|tensor| stays(&tensor.memory))
    }

    /// Gives the device a run on `buffers`, which stand for `arguments`, and does not wait for it.
    ///
    /// # Safety
    /// Nothing else may refer to a donated argument.
    unsafe fn enqueue(
        &self,
        ticket: Ticket,
        device: &Device,
        arguments: &[Tensor],
        buffers: &[&Buffer],
        donated: &[usize],
    ) -> Result<Vec<Buffer>> {
        let views: Vec<_> = arguments.iter().filter(|x| x.is_device_view()).cloned().collect();
        // SAFETY: the caller's promise, and the memory behind the views is held below.
        let launch = unsafe { self.executable.enqueue(device, buffers, donated) }?;
        // A GPU allocates while it is given the work. The caller can retry if it hears of that now.
        if launch.end.has_happened().unwrap_or(true) {
            return Ok(launch.finish()?);
        }
        let (Launch { results, end }, executable) = (launch, self.executable.clone());
        end.then(move || {
            // Freeing either may wait for the thread that this is on.
            let executable = Arc::into_inner(executable);
            if executable.is_some() || !views.is_empty() {
                reap((executable, views));
            }
            drop(ticket);
        });
        Ok(results)
    }

    /// Runs a partitioned program on checked arguments, a list for each device.
    pub fn run_sharded(&self, arguments: &[Vec<Tensor>], run: &Run) -> Result<Vec<Vec<Tensor>>> {
        let places =
            (0..arguments.len()).map(|id| self.client.place(id)).collect::<Result<Vec<_>>>()?;
        let on_device = |(shard, place): (&Vec<Tensor>, &Place)| -> Result<Vec<_>> {
            let device = place.pjrt()?;
            shard
                .iter()
                .map(|tensor| tensor.memory.as_buffer(&tensor.ty, &device, self.client.is_host()))
                .collect()
        };
        let buffers = arguments.iter().zip(&places).map(on_device).collect::<Result<Vec<_>>>()?;
        let borrowed: Vec<Vec<_>> =
            buffers.iter().map(|shard| shard.iter().map(|buffer| &**buffer).collect()).collect();
        let _seat = self.client.xla()?.lanes.seat(Claim::AllDevices, || run.is_abandoned())?;
        places.iter().for_each(|place| place.queue().drain());
        run.note_start();
        // If one part failed to allocate, the others would wait for it until XLA ends the process.
        if self.client.is_host() {
            exla_kernels::check_room(
                self.executable.memory_needed()?.saturating_mul(places.len()),
            )?;
        }
        let outputs =
            self.executable.run_sharded(&borrowed.iter().map(Vec::as_slice).collect::<Vec<_>>())?;
        let types = self.executable.result_types();
        let each = outputs.into_iter().zip(places);
        each.map(|(shard, place)| {
            shard.into_iter().zip(types).map(|(output, ty)| result(output, ty, place)).collect()
        })
        .collect()
    }
}

fn result(output: Buffer, ty: &TensorType, place: Place) -> Result<Tensor> {
    Ok(Tensor::committed(ty.clone(), place, Memory::plugin(output, place)?))
}
