//! Descriptors of many ranges.

use std::ffi::{c_char, c_void};
use std::mem::MaybeUninit;

use moorage::ListDescriptor;

use super::{moorage_descriptor, write_wire};
use crate::arguments::{array, bytes, create, give, required, text};
use crate::domain::access_of;
use crate::status::{Failure, destroy, invalid, moorage_status};

/// Ranges of some process's memory, its entries, with each key that reaches them named once. The
/// entries under one registration are a group. A list has at most 2^20 entries.
#[derive(Debug)]
pub struct moorage_list_descriptor(pub(crate) ListDescriptor);

/// One range of a list.
#[repr(C)]
#[derive(Debug)]
pub struct moorage_list_entry {
    /// In its owner's address space.
    pub address: u64,
    /// In bytes.
    pub size: usize,
    /// The index of the group that has its keys.
    pub group: usize,
    /// Zeros, and room for later fields.
    pub spare: [u64; 3],
}

fn missing(what: &str, index: usize) -> Failure {
    invalid(format!("the list has no {what} {index}"))
}

/// A list of `count` descriptors from one process, each of which gives the MOORAGE_ACCESS rights.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn moorage_list_descriptor_create(
    descriptors: *const *const moorage_descriptor,
    count: usize,
    access: u32,
    list: Option<&mut MaybeUninit<*mut moorage_list_descriptor>>,
) -> moorage_status {
    create(list, || {
        // SAFETY: `descriptors` has `count` pointers, each of which is null or a handle.
        let descriptors = unsafe { super::descriptors_at(descriptors, count) }?;
        Ok(moorage_list_descriptor(ListDescriptor::from_descriptors(
            access_of(access)?,
            descriptors,
        )?))
    })
}

/// Checks and reads the wire form.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn moorage_list_descriptor_parse(
    data: *const c_void,
    size: usize,
    list: Option<&mut MaybeUninit<*mut moorage_list_descriptor>>,
) -> moorage_status {
    create(list, || {
        // SAFETY: `data` has `size` bytes.
        Ok(moorage_list_descriptor(ListDescriptor::from_bytes(unsafe { bytes(data, size) }?)?))
    })
}

/// As moorage_descriptor_write.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn moorage_list_descriptor_write(
    list: Option<&moorage_list_descriptor>,
    data: *mut c_void,
    capacity: usize,
    size: Option<&mut MaybeUninit<usize>>,
) -> moorage_status {
    // SAFETY: `data` is null or has `capacity` bytes.
    give(size, || unsafe { write_wire(&required(list, "list")?.0.to_bytes(), data, capacity) })
}

/// Its MOORAGE_ACCESS rights. Null gives none.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_list_descriptor_access(list: Option<&moorage_list_descriptor>) -> u32 {
    list.map_or(0, |list| list.0.access().bits().into())
}

/// How many entries it has. Null gives 0.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_list_descriptor_entry_count(
    list: Option<&moorage_list_descriptor>,
) -> usize {
    list.map_or(0, |list| list.0.len())
}

/// How many groups it has. Null gives 0.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_list_descriptor_group_count(
    list: Option<&moorage_list_descriptor>,
) -> usize {
    list.map_or(0, |list| list.0.groups().len())
}

/// One of its ranges, in the order in which they were lent.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_list_descriptor_entry(
    list: Option<&moorage_list_descriptor>,
    index: usize,
    entry: Option<&mut MaybeUninit<moorage_list_entry>>,
) -> moorage_status {
    give(entry, || {
        let entry = required(list, "list")?.0.entries().get(index);
        let entry = entry.ok_or_else(|| missing("entry", index))?;
        Ok(moorage_list_entry {
            address: entry.address.0,
            size: entry.len,
            group: entry.group,
            spare: [0; 3],
        })
    })
}

/// The descriptor of one entry.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_list_descriptor_describe_entry(
    list: Option<&moorage_list_descriptor>,
    index: usize,
    descriptor: Option<&mut MaybeUninit<*mut moorage_descriptor>>,
) -> moorage_status {
    create(descriptor, || {
        let entry = required(list, "list")?.0.describe_entry(index);
        entry.map(moorage_descriptor).ok_or_else(|| missing("entry", index))
    })
}

/// The descriptor around all the entries of one group. The bytes between them are not on loan.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_list_descriptor_describe_group(
    list: Option<&moorage_list_descriptor>,
    index: usize,
    descriptor: Option<&mut MaybeUninit<*mut moorage_descriptor>>,
) -> moorage_status {
    create(descriptor, || {
        let group = required(list, "list")?.0.groups().get(index).cloned();
        group.map(moorage_descriptor).ok_or_else(|| missing("group", index))
    })
}

/// The list of the entries at `count` indices, in that order, with only the keys that they need.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn moorage_list_descriptor_select(
    list: Option<&moorage_list_descriptor>,
    indices: *const usize,
    count: usize,
    selected: Option<&mut MaybeUninit<*mut moorage_list_descriptor>>,
) -> moorage_status {
    create(selected, || {
        // SAFETY: `indices` has `count` elements.
        let indices = unsafe { array(indices, count, "indices") }?;
        Ok(moorage_list_descriptor(required(list, "list")?.0.select(indices.iter().copied())?))
    })
}

/// The list of the `size` bytes at `offset` in each entry, such as one layer of every block.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_list_descriptor_part_of_each(
    list: Option<&moorage_list_descriptor>,
    offset: usize,
    size: usize,
    parts: Option<&mut MaybeUninit<*mut moorage_list_descriptor>>,
) -> moorage_status {
    create(parts, || {
        Ok(moorage_list_descriptor(required(list, "list")?.0.part_of_each(offset, size)?))
    })
}

/// As moorage_descriptor_rename.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn moorage_list_descriptor_rename(
    list: Option<&moorage_list_descriptor>,
    from: *const c_char,
    to: *const c_char,
    renamed: Option<&mut MaybeUninit<*mut moorage_list_descriptor>>,
) -> moorage_status {
    create(renamed, || {
        // SAFETY: each is null or a C string.
        let (from, to) = unsafe { (required(text(from)?, "from")?, required(text(to)?, "to")?) };
        Ok(moorage_list_descriptor(required(list, "list")?.0.rename(from, to)?))
    })
}

/// Ends a list.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_list_descriptor_destroy(list: Option<Box<moorage_list_descriptor>>) {
    destroy(list);
}
