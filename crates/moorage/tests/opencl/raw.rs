//! OpenCL objects made behind Moorage's back, as a user would make them.

use std::ffi::c_void;
use std::ptr::{null, null_mut};

use moorage::Stream;
use moorage::backend::opencl::OpenCl;

use crate::kernel::LOADER;

pub(crate) const IN_ORDER: u64 = 0;
pub(crate) const OUT_OF_ORDER: u64 = 1;
const CL_QUEUE_PROPERTIES: u64 = 0x1093;

/// A user event that holds a stream's later work back until it is dropped.
pub(crate) struct Gate(usize);

impl Gate {
    pub(crate) fn hold(device: &OpenCl, stream: &Stream) -> Self {
        // SAFETY: the context and the queue are live, and the list holds one event.
        unsafe {
            let event = cl!(new clCreateUserEvent(device.raw_context() => usize)).unwrap();
            cl!(clEnqueueBarrierWithWaitList(
                stream.raw() => usize, 1 => u32, &event => *const usize, null_mut() => *mut usize,
            ))
            .unwrap();
            Self(event)
        }
    }
}

impl Drop for Gate {
    fn drop(&mut self) {
        // SAFETY: we hold a reference to the event, and complete it once.
        unsafe {
            cl!(clSetUserEventStatus(self.0 => usize, 0 => i32)).unwrap();
            cl!(clReleaseEvent(self.0 => usize)).unwrap();
        }
    }
}

/// One reference to a command queue.
pub(crate) struct UserQueue(pub(crate) usize);

impl UserQueue {
    pub(crate) fn new(device: &OpenCl, properties: u64) -> Self {
        Self::create(device.raw_context(), device, properties)
    }

    pub(crate) fn in_a_new_context(device: &OpenCl) -> Self {
        // SAFETY: the list holds one live device, and the queue retains the context.
        unsafe {
            let context = cl!(new clCreateContext(
                null() => *const isize, 1 => u32, &device.raw_device() => *const usize,
                null() => *const c_void, null_mut() => *mut c_void,
            ))
            .unwrap();
            let queue = Self::create(context, device, IN_ORDER);
            cl!(clReleaseContext(context => usize)).unwrap();
            queue
        }
    }

    fn create(context: usize, device: &OpenCl, properties: u64) -> Self {
        let list = [CL_QUEUE_PROPERTIES, properties, 0];
        // SAFETY: both callers pass a live context of the device, and the list ends in 0.
        let queue = unsafe {
            cl!(new clCreateCommandQueueWithProperties(
                context => usize, device.raw_device() => usize, list.as_ptr() => *const u64,
            ))
        };
        Self(queue.unwrap())
    }

    pub(crate) fn stream(&self, device: &OpenCl) -> moorage::Result<Stream> {
        // SAFETY: we hold a reference to the queue, and never change its properties.
        unsafe { device.foreign_stream(self.0) }
    }
}

impl Drop for UserQueue {
    fn drop(&mut self) {
        // SAFETY: this gives up our one reference.
        unsafe { cl!(clReleaseCommandQueue(self.0 => usize)) }.unwrap();
    }
}
