//! The application's side of the driver: the calls that a program makes beside Moorage.

use std::ffi::c_void;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use libloading::os::unix::{Library, RTLD_LAZY};
use moorage::backend::gpu::Gpu;
use moorage::memory::Vendor;
use moorage::{Address, Stream};

use crate::machine::Skipped;

/// A stall ends by itself, so that a call which wrongly waits for it fails its check and does not hang.
const LONGEST_STALL: Duration = Duration::from_secs(10);
const NON_BLOCKING: u32 = 1;
/// The capture mode that forbids the most.
const GLOBAL: u32 = 0;

/// `call!(driver, cuName | hipName(arguments))`, whose types make the signature.
macro_rules! call {
    (@any $argument:expr) => { _ };
    ($driver:expr, $cuda:ident $(| $hip:ident)? ($($argument:expr),*)) => {{
        let names = [stringify!($cuda) $(, stringify!($hip))?];
        let name = if $driver.is_cuda() { names[0] } else { names[names.len() - 1] };
        let function: unsafe extern "C" fn($(call!(@any $argument)),*) -> u32 =
            *$driver.library.get(name).map_err(|_| Skipped(format!("the driver lacks {name}")))?;
        let _current = $driver.gpu.make_current()?;
        let status = function($($argument),*);
        ensure!(status == 0, "{name} gave {status}");
    }};
}

/// What NCCL asks about the handle of a page.
pub(crate) struct PageHandle {
    /// Its handle types, as bits.
    pub(crate) types: u32,
    /// The granularity that the driver recommends for such memory.
    pub(crate) recommended: usize,
}

pub(crate) struct Driver {
    gpu: Gpu,
    library: Library,
}

impl Driver {
    /// The library that Moorage has loaded for `gpu`.
    pub(crate) fn of(gpu: &Gpu) -> Result<Self> {
        let files: &[&str] = match gpu.vendor() {
            Vendor::Cuda => &["libcuda.so.1", "libcuda.so"],
            _ => &["libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so.5", "libamdhip64.so"],
        };
        // SAFETY: with this flag nothing is loaded, so no initialiser runs.
        let loaded =
            |file| unsafe { Library::open(Some(file), RTLD_LAZY | libc::RTLD_NOLOAD) }.ok();
        let library = files.iter().copied().find_map(loaded).context("no driver is loaded")?;
        Ok(Self { gpu: gpu.clone(), library })
    }

    pub(crate) fn is_cuda(&self) -> bool {
        self.gpu.vendor() == Vendor::Cuda
    }

    /// Whether the driver says when a graph is gone, as HIP does only from 6.3.
    pub(crate) fn reports_graphs(&self) -> Result<bool> {
        let mut version = 0i32;
        // SAFETY: the pointer is to a local.
        unsafe { call!(self, cuDriverGetVersion | hipRuntimeGetVersion(&raw mut version)) };
        Ok(self.is_cuda() || version >= 60_300_000)
    }

    pub(crate) fn free_memory(&self) -> Result<usize> {
        let (mut free, mut total) = (0usize, 0usize);
        // SAFETY: both pointers are to locals.
        unsafe { call!(self, cuMemGetInfo_v2 | hipMemGetInfo(&raw mut free, &raw mut total)) };
        Ok(free)
    }

    pub(crate) fn handle_at(&self, address: Address) -> Result<PageHandle> {
        const RECOMMENDED: u32 = 1;
        /// `CUmemAllocationProp`.
        #[derive(Default)]
        #[repr(C)]
        struct Properties {
            _sort: u32,
            handle_types: u32,
            _rest: [u64; 3],
        }
        let (mut handle, mut properties, mut recommended) = (0u64, Properties::default(), 0usize);
        // SAFETY: the pointers are to locals, and the handle is released once.
        unsafe {
            call!(self, cuMemRetainAllocationHandle(&raw mut handle, address.0));
            call!(self, cuMemGetAllocationPropertiesFromHandle(&raw mut properties, handle));
            call!(self, cuMemRelease(handle));
            call!(
                self,
                cuMemGetAllocationGranularity(
                    &raw mut recommended,
                    &raw const properties,
                    RECOMMENDED
                )
            );
        }
        Ok(PageHandle { types: properties.handle_types, recommended })
    }

