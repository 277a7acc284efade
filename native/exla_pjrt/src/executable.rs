//! Compiling programs, and running them.

use std::ptr::null_mut;

use exla_graph::TensorType;

use crate::api::slice;
use crate::compile_options::program;
use crate::element::type_from_pjrt;
use crate::{Buffer, Client, CompileOptions, Device, Error, Event, Result, sys};

/// A compiled program, loaded on a client.
pub struct Executable {
    loaded: *mut sys::PJRT_LoadedExecutable,
    program: *mut sys::PJRT_Executable,
    results: Vec<TensorType>,
    partitions: usize,
    client: Client,
}

/// A run that one device has been given. If it fails, so does waiting for any of its results.
pub struct Launch {
    pub results: Vec<Buffer>,
    pub end: Event,
}

impl Launch {
    /// Waits for the results.
    pub fn finish(self) -> Result<Vec<Buffer>> {
        self.end.wait()?;
        self.results.iter().for_each(Buffer::mark_ready);
        Ok(self.results)
    }
}

// SAFETY: PJRT executables are thread-safe.
unsafe impl Send for Executable {}
// SAFETY: as above.
unsafe impl Sync for Executable {}

impl Client {
    /// Compiles StableHLO text. XLA recurses on nested regions, so give the thread a large stack.
    pub fn compile(&self, stablehlo: &str, options: &CompileOptions) -> Result<Executable> {
        if options.partitions > self.device_count() {
            return Err(Error::NoSuchDevice {
                id: options.partitions - 1,
                count: self.device_count(),
            });
        }
        let (encoded, mut program) = (options.encode(self.plugin()), program(stablehlo));
        // SAFETY: the program and options outlive the call, which only reads them.
        unsafe {
            let args = call!(
                self.api(),
                PJRT_Client_Compile,
                PJRT_Client_Compile_Args {
                    client: self.raw(),
                    program: program.as_mut_ptr(),
                    compile_options: encoded.as_ptr().cast(),
                    compile_options_size: encoded.len(),
                }
            )?;
            Executable::from_raw(self.clone(), args.executable)
        }
    }

    /// Loads the output of [`Executable::serialize`].
    ///
    /// # Safety
    /// The bytes hold machine code. They must be intact, and from the same plugin and hardware.
    pub unsafe fn deserialize(&self, bytes: &[u8]) -> Result<Executable> {
        // SAFETY: the caller vouches for the bytes, which outlive the call.
        unsafe {
            let args = call!(
                self.api(),
                PJRT_Executable_DeserializeAndLoad,
                PJRT_Executable_DeserializeAndLoad_Args {
                    client: self.raw(),
                    serialized_executable: bytes.as_ptr().cast(),
                    serialized_executable_size: bytes.len(),
                }
            )?;
            Executable::from_raw(self.clone(), args.loaded_executable)
        }
    }
}

impl Executable {
    /// # Safety
    /// `loaded` must be an owned executable of `client`.
    unsafe fn from_raw(client: Client, loaded: *mut sys::PJRT_LoadedExecutable) -> Result<Self> {
        let api = client.api();
        let mut this =
            Self { loaded, program: null_mut(), results: Vec::new(), partitions: 1, client };
        // SAFETY: `this` owns both handles, and they own the arrays that are read here.
        unsafe {
            let sys::PJRT_LoadedExecutable_GetExecutable_Args { executable, .. } = call!(
                api,
                PJRT_LoadedExecutable_GetExecutable,
                PJRT_LoadedExecutable_GetExecutable_Args { loaded_executable: loaded }
            )?;
            this.program = executable;
            this.partitions = call!(
                api,
                PJRT_Executable_NumPartitions,
                PJRT_Executable_NumPartitions_Args { executable }
            )?
            .num_partitions;
            let elements = call!(
                api,
                PJRT_Executable_OutputElementTypes,
                PJRT_Executable_OutputElementTypes_Args { executable }
            )?;
            let shapes = call!(
                api,
                PJRT_Executable_OutputDimensions,
                PJRT_Executable_OutputDimensions_Args { executable }
            )?;
            let mut dims = shapes.dims;
            let ranks = slice(shapes.dim_sizes, shapes.num_outputs);
            for (&element, &rank) in
                slice(elements.output_types, elements.num_output_types).iter().zip(ranks)
            {
                this.results.push(type_from_pjrt(element, slice(dims, rank))?);
                dims = dims.wrapping_add(rank);
            }
        }
        Ok(this)
    }

    pub fn client(&self) -> &Client {
        &self.client
    }

    /// The types of the results, as each device holds them.
    pub fn result_types(&self) -> &[TensorType] {
        &self.results
    }

    /// The bytes that a run allocates on each device, for its results and its scratch space.
    pub fn memory_needed(&self) -> Result<usize> {
        // SAFETY: the executable is live.
        let stats = unsafe {
            call!(
                self.client.api(),
                PJRT_Executable_GetCompiledMemoryStats,
                PJRT_Executable_GetCompiledMemoryStats_Args { executable: self.program }
            )
        }?;
        Ok(stats.output_size_in_bytes.saturating_add(stats.temp_size_in_bytes) as usize)
    }

    /// Runs the program on one device and waits for it. No argument is donated.
    ///
    /// The plugin compares only the arguments' sizes with the program's parameters.
    pub fn run(&self, device: &Device, arguments: &[&Buffer]) -> Result<Vec<Buffer>> {
        // SAFETY: nothing is donated.
        unsafe { self.run_donating(device, arguments, &[]) }
    }

