//! The application's side of the driver: what a program does beside Moorage.

use std::ffi::{CStr, c_char};
use std::sync::mpsc::{self, Receiver, Sender};

use libloading::Library;
use moorage::backend::cuda::Cuda;
use moorage::backend::gpu::Gpu;
use moorage::backend::hip::Hip;
use moorage::memory::{Chunk, Span};
use moorage::{Address, Kind};
use moorage_doubles::Double;

pub(crate) const OUT_OF_MEMORY: u32 = 2;
pub(crate) const DEINITIALIZED: u32 = 4;
pub(crate) const ILLEGAL_ADDRESS: u32 = 700;

/// The status of `raw!(rig, cuName | hipName(arguments))`, whose types make the signature.
macro_rules! raw {
    (@any $argument:expr) => { _ };
    ($rig:expr, $cuda:ident $(| $hip:ident)? ($($argument:expr),*)) => {{
        let names = [stringify!($cuda) $(, stringify!($hip))?];
        let name = if $rig.is_cuda() { names[0] } else { names[names.len() - 1] };
        let function: extern "C" fn($($crate::rig::raw!(@any $argument)),*) -> u32 =
            $rig.function(name);
        function($($argument),*)
    }};
}
pub(crate) use raw;

/// As [`raw`], for a call that must succeed.
macro_rules! ok {
    ($($call:tt)*) => { assert_eq!($crate::rig::raw!($($call)*), 0, "{}", stringify!($($call)*)) };
}
pub(crate) use ok;

pub(crate) fn open(double: Double, ordinal: u32) -> moorage::Result<Gpu> {
    if double == Double::Cuda { Cuda::open(ordinal) } else { Hip::open(ordinal) }
}

pub(crate) struct Rig {
    pub(crate) double: Double,
    /// GPU 0, and then GPU 1.
    pub(crate) gpu: Gpu,
    pub(crate) other: Gpu,
    library: Library,
}

impl Rig {
    pub(crate) fn new(double: Double) -> Self {
        let [gpu, other] = [0, 1].map(|ordinal| open(double, ordinal).unwrap());
        // SAFETY: it is the double, which is loaded by now.
        let library = unsafe { Library::new(double.files()[0]) }.unwrap();
        Self { double, gpu, other, library }
    }

    /// Checks that `body` leaves nothing behind, unless it shuts the driver down.
    pub(crate) fn run(double: Double, body: impl FnOnce(&Self)) {
        let rig = Self::new(double);
        body(&rig);
        if rig.gpu.trim().and(rig.other.trim()) != Err(moorage::Error::ShutDown) {
            assert_eq!(rig.live(), 0, "objects are left in the driver");
        }
    }

    pub(crate) fn is_cuda(&self) -> bool {
        self.double == Double::Cuda
    }

    pub(crate) fn function<F: Copy>(&self, name: &str) -> F {
        // SAFETY: each caller spells out the function's signature.
        *unsafe { self.library.get(name) }.unwrap()
    }

    /// How many calls so far had `part` in their names.
    pub(crate) fn calls(&self, part: &CStr) -> usize {
        self.function::<extern "C" fn(*const c_char) -> usize>("moorage_double_calls")(
            part.as_ptr(),
        )
    }

    /// Lets `skip` calls with `part` in their names pass, then answers one with `status`.
    pub(crate) fn fail(&self, part: &CStr, skip: usize, status: u32) {
        let fail: extern "C" fn(*const c_char, usize, u32) = self.function("moorage_double_fail");
        fail(part.as_ptr(), skip, status);
    }

    /// As [`fail`](Self::fail), beside the failures that are still to come and not in their place.
    pub(crate) fn fail_too(&self, part: &CStr, skip: usize, status: u32) {
        let fail: extern "C" fn(*const c_char, usize, u32) =
            self.function("moorage_double_fail_too");
        fail(part.as_ptr(), skip, status);
    }

    /// How often the driver records one event of a borrowed stream: HIP does so again on a relay.
    pub(crate) fn records_when_borrowed(&self) -> usize {
        if self.is_cuda() { 1 } else { 2 }
    }

    pub(crate) fn live(&self) -> usize {
        self.function::<extern "C" fn() -> usize>("moorage_double_live")()
    }

    /// This thread's context or device.
    pub(crate) fn current(&self) -> usize {
        let (mut context, mut device) = (0usize, 0i32);
        match self.is_cuda() {
            true => ok!(self, cuCtxGetCurrent(&raw mut context)),
            false => ok!(self, hipGetDevice(&raw mut device)),
        }
        context + device as usize
    }

    fn set_current(&self, current: usize) {
        match self.is_cuda() {
            true => ok!(self, cuCtxSetCurrent(current)),
            false => ok!(self, hipSetDevice(current as i32)),
        }
    }

    /// Makes a GPU current only meanwhile, so that Moorage cannot lean on it.
    pub(crate) fn with<T>(&self, gpu: &Gpu, work: impl FnOnce() -> T) -> T {
        let before = self.current();
        self.set_current(gpu.raw_context().unwrap_or(gpu.raw_device() as usize));
        let result = work();
        self.set_current(before);
        result
    }

    pub(crate) fn used(&self, gpu: &Gpu) -> usize {
        let (mut free, mut total) = (0usize, 0usize);
        self.with(gpu, || {
            ok!(self, cuMemGetInfo_v2 | hipMemGetInfo(&raw mut free, &raw mut total))
        });
        total - free
    }

    pub(crate) fn chunk(&self, kind: Kind, size: usize) -> Chunk {
        Chunk::new(self.gpu.source(kind).unwrap(), size, 256).unwrap()
    }