    pub(crate) fn create_stream(&self) -> Result<usize> {
        let mut stream = 0usize;
        // SAFETY: the pointer is to a local.
        unsafe {
            call!(self, cuStreamCreate | hipStreamCreateWithFlags(&raw mut stream, NON_BLOCKING))
        };
        Ok(stream)
    }

    /// A stream of a new green context, which has all of the GPU's processors.
    pub(crate) fn create_green_stream(&self) -> Result<usize> {
        const PROCESSORS: u32 = 1;
        const OWN_DEFAULT_STREAM: u32 = 1;
        let (device, mut resource) = (self.gpu.raw_device(), [0u64; 256]);
        let (mut description, mut green, mut stream) = (0usize, 0usize, 0usize);
        // SAFETY: the pointers are to locals, and the array is larger than a `CUdevResource`.
        unsafe {
            call!(self, cuDeviceGetDevResource(device, &raw mut resource, PROCESSORS));
            call!(self, cuDevResourceGenerateDesc(&raw mut description, &raw mut resource, 1u32));
            call!(self, cuGreenCtxCreate(&raw mut green, description, device, OWN_DEFAULT_STREAM));
            call!(self, cuGreenCtxStreamCreate(&raw mut stream, green, NON_BLOCKING, 0i32));
        }
        Ok(stream)
    }

    /// # Safety
    ///
    /// It came from [`create_stream`](Self::create_stream), and nothing wraps it any more.
    pub(crate) unsafe fn destroy_stream(&self, stream: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { call!(self, cuStreamDestroy_v2 | hipStreamDestroy(stream)) };
        Ok(())
    }

    /// Holds up the stream's later work until the result is dropped.
    pub(crate) fn stall(&self, stream: &Stream) -> Result<Sender<()>> {
        unsafe extern "C" fn wait(gate: *mut c_void) {
            // SAFETY: the driver passes the box below, once.
            let _ =
                unsafe { Box::from_raw(gate.cast::<Receiver<()>>()) }.recv_timeout(LONGEST_STALL);
        }
        let (opener, gate) = mpsc::channel::<()>();
        let (wait, gate) = (wait as unsafe extern "C" fn(_), Box::into_raw(Box::new(gate)));
        // SAFETY: the stream is valid, and the function takes that pointer.
        unsafe { call!(self, cuLaunchHostFunc | hipLaunchHostFunc(stream.raw(), wait, gate)) };
        Ok(opener)
    }

    /// Captures what `work` enqueues. It fails if anything spoils the capture.
    pub(crate) fn capture(
        &self,
        stream: &Stream,
        work: impl FnOnce() -> Result<()>,
    ) -> Result<Graph<'_>> {
        let (mut graph, mut executable) = (0usize, 0usize);
        // SAFETY: the stream is valid.
        unsafe {
            call!(self, cuStreamBeginCapture_v2 | hipStreamBeginCapture(stream.raw(), GLOBAL))
        };
        work()?;
        // SAFETY: the pointers are to locals. An executable does not need its graph.
        unsafe {
            call!(self, cuStreamEndCapture | hipStreamEndCapture(stream.raw(), &raw mut graph));
            call!(
                self,
                cuGraphInstantiateWithFlags
                    | hipGraphInstantiateWithFlags(&raw mut executable, graph, 0u64)
            );
            call!(self, cuGraphDestroy | hipGraphDestroy(graph));
        }
        Ok(Graph { driver: self, executable })
    }
}

/// An executable graph. It lives until it is [destroyed](Self::destroy), or the process ends.
pub(crate) struct Graph<'a> {
    driver: &'a Driver,
    executable: usize,
}

impl Graph<'_> {
    pub(crate) fn launch(&self, stream: &Stream) -> Result<()> {
        // SAFETY: both handles are valid, and Moorage holds the graph's buffers.
        unsafe {
            call!(self.driver, cuGraphLaunch | hipGraphLaunch(self.executable, stream.raw()))
        };
        Ok(())
    }

    pub(crate) fn destroy(self) -> Result<()> {
        // SAFETY: the handle is valid, and is not used again.
        unsafe { call!(self.driver, cuGraphExecDestroy | hipGraphExecDestroy(self.executable)) };
        Ok(())
    }
}
