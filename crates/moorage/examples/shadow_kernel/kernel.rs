//! Building and launching an OpenCL kernel from source, for tests and examples.

use std::error::Error;
use std::ffi::{CString, c_char, c_void};
use std::ptr::{null, null_mut};
use std::sync::LazyLock;

use libloading::Library;
use moorage::backend::opencl::OpenCl;
use moorage::{Address, Stream};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const CL_PROGRAM_BUILD_LOG: u32 = 0x1183;
const CL_KERNEL_EXEC_INFO_SVM_PTRS: u32 = 0x11b6;

pub(crate) static LOADER: LazyLock<Library> = LazyLock::new(|| {
    // SAFETY: the name means the OpenCL loader, which opening a device has loaded already.
    unsafe { Library::new("libOpenCL.so.1") }.expect("the OpenCL loader is installed")
});

/// Calls an OpenCL function, given each argument with its type. Handles are `usize`.
macro_rules! cl {
    ($name:ident($($argument:expr => $type:ty),* $(,)?) -> $result:ty) => {{
        let function = LOADER.get::<unsafe extern "C" fn($($type),*) -> $result>(stringify!($name));
        function.expect("the loader has OpenCL 2.0")($($argument),*)
    }};
    // One that returns a status.
    ($name:ident($($arguments:tt)*)) => {
        match cl!($name($($arguments)*) -> i32) {
            0 => Ok(()),
            status => Err(format!("{} failed with code {status}", stringify!($name))),
        }
    };
    // One that returns a handle, and its status through a last argument.
    (new $name:ident($($argument:expr => $type:ty),* $(,)?)) => {{
        let mut status = 0;
        match cl!($name($($argument => $type,)* &mut status => *mut i32) -> usize) {
            0 => Err(format!("{} failed with code {status}", stringify!($name))),
            handle => Ok(handle),
        }
    }};
}

/// An argument of a kernel.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Argument<'a> {
    /// A `global` pointer, anywhere inside an SVM allocation.
    Pointer(Address),
    /// The bytes of a value, as from `to_ne_bytes`.
    Scalar(&'a [u8]),
}

/// A built kernel. It may be dropped while its launches run.
#[derive(Debug)]
pub(crate) struct Kernel {
    program: usize,
    name: CString,
}

impl Kernel {
    /// Builds the kernel `name` of the OpenCL C in `source`. An error carries the compiler's log.
    pub(crate) fn build(device: &OpenCl, source: &str, name: &str) -> Result<Self> {
        let (source, name) = (CString::new(source)?, CString::new(name)?);
        // SAFETY: the context is live, and the list holds one C string.
        let program = unsafe {
            cl!(new clCreateProgramWithSource(
                device.raw_context() => usize, 1 => u32,
                &source.as_ptr() => *const *const c_char, null() => *const usize,
            ))
        }?;
        let kernel = Self { program, name };
        // SAFETY: the program is live. With no list and no callback, the call builds it for the
        // context's device before it returns.
        let built = unsafe {
            cl!(clBuildProgram(
                program => usize, 0 => u32, null() => *const usize, c"".as_ptr() => *const c_char,
                null() => *const c_void, null_mut() => *mut c_void,
            ))
        };
        match built {
            Ok(()) => Ok(kernel),
            Err(cause) => Err(format!("{cause}\n{}", kernel.build_log(device)?).into()),
        }
    }

    /// Enqueues `items` work-items on `stream`, without waiting for them.
    ///
    /// `reached` holds an address in each other SVM allocation into which the kernel follows
    /// pointers.
    ///
    /// # Safety
    ///
    /// The stream is of the kernel's device, and the arguments suit the kernel. It touches only
    /// memory that stays valid, and that nothing else uses, until it is over.
    pub(crate) unsafe fn launch(
        &self,
        stream: &Stream,
        items: usize,
        arguments: &[Argument],
        reached: &[Address],
    ) -> Result<()> {
        // SAFETY: the caller's promise. Each launch has a kernel object of its own, so it inherits
        // no pointers from the last, and the driver retains that object while it runs.
        unsafe {
            let name = self.name.as_ptr();
            let kernel = cl!(new clCreateKernel(self.program => usize, name => *const c_char))?;
            let launched = enqueue(kernel, stream.raw(), items, arguments, reached);
            cl!(clReleaseKernel(kernel => usize))?;
            launched
        }
    }

    fn build_log(&self, device: &OpenCl) -> Result<String> {
        let read = |log: &mut [u8]| {
            let (mut len, room) = (0, log.len());
            let log = if room == 0 { null_mut() } else { log.as_mut_ptr() };
            // SAFETY: the handles are live, and `log` has that much room.
            let read = unsafe {
                cl!(clGetProgramBuildInfo(
                    self.program => usize, device.raw_device() => usize,
                    CL_PROGRAM_BUILD_LOG => u32, room => usize, log => *mut u8,
                    &mut len => *mut usize,
                ))
            };
            read.map(|()| len)
        };
        let mut log = vec![0; read(&mut [])?];
        read(&mut log)?;
        Ok(String::from_utf8_lossy(&log).trim_end_matches('\0').to_owned())
    }
}

impl Drop for Kernel {
    fn drop(&mut self) {
        // SAFETY: this gives up our one reference; running kernels hold their own.
        let _ = unsafe { cl!(clReleaseProgram(self.program => usize)) };
    }
}

/// # Safety
///
/// As for [`Kernel::launch`], and both handles are live.
unsafe fn enqueue(
    kernel: usize,
    queue: usize,
    items: usize,
    arguments: &[Argument],
    reached: &[Address],
) -> Result<()> {
    // SAFETY: the caller's promise. The driver copies each value and list before it returns, and
    // an `Address` is laid out as a pointer.
    unsafe {
        for (index, argument) in (0..).zip(arguments) {
            match *argument {
                Argument::Pointer(address) => cl!(clSetKernelArgSVMPointer(
                    kernel => usize, index => u32, address.as_ptr() => *const c_void,
                )),
                Argument::Scalar(bytes) => cl!(clSetKernelArg(
                    kernel => usize, index => u32, bytes.len() => usize,
                    bytes.as_ptr() => *const u8,
                )),
            }?;
        }
        if !reached.is_empty() {
            cl!(clSetKernelExecInfo(
                kernel => usize, CL_KERNEL_EXEC_INFO_SVM_PTRS => u32,
                size_of_val(reached) => usize, reached.as_ptr() => *const Address,
            ))?;
        }
        cl!(clEnqueueNDRangeKernel(
            queue => usize, kernel => usize, 1 => u32,
            null() => *const usize, &items => *const usize, null() => *const usize,
            0 => u32, null() => *const usize, null_mut() => *mut usize,
        ))?;
        Ok(cl!(clFlush(queue => usize))?)
    }
}
