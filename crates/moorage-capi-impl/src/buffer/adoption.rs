//! Memory that a framework owns.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::sync::{Arc, OnceLock};

use moorage::memory::Span;
use moorage::region::Domains;
use moorage::{Address, Buffer, Fence, Kind};

use crate::arguments::{Context, give, read_versioned, required};
use crate::buffer_handle::OwnedBuffer;
use crate::device::{kind_of, moorage_device};
use crate::domain::moorage_domains;
use crate::status::{Outcome, invalid, moorage_status};
use crate::stream::fence::moorage_fence;

/// Memory that something else allocated, such as a framework's tensor. It must stay mapped until
/// `release` is called, and until then others may touch it only as its buffers would let you.
#[repr(C)]
#[derive(Debug)]
pub struct moorage_adoption {
    /// sizeof(moorage_adoption).
    pub struct_size: usize,
    /// The device whose memory it is.
    pub device: *const moorage_device,
    /// Its MOORAGE_KIND.
    pub kind: u64,
    /// Where it starts.
    pub address: *mut c_void,
    /// Its bytes.
    pub size: usize,
    /// The end of the work that the owner still has on it. May be null.
    pub after: *const moorage_fence,
    /// Called once its buffers and their pool are gone, their work is over and its keys have ended: in
    /// the pool's end, as another pool grows, or in moorage_collect. It is never called if the
    /// adoption fails, or if any of the memory is in quarantine. May be null.
    pub release: Option<unsafe extern "C" fn(context: *mut c_void)>,
    /// The argument of `release`.
    pub context: *mut c_void,
}

/// Calls the user's `release` when the last clone is dropped, if the call that took it succeeded.
#[derive(Clone, Debug)]
pub(crate) struct Release(Arc<Pending>);

#[derive(Debug)]
struct Pending {
    context: Context,
    release: OnceLock<Option<unsafe extern "C" fn(*mut c_void)>>,
}

impl Release {
    pub(crate) fn of(context: *mut c_void) -> Self {
        Self(Arc::new(Pending { context: Context(context), release: OnceLock::new() }))
    }

    pub(crate) fn context(&self) -> *mut c_void {
        self.0.context.get()
    }

    /// Takes the context over. Until then it is the caller's, as after any failure.
    pub(crate) fn arm(self, release: Option<unsafe extern "C" fn(*mut c_void)>) {
        self.0.release.get_or_init(|| release);
    }
}

impl Drop for Pending {
    fn drop(&mut self) {
        // SAFETY: the user's own callback, with its context.
        self.release.take().flatten().inspect(|release| unsafe { release(self.context.get()) });
    }
}

/// Has `adopt` take the span, its owner and the fence of its earlier work.
///
/// `adoption` is null, or has the size that it states and valid pointers.
pub(crate) unsafe fn adopt_with<T>(
    adoption: *const moorage_adoption,
    adopt: impl FnOnce(Span, Release, Option<Fence>) -> Outcome<T>,
) -> Outcome<T> {
    required((!adoption.is_null()).then_some(()), "adoption")?;
    // SAFETY: the caller's promise.
    let (device, after, adoption) = unsafe {
        let adoption = read_versioned(adoption)?;
        (required(adoption.device.as_ref(), "device")?, adoption.after.as_ref(), adoption)
    };
    required((!adoption.address.is_null()).then_some(()), "address")?;
    let memory = device.memory_type(kind_of(adoption.kind)?)?;
    let span = Span { address: Address::of(adoption.address), len: adoption.size, memory };
    check_with_driver(device, span)?;
    let owner = Release::of(adoption.context);
    let adopted = adopt(span, owner.clone(), after.map(|fence| fence.0.clone()))?;
    owner.arm(adoption.release);
    Ok(adopted)
}

/// Refuses device memory that is said to be anything else, and the reverse, where the driver knows.
fn check_with_driver(device: &moorage_device, span: Span) -> Outcome {
    let known = device.0.inspector().and_then(|it| it.inspect(span.address).ok().flatten());
    match known.map(|known| known.span.memory) {
        Some(real)
            if real != span.memory && [real.kind, span.memory.kind].contains(&Kind::Device) =>
        {
            Err(invalid(format!("{} is {real} memory, not {} memory", span.address, span.memory)))
        }
        _ => Ok(()),
    }
}

/// Makes a buffer of memory that you own, registered with `domains`, which may be null. For many
/// buffers of one tensor, moorage_block_pool_adopt costs less.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn moorage_buffer_adopt(
    adoption: *const moorage_adoption,
    domains: Option<&moorage_domains>,
    buffer: Option<&mut MaybeUninit<OwnedBuffer>>,
) -> moorage_status {
    let adopt = |span, owner, after: Option<Fence>| {
        let none = Domains::new();
        // SAFETY: the promises of `moorage_adoption`.
        let mut buffer = unsafe { Buffer::adopt(span, owner, domains.map_or(&none, |it| &it.0)) }?;
        after.into_iter().for_each(|fence| buffer.hold_until(fence));
        Ok(buffer.into())
    };
    // SAFETY: `adoption` is null or valid.
    give(buffer, || unsafe { adopt_with(adoption, adopt) })
}