    /// Like [`Self::run`], but the program may reuse the arguments at the `donated` positions.
    ///
    /// # Safety
    /// Nothing may use the address of a donated buffer afterwards, except through a result.
    pub unsafe fn run_donating(
        &self,
        device: &Device,
        arguments: &[&Buffer],
        donated: &[usize],
    ) -> Result<Vec<Buffer>> {
        // SAFETY: the caller's promise, and the arguments are borrowed until the run has ended.
        unsafe { self.enqueue(device, arguments, donated) }?.finish()
    }

    /// Like [`Self::run_donating`], but it returns once the device has been given the work.
    ///
    /// # Safety
    /// Besides, the memory behind an argument that is a view must last until the run has ended.
    pub unsafe fn enqueue(
        &self,
        device: &Device,
        arguments: &[&Buffer],
        donated: &[usize],
    ) -> Result<Launch> {
        Ok(self.execute(std::slice::from_ref(device), &[arguments], donated)?.remove(0))
    }

    /// Runs a partitioned program, with one list of arguments and of results for each device.
    pub fn run_sharded(&self, arguments: &[&[&Buffer]]) -> Result<Vec<Vec<Buffer>>> {
        let devices = (0..arguments.len()).map(|id| self.client.device(id));
        let launches = self.execute(&devices.collect::<Result<Vec<_>>>()?, arguments, &[])?;
        // Every device is awaited, also after a failure, since it may still read the arguments.
        let outcomes: Vec<_> = launches.into_iter().map(Launch::finish).collect();
        outcomes.into_iter().collect()
    }

    fn execute(
        &self,
        devices: &[Device],
        arguments: &[&[&Buffer]],
        donated: &[usize],
    ) -> Result<Vec<Launch>> {
        if devices.len() != self.partitions {
            return Err(Error::PartitionCount { expected: self.partitions, actual: devices.len() });
        }
        let (argument_count, result_count) = (arguments[0].len(), self.results.len());
        let mut inputs = Vec::with_capacity(devices.len() * argument_count);
        for (device, list) in devices.iter().zip(arguments) {
            if list.len() != argument_count {
                return Err(Error::UnevenArguments);
            }
            if device.client() != &self.client
                || list.iter().any(|buffer| buffer.device() != device)
            {
                return Err(Error::ForeignArgument);
            }
            inputs.extend(list.iter().map(|buffer| buffer.raw()));
        }

        let mut outputs = vec![null_mut::<sys::PJRT_Buffer>(); devices.len() * result_count];
        let (first_input, first_output) = (inputs.as_ptr(), outputs.as_mut_ptr());
        let rows = 0..devices.len();
        let input_rows: Vec<_> =
            rows.clone().map(|i| first_input.wrapping_add(i * argument_count)).collect();
        let output_rows: Vec<_> =
            rows.map(|i| first_output.wrapping_add(i * result_count)).collect();
        let mut events = vec![null_mut(); devices.len()];
        let mut keep = vec![true; argument_count];
        donated.iter().for_each(|&position| keep[position] = false);
        let kept: Vec<i64> = (0..argument_count).filter(|&i| keep[i]).map(|i| i as i64).collect();
        let mut options = padded!(PJRT_ExecuteOptions {
            non_donatable_input_indices: kept.as_ptr(),
            num_non_donatable_input_indices: kept.len(),
        });

        let api = self.client.api();
        // SAFETY: each array has the length that the call expects, and all outlive the call.
        unsafe {
            call!(
                api,
                PJRT_LoadedExecutable_Execute,
                PJRT_LoadedExecutable_Execute_Args {
                    executable: self.loaded,
                    options: options.as_mut_ptr(),
                    argument_lists: input_rows.as_ptr(),
                    num_devices: devices.len(),
                    num_args: argument_count,
                    output_lists: output_rows.as_ptr(),
                    device_complete_events: events.as_mut_ptr(),
                    execute_device: if self.partitions == 1 {
                        devices[0].raw()
                    } else {
                        null_mut()
                    },
                }
            )?;
            let mut raw = outputs.into_iter();
            let launches = devices.iter().zip(events).map(|(device, end)| {
                let typed = self.results.iter().zip(raw.by_ref());
                let results =
                    typed.map(|(ty, raw)| Buffer::from_raw(device.clone(), raw, ty.clone()));
                Launch { results: results.collect(), end: Event::from_raw(api, end) }
            });
            Ok(launches.collect())
        }
    }

    /// The compiled code, for [`Client::deserialize`]. It is not stable between plugin versions,
    /// and the CPU plugin gives it whole only for an executable that it compiled itself.
    pub fn serialize(&self) -> Result<Vec<u8>> {
        // SAFETY: the bytes are copied before their owner is deleted.
        unsafe {
            let args = call!(
                self.client.api(),
                PJRT_Executable_Serialize,
                PJRT_Executable_Serialize_Args { executable: self.program }
            )?;
            let bytes =
                slice(args.serialized_bytes.cast::<u8>(), args.serialized_bytes_size).to_vec();
            if let Some(delete) = args.serialized_executable_deleter {
                delete(args.serialized_executable);
            }
            Ok(bytes)
        }
    }
}

impl Drop for Executable {
    fn drop(&mut self) {
        let api = self.client.api();
        // SAFETY: we own both handles, and PJRT accepts a null one.
        unsafe {
            let _ = call!(
                api,
                PJRT_Executable_Destroy,
                PJRT_Executable_Destroy_Args { executable: self.program }
            );
            let _ = call!(
                api,
                PJRT_LoadedExecutable_Destroy,
                PJRT_LoadedExecutable_Destroy_Args { executable: self.loaded }
            );
        }
    }
}
