//! Descriptors and their wire form.

pub mod list;

use std::ffi::{c_char, c_void};
use std::mem::MaybeUninit;

use moorage::Descriptor;

use crate::arguments::{
    array, bytes, bytes_mut, create, give, offer, required, text, write_versioned,
};
use crate::domain::handles::map_of;
use crate::domain::moorage_domains;
use crate::region::memory::moorage_memory_type;
use crate::status::{Outcome, destroy, guard, invalid, moorage_status};

/// What a peer needs to reach a range of memory.
#[derive(Debug)]
pub struct moorage_descriptor(pub(crate) Descriptor);

/// What a descriptor says besides its keys.
#[repr(C)]
#[derive(Debug)]
pub struct moorage_descriptor_info {
    /// sizeof(moorage_descriptor_info).
    pub struct_size: usize,
    /// In its owner's address space.
    pub address: u64,
    /// In bytes.
    pub size: usize,
    /// It differs when the same address is registered again.
    pub generation: u64,
    /// How many keys it has.
    pub domains: usize,
    /// Its MOORAGE_ACCESS rights.
    pub access: u32,
    /// Its MOORAGE_KIND. Pinned memory is not MOORAGE_KIND_HOST; see moorage_memory_is_host.
    pub kind: u32,
    /// Its device's number on its owner's machine.
    pub device: u32,
    /// Whether the CPU can reach it.
    pub cpu_accessible: bool,
    /// Whether it is a GPU's own memory.
    pub gpu: bool,
    /// Whether it is CUDA's device or managed memory. moorage_memory_is_cuda leaves out the latter.
    pub cuda: bool,
    /// Whether it is ROCm's device or managed memory. moorage_memory_is_rocm leaves out the latter.
    pub rocm: bool,
}

/// `pointers` has `count` elements, each of which is null or a handle that outlives the result.
pub(crate) unsafe fn descriptors_at<'a>(
    pointers: *const *const moorage_descriptor,
    count: usize,
) -> Outcome<Vec<&'a Descriptor>> {
    // SAFETY: the caller's promise.
    let handles = unsafe { array(pointers, count, "descriptors")?.iter().map(|it| it.as_ref()) };
    handles.map(|handle| Ok(&required(handle, "one of the descriptors")?.0)).collect()
}

/// Checks and reads the wire form.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn moorage_descriptor_parse(
    data: *const c_void,
    size: usize,
    descriptor: Option<&mut MaybeUninit<*mut moorage_descriptor>>,
) -> moorage_status {
    create(descriptor, || {
        // SAFETY: `data` has `size` bytes.
        Ok(moorage_descriptor(Descriptor::from_bytes(unsafe { bytes(data, size) }?)?))
    })
}

/// Writes the wire form to `data`, and its length to `size`. With null `data` it gives only the length.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn moorage_descriptor_write(
    descriptor: Option<&moorage_descriptor>,
    data: *mut c_void,
    capacity: usize,
    size: Option<&mut MaybeUninit<usize>>,
) -> moorage_status {
    // SAFETY: `data` is null or has `capacity` bytes.
    give(size, || unsafe {
        write_wire(&required(descriptor, "descriptor")?.0.to_bytes(), data, capacity)
    })
}

/// Copies `wire` to `data`, which is null or has `capacity` bytes, and returns its length.
unsafe fn write_wire(wire: &[u8], data: *mut c_void, capacity: usize) -> Outcome<usize> {
    if !data.is_null() {
        // SAFETY: the caller's promise.
        let room = unsafe { bytes_mut(data, capacity) }?.get_mut(..wire.len());
        room.ok_or_else(|| invalid(format!("it needs {} bytes, not {capacity}", wire.len())))?
            .copy_from_slice(wire);
    }
    Ok(wire.len())
}

