//! Descriptors and their wire form.

use std::ffi::{c_char, c_void};
use std::mem::MaybeUninit;

use moorage::Descriptor;

use crate::arguments::{bytes, bytes_mut, create, give, required, text, write_versioned};
use crate::device::KINDS;
use crate::status::{destroy, guard, invalid, moorage_status};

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
    /// Its MOORAGE_KIND.
    pub kind: u32,
    /// Its device's number on its owner's machine.
    pub device: u32,
    /// Whether the CPU can reach it.
    pub cpu_accessible: bool,
    /// Whether it is a GPU's own memory.
    pub gpu: bool,
    /// Whether it is CUDA's device or managed memory.
    pub cuda: bool,
    /// Whether it is ROCm's device or managed memory.
    pub rocm: bool,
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
    give(size, || {
        let wire = required(descriptor, "descriptor")?.0.to_bytes();
        if !data.is_null() {
            // SAFETY: `data` has `capacity` bytes.
            let room = unsafe { bytes_mut(data, capacity) }?.get_mut(..wire.len());
            room.ok_or_else(|| invalid(format!("it needs {} bytes, not {capacity}", wire.len())))?
                .copy_from_slice(&wire);
        }
        Ok(wire.len())
    })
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
            kind: KINDS.iter().take_while(|&&kind| kind != memory.kind).count() as u32,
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

/// The name of the domain of key `index`, with no terminator. It lasts as long as the descriptor.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_descriptor_domain(
    descriptor: Option<&moorage_descriptor>,
    index: usize,
    name: Option<&mut MaybeUninit<*const c_char>>,
    size: Option<&mut MaybeUninit<usize>>,
) -> moorage_status {
    give(name, || {
        let name = required(descriptor, "descriptor")?.0.domains().nth(index);
        let name = name.ok_or_else(|| invalid(format!("the descriptor has no key {index}")))?;
        required(size, "size")?.write(name.len());
        Ok(name.as_ptr().cast())
    })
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

/// Ends a descriptor.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_descriptor_destroy(descriptor: Option<Box<moorage_descriptor>>) {
    destroy(descriptor);
}
