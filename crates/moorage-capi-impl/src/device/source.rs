//! Sources of memory, their settings, and chunks straight from them.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::sync::Arc;

use moorage::backend::gpu::Variant;
use moorage::backend::host::{HostSourceBuilder, HugePages};
use moorage::memory::{Chunk, Source};
use moorage::{ByteSize, Device, Error, Kind};

use super::{kind_of, moorage_device};
use crate::arguments::{create, read_versioned, required, unless_zero, write_versioned};
use crate::status::{Outcome, destroy, guard, invalid, moorage_status};

/// Pinned memory that bypasses the CPU's caches: quick to upload from, and slow to read.
pub const MOORAGE_VARIANT_WRITE_COMBINED: u64 = 1;
/// Device memory from the driver's stream-ordered pool, which other libraries draw on too.
pub const MOORAGE_VARIANT_DRIVER_POOL: u64 = 2;
/// Device memory that stays coherent while kernels run. HIP only.
pub const MOORAGE_VARIANT_FINE_GRAINED: u64 = 3;
/// Device memory that bypasses the GPU's caches. HIP only, from ROCm 6.
pub const MOORAGE_VARIANT_UNCACHED: u64 = 4;

/// Huge pages where the kernel finds them, and small pages where it does not.
pub const MOORAGE_HUGE_PAGES_TRANSPARENT: u64 = 1;
/// Those set aside with vm.nr_hugepages. Running out of them is an error.
pub const MOORAGE_HUGE_PAGES_RESERVED: u64 = 2;

/// Back host pages when they are allocated, so that the first touch does not fault.
pub const MOORAGE_SOURCE_PREFAULT: u64 = 1;

/// One kind of memory of one device.
#[derive(Debug)]
pub struct moorage_source(pub(crate) Arc<dyn Source>);

/// One allocation straight from a source, with no pool and no fences.
#[derive(Debug)]
pub struct moorage_chunk(pub(crate) Chunk);

/// A source's settings. All but `variant` are for memory that the system gives: MOORAGE_KIND_HOST,
/// or MOORAGE_KIND_PINNED of the device "host".
#[repr(C)]
#[derive(Debug)]
pub struct moorage_source_options {
    /// sizeof(moorage_source_options).
    pub struct_size: usize,
    /// A MOORAGE_VARIANT of a GPU's memory, which pools then take in segments.
    pub variant: u64,
    /// A MOORAGE_HUGE_PAGES. The default is none.
    pub huge_pages: u64,
    /// The size of those. The default is the system's usual one.
    pub huge_page_size: usize,
    /// Points at the NUMA node from which to take all pages. The default is any node.
    pub numa_node: *const u32,
    /// MOORAGE_SOURCE flags.
    pub flags: u64,
}

/// The sizes in which a source works, in bytes.
#[repr(C)]
#[derive(Debug)]
pub struct moorage_source_info {
    /// sizeof(moorage_source_info).
    pub struct_size: usize,
    /// The power of two to which the driver rounds an allocation.
    pub granularity: usize,
    /// The smallest step in which a pool can grow by pages, or 0 if it cannot.
    pub page_size: usize,
    /// The physical memory behind it, or 0 if that is unknown.
    pub capacity: usize,
}

impl moorage_source_options {
    fn has_host_settings(&self) -> bool {
        (self.huge_pages, self.huge_page_size, self.flags) != (0, 0, 0) || !self.numa_node.is_null()
    }

    /// `numa_node` is null or valid.
    unsafe fn host_source(&self, device: &Device, kind: Kind) -> Outcome<Arc<dyn Source>> {
        let mut builder = match (kind, device.native_kind()) {
            (Kind::Host, _) => HostSourceBuilder::new(),
            (Kind::Pinned, Kind::Host) => HostSourceBuilder::new().pinned(),
            _ => {
                let reason = format!(
                    "the {kind} memory of {} takes no huge pages, NUMA node or prefaulting; ask \
                     for host memory, and pin that with the GPU's domain",
                    device.name()
                );
                return Err(Error::Unsupported(reason).into());
            }
        };
        builder = match self.huge_pages {
            0 => builder,
            MOORAGE_HUGE_PAGES_TRANSPARENT => builder.huge_pages(HugePages::Transparent),
            MOORAGE_HUGE_PAGES_RESERVED => builder.huge_pages(HugePages::Reserved),
            other => return Err(invalid(format!("{other} is no MOORAGE_HUGE_PAGES"))),
        };
        builder = match self.flags {
            0 => builder,
            MOORAGE_SOURCE_PREFAULT => builder.prefault(),
            other => return Err(invalid(format!("{other} is no set of MOORAGE_SOURCE flags"))),
        };
        builder = unless_zero(builder, self.huge_page_size, |it, n| it.huge_page_size(ByteSize(n)));
        // SAFETY: the caller's promise.
        let node = unsafe { self.numa_node.as_ref() };
        Ok(node.into_iter().fold(builder, |it, &node| it.numa_node(node)).build()?)
    }
}

