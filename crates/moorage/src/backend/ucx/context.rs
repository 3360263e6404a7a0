//! A UCP context, and the memory that is mapped on it.

use std::any::Any;
use std::collections::BTreeMap;
use std::ffi::c_uint;
use std::{env, mem, ptr, slice};

use super::NAME;
use super::api::{self, *};
use crate::error::{Error, Result};
use crate::memory::{Address, MemoryType, Span};
use crate::region::Access;

/// A `ucp_context_h`. If any mapping is left when it drops, it leaks, so that the mapping lasts.
#[derive(Debug)]
pub(super) struct Context {
    pub(super) api: &'static Api,
    pub(super) handle: *mut api::Context,
    /// What keeps the user's context alive, or `None` for our own.
    owner: Option<Box<dyn Any + Send>>,
    /// The length and UCX memory type of each live mapping.
    mappings: BTreeMap<Mapping, (usize, c_uint)>,
}

/// A `ucp_mem_h` and where its memory starts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Mapping {
    pub(super) start: Address,
    pub(super) handle: Address,
}

impl Context {
    pub(super) fn new(api: &'static Api) -> Result<Self> {
        let params = ContextParams {
            field_mask: UCP_PARAM_FIELD_FEATURES,
            features: UCP_FEATURE_RMA | UCP_FEATURE_AMO64,
        };
        let (mut config, mut handle) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the configuration is used only between a successful read and its release.
        let status = unsafe {
            let status = (api.ucp_config_read)(ptr::null(), ptr::null(), &mut config);
            api.check("ucp_config_read", status)?;
            // UCX's cache would keep keys alive after deregistration. Older releases have none here,
            // so a refusal does no harm.
            if env::var_os("UCX_RCACHE_ENABLE").is_none() {
                (api.ucp_config_modify)(config, c"RCACHE_ENABLE".as_ptr(), c"n".as_ptr());
            }
            let status = (api.ucp_init_version)(OLDEST[0], OLDEST[1], &params, config, &mut handle);
            (api.ucp_config_release)(config);
            status
        };
        api.check("ucp_init", status).map_err(|error| Error::Unavailable {
            name: NAME.to_owned(),
            reason: format!("{error}; check UCX_TLS and UCX_NET_DEVICES"),
        })?;
        Ok(Self { api, handle, owner: None, mappings: BTreeMap::new() })
    }

    /// # Safety
    ///
    /// As for [`Ucx::from_raw`](super::Ucx::from_raw).
    pub(super) unsafe fn borrowed(
        api: &'static Api,
        handle: *mut api::Context,
        owner: Box<dyn Any + Send>,
    ) -> Self {
        Self { api, handle, owner: Some(owner), mappings: BTreeMap::new() }
    }

    /// A bit for each UCX memory type that it can handle.
    pub(super) fn memory_types(&self) -> Result<u64> {
        let mut attributes =
            ContextAttributes { field_mask: UCP_ATTR_FIELD_MEMORY_TYPES, ..Default::default() };
        // SAFETY: the context is live, and the mask names only a field that we declare.
        let status = unsafe { (self.api.ucp_context_query)(self.handle, &mut attributes) };
        self.api.check("ucp_context_query", status)?;
        Ok(attributes.memory_types | 1 << UCS_MEMORY_TYPE_HOST)
    }

    /// Registers `len` bytes at `start`, or has UCX allocate them. Gives the packed key too.
    ///
    /// # Safety
    ///
    /// Bytes at `start` are mapped, and are of that memory type.
    pub(super) unsafe fn map(
        &mut self,
        start: Option<Address>,
        len: usize,
        memory_type: c_uint,
        access: Access,
    ) -> Result<(Mapping, Box<[u8]>)> {
        let params = MapParams {
            field_mask: UCP_MEM_MAP_PARAM_FIELD_ADDRESS
                | UCP_MEM_MAP_PARAM_FIELD_LENGTH
                | UCP_MEM_MAP_PARAM_FIELD_FLAGS
                | UCP_MEM_MAP_PARAM_FIELD_PROT
                | UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE,
            address: start.map_or(ptr::null_mut(), Address::as_ptr),
            length: len,
            flags: if start.is_some() { 0 } else { UCP_MEM_MAP_ALLOCATE },
            prot: protection(access),
            memory_type,
        };
        let mut handle = ptr::null_mut();
        // SAFETY: the context is live, and the caller vouches for the bytes.
        match unsafe { (self.api.ucp_mem_map)(self.handle, &params, &mut handle) } {
            UCS_OK => {}
            // A card that is out of keys or of lockable memory shows as an I/O error.
            status @ (UCS_ERR_NO_MEMORY | UCS_ERR_EXCEEDS_LIMIT | UCS_ERR_IO_ERROR) => {
                let detail = format!(
                    "{}; UCX is out of memory, keys or lockable memory, which `ulimit -l` raises",
                    self.api.describe(status)
                );
                return Err(Error::Exhausted { call: "ucp_mem_map", requested: len, detail });
            }
            status => return Err(self.api.error("ucp_mem_map", status)),
        }
        // SAFETY: the handle was just made on this context, and nobody else has seen it.
        let (found, key) = unsafe {
            self.describe(handle).inspect_err(|_| {
                (self.api.ucp_mem_unmap)(self.handle, handle);
            })
        }?;
        let mapping = Mapping { start: start.unwrap_or(found), handle: Address::of(handle) };
        self.mappings.insert(mapping, (len, memory_type));
        Ok((mapping, key))
    }