    pub(crate) fn create_stream(&self, gpu: &Gpu, blocking: bool) -> usize {
        let (mut stream, flags) = (0usize, u32::from(!blocking));
        self.with(gpu, || {
            ok!(self, cuStreamCreate | hipStreamCreateWithFlags(&raw mut stream, flags))
        });
        stream
    }

    pub(crate) fn destroy_stream(&self, stream: usize) {
        ok!(self, cuStreamDestroy_v2 | hipStreamDestroy(stream));
    }

    pub(crate) fn synchronize(&self, stream: usize) {
        self.with(&self.gpu, || ok!(self, cuStreamSynchronize | hipStreamSynchronize(stream)));
    }

    pub(crate) fn try_fill(&self, stream: usize, at: Address, len: usize, value: u8) -> u32 {
        self.with(&self.gpu, || match self.is_cuda() {
            true => raw!(self, cuMemsetD8Async(at.0, value, len, stream)),
            false => raw!(self, hipMemsetAsync(at.0, i32::from(value), len, stream)),
        })
    }

    #[track_caller]
    pub(crate) fn fill(&self, stream: usize, span: Span, value: u8) {
        assert_eq!(self.try_fill(stream, span.address, span.len, value), 0);
    }

    /// A copy with `gpu` current.
    fn try_copy(&self, gpu: &Gpu, stream: usize, to: Address, from: Address, len: usize) -> u32 {
        self.with(gpu, || match self.is_cuda() {
            true => raw!(self, cuMemcpyAsync(to.0, from.0, len, stream)),
            false => raw!(self, hipMemcpyAsync(to.0, from.0, len, 4u32, stream)),
        })
    }

    #[track_caller]
    pub(crate) fn copy(&self, stream: usize, to: Address, from: Address, len: usize) {
        assert_eq!(self.try_copy(&self.gpu, stream, to, from, len), 0);
    }

    /// The one value that all these bytes hold, once the legacy stream of a GPU that may read them
    /// is idle.
    #[track_caller]
    pub(crate) fn value(&self, at: Address, len: usize) -> u8 {
        let mut bytes = vec![0u8; len];
        let to = Address::of(bytes.as_mut_ptr());
        let is_read = |gpu| self.try_copy(gpu, 0, to, at, len) == 0;
        assert!(is_read(&self.gpu) || is_read(&self.other), "neither GPU can read them");
        assert!(bytes[1..] == bytes[..len - 1], "the bytes differ");
        bytes[0]
    }

    #[track_caller]
    pub(crate) fn assert_usable(&self, at: Address, len: usize) {
        assert_eq!(self.try_fill(0, at, len, 0x3C), 0);
        assert_eq!(self.value(at, len), 0x3C);
    }

    /// Holds up the stream's later work until the result is dropped.
    pub(crate) fn stall(&self, stream: usize) -> Sender<()> {
        extern "C" fn wait(gate: Box<Receiver<()>>) {
            let _ = gate.recv();
        }
        let (opener, gate) = mpsc::channel();
        let wait: extern "C" fn(_) = wait;
        self.with(&self.gpu, || {
            ok!(self, cuLaunchHostFunc | hipLaunchHostFunc(stream, wait, Box::new(gate)));
        });
        opener
    }

    /// A new event after the stream's work, for the caller to destroy.
    pub(crate) fn record(&self, stream: usize) -> usize {
        // An event must be of its stream's GPU.
        let record_on = |gpu| {
            let mut event = 0usize;
            self.with(gpu, || {
                ok!(self, cuEventCreate | hipEventCreateWithFlags(&raw mut event, 2u32));
                if raw!(self, cuEventRecord | hipEventRecord(event, stream)) == 0 {
                    return Some(event);
                }
                ok!(self, cuEventDestroy_v2 | hipEventDestroy(event));
                None
            })
        };
        record_on(&self.gpu).or_else(|| record_on(&self.other)).expect("the stream takes an event")
    }

    pub(crate) fn try_link(&self, from: usize, to: usize) -> u32 {
        let event = self.record(from);
        let status = raw!(self, cuStreamWaitEvent | hipStreamWaitEvent(to, event, 0u32));
        ok!(self, cuEventDestroy_v2 | hipEventDestroy(event));
        status
    }

    /// Makes `to` wait for the work of `from`. That is how a capture forks and joins.
    #[track_caller]
    pub(crate) fn link(&self, from: usize, to: usize) {
        assert_eq!(self.try_link(from, to), 0);
    }

    /// In the global mode, which forbids the most.
    pub(crate) fn begin_capture(&self, stream: usize) {
        ok!(self, cuStreamBeginCapture_v2 | hipStreamBeginCapture(stream, 0u32));
    }

    /// An executable of the captured graph, or the status of a capture that was spoiled.
    pub(crate) fn end_capture(&self, stream: usize) -> Result<Executable<'_>, u32> {
        let (mut graph, mut handle) = (0usize, 0usize);
        match raw!(self, cuStreamEndCapture | hipStreamEndCapture(stream, &raw mut graph)) {
            0 => {}
            status => return Err(status),
        }
        ok!(
            self,
            cuGraphInstantiateWithFlags
                | hipGraphInstantiateWithFlags(&raw mut handle, graph, 0u64)
        );
        ok!(self, cuGraphDestroy | hipGraphDestroy(graph));
        Ok(Executable { rig: self, handle })
    }
}

pub(crate) struct Executable<'a> {
    rig: &'a Rig,
    handle: usize,
}

impl Executable<'_> {
    pub(crate) fn launch(&self, stream: usize) {
        ok!(self.rig, cuGraphLaunch | hipGraphLaunch(self.handle, stream));
    }
}

impl Drop for Executable<'_> {
    fn drop(&mut self) {
        ok!(self.rig, cuGraphExecDestroy | hipGraphExecDestroy(self.handle));
    }
}