/// Fills `info`, whose struct_size you set.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn moorage_descriptor_describe(
    descriptor: Option<&moorage_descriptor>,
    info: *mut moorage_descriptor_info,
) -> moorage_status {
    guard(|| {
        let descriptor = &required(descriptor, "descriptor")?.0;
        let memory = descriptor.memory_type();
        let value = moorage_descriptor_info {
            struct_size: 0,
            address: descriptor.address().0,
            size: descriptor.len(),
            generation: descriptor.generation(),
            domains: descriptor.domains().len(),
            access: descriptor.access().bits().into(),
            kind: moorage_memory_type::from(memory).kind,
            device: memory.device,
            cpu_accessible: memory.is_cpu_accessible(),
            gpu: memory.is_gpu(),
            cuda: memory.is_cuda() || memory.is_cuda_managed(),
            rocm: memory.is_rocm() || memory.is_rocm_managed(),
        };
        // SAFETY: `info` is null or has the size that it states.
        unsafe { write_versioned(info, &value) }
    })
}

/// What the memory is, in the process that has it.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_descriptor_memory_type(
    descriptor: Option<&moorage_descriptor>,
    memory: Option<&mut MaybeUninit<moorage_memory_type>>,
) -> moorage_status {
    give(memory, || Ok(required(descriptor, "descriptor")?.0.memory_type().into()))
}

/// The name of the domain of key `index`, as a C string that lasts as long as the descriptor. `size`
/// gets its length, and may be null.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_descriptor_domain(
    descriptor: Option<&moorage_descriptor>,
    index: usize,
    name: Option<&mut MaybeUninit<*const c_char>>,
    size: Option<&mut MaybeUninit<usize>>,
) -> moorage_status {
    give(name, || {
        let descriptor = &required(descriptor, "descriptor")?.0;
        let names = descriptor.c_domains().zip(descriptor.domains()).nth(index);
        let (terminated, name) =
            names.ok_or_else(|| invalid(format!("the descriptor has no key {index}")))?;
        offer(size, name.len());
        Ok(terminated.as_ptr())
    })
}

/// A bit, 1 << i, for the i-th domain of `domains` if the descriptor has a key under that domain's
/// name. Null gives 0.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_descriptor_domain_map(
    descriptor: Option<&moorage_descriptor>,
    domains: Option<&moorage_domains>,
) -> u64 {
    descriptor.map_or(0, |it| map_of(domains, |_, name| it.0.key(name).is_some()))
}

/// The key for the domain of that name. It lasts as long as the descriptor.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn moorage_descriptor_key(
    descriptor: Option<&moorage_descriptor>,
    domain: *const c_char,
    key: Option<&mut MaybeUninit<*const c_void>>,
    size: Option<&mut MaybeUninit<usize>>,
) -> moorage_status {
    give(key, || {
        // SAFETY: `domain` is null or a C string.
        let domain = required(unsafe { text(domain) }?, "domain")?;
        let key = required(descriptor, "descriptor")?.0.key(domain);
        let key =
            key.ok_or_else(|| invalid(format!("the descriptor has no key for {domain:?}")))?;
        required(size, "size")?.write(key.len());
        Ok(key.as_ptr().cast())
    })
}

/// A descriptor of a part of the range.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_descriptor_part(
    descriptor: Option<&moorage_descriptor>,
    offset: usize,
    size: usize,
    part: Option<&mut MaybeUninit<*mut moorage_descriptor>>,
) -> moorage_status {
    create(part, || {
        Ok(moorage_descriptor(required(descriptor, "descriptor")?.0.part(offset, size)?))
    })
}

/// A descriptor with only the key named `from`, which is now named `to`. A connection finds its key
/// by moorage_rma_domain_name, so this undoes the peer's moorage_domains_rename.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn moorage_descriptor_rename(
    descriptor: Option<&moorage_descriptor>,
    from: *const c_char,
    to: *const c_char,
    renamed: Option<&mut MaybeUninit<*mut moorage_descriptor>>,
) -> moorage_status {
    create(renamed, || {
        // SAFETY: each is null or a C string.
        let (from, to) = unsafe { (required(text(from)?, "from")?, required(text(to)?, "to")?) };
        Ok(moorage_descriptor(required(descriptor, "descriptor")?.0.rename(from, to)?))
    })
}

/// Ends a descriptor.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_descriptor_destroy(descriptor: Option<Box<moorage_descriptor>>) {
    destroy(descriptor);
}