fn variant_source(device: &Device, kind: Kind, variant: u64) -> Outcome<Arc<dyn Source>> {
    let (variant, its_kind) = match variant {
        MOORAGE_VARIANT_WRITE_COMBINED => (Variant::WriteCombined, Kind::Pinned),
        MOORAGE_VARIANT_DRIVER_POOL => (Variant::DriverPool, Kind::Device),
        MOORAGE_VARIANT_FINE_GRAINED => (Variant::FineGrained, Kind::Device),
        MOORAGE_VARIANT_UNCACHED => (Variant::Uncached, Kind::Device),
        other => return Err(invalid(format!("{other} is no MOORAGE_VARIANT"))),
    };
    if kind != its_kind {
        return Err(invalid(format!("that variant is of {its_kind} memory, not of {kind} memory")));
    }
    let lacking = || Error::Unsupported(format!("{} has no variants of memory", device.name()));
    Ok(device.as_gpu().ok_or_else(lacking)?.variant(variant)?)
}

/// The device's memory of one MOORAGE_KIND.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_source_create(
    device: Option<&moorage_device>,
    kind: u32,
    source: Option<&mut MaybeUninit<*mut moorage_source>>,
) -> moorage_status {
    // SAFETY: there are no options.
    unsafe { moorage_source_create_with(device, kind, std::ptr::null(), source) }
}

/// As moorage_source_create, with `options`, which may be null. A setting that the memory or the
/// machine cannot honour is an error.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn moorage_source_create_with(
    device: Option<&moorage_device>,
    kind: u32,
    options: *const moorage_source_options,
    source: Option<&mut MaybeUninit<*mut moorage_source>>,
) -> moorage_status {
    create(source, || {
        let (kind, device) = (kind_of(kind.into())?, &required(device, "device")?.0);
        // SAFETY: `options` is null, or has the size that it states.
        let options = unsafe { read_versioned(options) }?;
        Ok(moorage_source(match (options.variant, options.has_host_settings()) {
            (0, false) => device.source(kind)?,
            // SAFETY: the pointer in `options` is null or valid.
            (0, true) => unsafe { options.host_source(device, kind) }?,
            (variant, false) => variant_source(device, kind, variant)?,
            _ => return Err(invalid("a GPU's variant takes none of the other settings")),
        }))
    })
}

/// Fills `info`, whose struct_size you set.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn moorage_source_describe(
    source: Option<&moorage_source>,
    info: *mut moorage_source_info,
) -> moorage_status {
    guard(|| {
        let source = &required(source, "source")?.0;
        let described = moorage_source_info {
            struct_size: 0,
            granularity: source.granularity(),
            page_size: source.page_size().unwrap_or(0),
            capacity: source.capacity().unwrap_or(0),
        };
        // SAFETY: `info` is null or has the size that it states.
        unsafe { write_versioned(info, &described) }
    })
}

/// Ends a source's handle.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_source_destroy(source: Option<Box<moorage_source>>) {
    destroy(source);
}

/// Allocates at least `size` bytes from the driver. `alignment` may be 0.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_chunk_create(
    source: Option<&moorage_source>,
    size: usize,
    alignment: usize,
    chunk: Option<&mut MaybeUninit<*mut moorage_chunk>>,
) -> moorage_status {
    create(chunk, || {
        let source = Arc::clone(&required(source, "source")?.0);
        Ok(moorage_chunk(Chunk::new(source, size, alignment.max(1))?))
    })
}

/// Gives a chunk back to the driver, which may block. Your work on it must have finished.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_chunk_destroy(chunk: Option<Box<moorage_chunk>>) {
    destroy(chunk);
}

/// Where it starts. Null gives null.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_chunk_address(chunk: Option<&moorage_chunk>) -> *mut c_void {
    chunk.map_or(std::ptr::null_mut(), |chunk| chunk.0.span().address.as_ptr())
}

/// Its bytes, as the driver rounded them. Null gives 0.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_chunk_size(chunk: Option<&moorage_chunk>) -> usize {
    chunk.map_or(0, |chunk| chunk.0.span().len)
}