    /// The address and packed key of a handle, which must be live on this context.
    unsafe fn describe(&self, handle: *mut Memory) -> Result<(Address, Box<[u8]>)> {
        let api = self.api;
        let mut attributes =
            MemoryAttributes { field_mask: UCP_MEM_ATTR_FIELD_ADDRESS, ..Default::default() };
        let (mut packed, mut len) = (ptr::null_mut(), 0);
        // SAFETY: the handle is live, and UCX's `len` packed bytes are copied before their release.
        unsafe {
            api.check("ucp_mem_query", (api.ucp_mem_query)(handle, &mut attributes))?;
            let status = (api.ucp_rkey_pack)(self.handle, handle, &mut packed, &mut len);
            api.check("ucp_rkey_pack", status)?;
            let key = slice::from_raw_parts(packed.cast::<u8>(), len).into();
            (api.ucp_rkey_buffer_release)(packed);
            Ok((Address::of(attributes.address), key))
        }
    }

    /// # Safety
    ///
    /// `map` made it, no request uses it, and if UCX allocated the bytes nothing uses them either.
    pub(super) unsafe fn unmap(&mut self, mapping: Mapping) -> Result<()> {
        // SAFETY: the caller vouches that the handle is live and idle.
        let status = unsafe { (self.api.ucp_mem_unmap)(self.handle, mapping.handle.as_ptr()) };
        self.api.check("ucp_mem_unmap", status)?;
        self.mappings.remove(&mapping);
        Ok(())
    }

    /// The live mapping with this handle, which starts at or before `address`.
    pub(super) fn find(&self, address: Address, handle: Address) -> Option<Mapping> {
        let before = self.mappings.range(..=Mapping { start: address, handle });
        before.rev().map(|(&mapping, _)| mapping).find(|mapping| mapping.handle == handle)
    }

    /// The handle of the nearest mapping that starts at or before `span`, if it covers it.
    #[inline]
    pub(super) fn covering(&self, span: Span, memory_type: c_uint) -> Option<Address> {
        let last = Mapping { start: span.address, handle: Address(usize::MAX) };
        let (mapping, &(len, mapped_type)) = self.mappings.range(..=last).next_back()?;
        let room = len.checked_sub(span.address.0 - mapping.start.0)?;
        (span.len <= room && mapped_type == memory_type).then_some(mapping.handle)
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        if !self.mappings.is_empty() {
            mem::forget(self.owner.take());
        } else if self.owner.is_none() {
            // SAFETY: the context is ours, nothing is mapped on it, and its worker is gone.
            unsafe { (self.api.ucp_cleanup)(self.handle) };
        }
    }
}

/// UCX's number for a memory type, if it has one.
#[inline]
pub(super) fn memory_type(memory: MemoryType) -> Option<c_uint> {
    match memory {
        _ if memory.is_host() => Some(UCS_MEMORY_TYPE_HOST),
        _ if memory.is_cuda() => Some(UCS_MEMORY_TYPE_CUDA),
        _ if memory.is_cuda_managed() => Some(UCS_MEMORY_TYPE_CUDA_MANAGED),
        _ if memory.is_rocm() => Some(UCS_MEMORY_TYPE_ROCM),
        _ if memory.is_rocm_managed() => Some(UCS_MEMORY_TYPE_ROCM_MANAGED),
        _ => None,
    }
}

/// UCX has no flag for atomics, which both read and write.
fn protection(access: Access) -> c_uint {
    let flag = |right, flag| {
        if access.contains(right) || access.contains(Access::REMOTE_ATOMIC) { flag } else { 0 }
    };
    UCP_MEM_MAP_PROT_LOCAL_READ
        | UCP_MEM_MAP_PROT_LOCAL_WRITE
        | flag(Access::REMOTE_READ, UCP_MEM_MAP_PROT_REMOTE_READ)
        | flag(Access::REMOTE_WRITE, UCP_MEM_MAP_PROT_REMOTE_WRITE)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rights_map_to_protection_flags() {
        let rights =
            [Access::LOCAL, Access::REMOTE_READ, Access::REMOTE_WRITE, Access::REMOTE_ATOMIC];
        assert_eq!(rights.map(protection), [0x003, 0x103, 0x203, 0x303]);
    }
}
