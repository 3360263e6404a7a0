//! A UCP context, and the memory that is mapped on it.

use std::any::Any;
use std::collections::BTreeMap;
use std::ffi::c_uint;
use std::{env, io, mem, ptr, slice};

use super::api::{self, *};
use super::builder::UcxBuilder;
use super::process::Bypass;
use super::refusal::Refusal;
use super::settings::{Settings, bypass, count_cards, has_knem_cache};
use super::{NAME, caches, requests};
use crate::error::{Error, Result};
use crate::memory::{Address, MemoryType, Span};
use crate::region::Access;

/// How many mappings [`Context::covering`] tries for a short span, since they may nest and overlap.
const MOST_TRIED: usize = 16;
/// It tries one more for each this many bytes, which costs far less than copying them would.
const BYTES_PER_TRY: usize = 1024;

/// A `ucp_context_h`. If any mapping is left when it drops, it leaks, so that the mapping lasts.
#[derive(Debug)]
pub(super) struct Context {
    pub(super) api: &'static Api,
    pub(super) handle: *mut api::Context,
    /// The RDMA cards that it may be using.
    pub(super) cards: usize,
    /// As in [`Settings`]. The user's own context is taken to have UCX's cache.
    pub(super) registers_each_transfer: bool,
    /// As in [`Settings`].
    shares_keys: bool,
    /// Whether its mappings are independent even where they overlap. If not, a cache may hold them.
    pub(super) allows_overlap: bool,
    pub(super) bypass: Bypass,
    /// What keeps the user's context alive, or `None` for our own.
    owner: Option<Box<dyn Any + Send>>,
    mappings: BTreeMap<Mapping, Coverage>,
    /// No mapping has ever been longer.
    longest: usize,
}

/// A `ucp_mem_h` and where its memory starts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Mapping {
    pub(super) start: Address,
    pub(super) handle: Address,
}

/// What a live mapping covers.
#[derive(Debug)]
struct Coverage {
    len: usize,
    memory_type: c_uint,
    /// Whether it waits for its transfers to end, and so takes no new ones.
    is_closing: bool,
}

impl Context {
    pub(super) fn new(api: &'static Api, options: &UcxBuilder) -> Result<Self> {
        let (cards, variable) = (count_cards(), |name: &str| env::var(name).ok());
        let Settings { changes, registers_each_transfer, shares_keys } =
            Settings::choose(api.version(), cards > 0, options.detects_dead_peers, variable);
        let clears_requests = options.detects_dead_peers && requests::may_clear(api.version());
        let params = ContextParams {
            field_mask: UCP_PARAM_FIELD_FEATURES
                | if clears_requests { UCP_PARAM_FIELD_REQUEST_INIT } else { 0 },
            request_size: 0,
            request_init: Some(requests::clear),
            features: UCP_FEATURE_RMA
                | UCP_FEATURE_AMO32
                | UCP_FEATURE_AMO64
                | if options.sleeps() { UCP_FEATURE_WAKEUP } else { 0 },
        };
        let (mut config, mut handle) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the configuration is used only between a successful read and its release.
        let status = unsafe {
            let status = (api.ucp_config_read)(ptr::null(), ptr::null(), &mut config);
            api.check("ucp_config_read", status)?;
            // UCX refuses the setting of a transport that it was built without, which does no harm.
            for (name, value) in changes {
                (api.ucp_config_modify)(config, name.as_ptr(), value.as_ptr());
            }
            let status = (api.ucp_init_version)(OLDEST[0], OLDEST[1], &params, config, &mut handle);
            (api.ucp_config_release)(config);
            status
        };
        api.check("ucp_init", status).map_err(|error| Error::Unavailable {
            name: NAME.to_owned(),
            reason: format!("{error}; check UCX_TLS and UCX_NET_DEVICES"),
        })?;
        let mut context = Self::assuming_caches(api, handle, cards, None);
        requests::note_size(context.attributes()?.request_size);
        context.registers_each_transfer = registers_each_transfer;
        context.shares_keys = shares_keys;
        // UCX's GPU transports pin host memory by address, and have caches of their own.
        let has_gpu = context.memory_types()? != 1 << UCS_MEMORY_TYPE_HOST;
        context.allows_overlap = !shares_keys && !has_knem_cache(api.version()) && !has_gpu;
        context.bypass = bypass(has_gpu, variable);
        Ok(context)
    }

    /// # Safety
    ///
    /// As for [`Ucx::from_raw`](super::Ucx::from_raw).
    pub(super) unsafe fn borrowed(
        api: &'static Api,
        handle: *mut api::Context,
        owner: Box<dyn Any + Send>,
    ) -> Self {
        Self::assuming_caches(api, handle, count_cards(), Some(owner))
    }

    fn assuming_caches(
        api: &'static Api,
        handle: *mut api::Context,
        cards: usize,
        owner: Option<Box<dyn Any + Send>>,
    ) -> Self {
        Self {
            api,
            handle,
            cards,
            registers_each_transfer: false,
            shares_keys: true,
            allows_overlap: false,
            bypass: Bypass::Anywhere,
            owner,
            mappings: BTreeMap::new(),
            longest: 0,
        }
    }

    /// Whether the user made it, and so chose its features.
    pub(super) fn is_borrowed(&self) -> bool {
        self.owner.is_some()
    }

    /// A bit for each UCX memory type that it can handle.
    pub(super) fn memory_types(&self) -> Result<u64> {
        Ok(self.attributes()?.memory_types | 1 << UCS_MEMORY_TYPE_HOST)
    }

    fn attributes(&self) -> Result<ContextAttributes> {
        let field_mask = UCP_ATTR_FIELD_REQUEST_SIZE | UCP_ATTR_FIELD_MEMORY_TYPES;
        let mut attributes = ContextAttributes { field_mask, ..Default::default() };
        // SAFETY: the context is live, and the mask names only fields that we declare.
        let status = unsafe { (self.api.ucp_context_query)(self.handle, &mut attributes) };
        self.api.check("ucp_context_query", status).map(|()| attributes)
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
        // SAFETY: `errno` is this thread's, the context is live, and the caller vouches for the
        // bytes.
        let status = unsafe {
            *libc::__errno_location() = 0;
            (self.api.ucp_mem_map)(self.handle, &params, &mut handle)
        };
        if status != UCS_OK {
            let errno = start.and(io::Error::last_os_error().raw_os_error());
            return Err(Refusal { len, status, errno }.explain(self.api, self.cards));
        }
        // SAFETY: the handle was just made on this context, and nobody else has seen it.
        let (found, key) = unsafe {
            self.describe(handle).inspect_err(|_| {
                (self.api.ucp_mem_unmap)(self.handle, handle);
            })
        }?;
        let mapping = Mapping { start: start.unwrap_or(found), handle: Address::of(handle) };
        self.mappings.insert(mapping, Coverage { len, memory_type, is_closing: false });
        self.longest = self.longest.max(len);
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

    /// Gives its length.
    ///
    /// # Safety
    ///
    /// `map` made it, no request uses it, and if UCX allocated the bytes nothing uses them either.
    pub(super) unsafe fn unmap(&mut self, mapping: Mapping) -> Result<usize> {
        let len = self.mappings.get(&mapping).map_or(0, |it| it.len);
        if !self.allows_overlap {
            caches::invalidate(self.api, mapping.start, len);
        }
        // SAFETY: the caller vouches that the handle is live and idle.
        let status = unsafe { (self.api.ucp_mem_unmap)(self.handle, mapping.handle.as_ptr()) };
        self.api.check("ucp_mem_unmap", status)?;
        self.mappings.remove(&mapping);
        if self.shares_keys {
            // SAFETY: the context is live, and `self` is borrowed exclusively.
            unsafe { caches::sweep(self.api, self.handle) };
        }
        Ok(len)
    }

    /// The live mapping with this handle, which starts at or before `address`.
    pub(super) fn find(&self, address: Address, handle: Address) -> Option<Mapping> {
        let before = self.mappings.range(..=Mapping { start: address, handle });
        before.rev().map(|(&mapping, _)| mapping).find(|mapping| mapping.handle == handle)
    }

    /// The handle and the end of a mapping that holds all of `span`, if one of the nearest does.
    #[inline]
    pub(super) fn covering(&self, span: Span, memory_type: c_uint) -> Option<(Address, Address)> {
        let most = MOST_TRIED + span.len / BYTES_PER_TRY;
        let mut found = self.all_covering(span.address, span.len, most);
        let (mapping, coverage) = found.find(|(_, it)| it.memory_type == memory_type)?;
        Some((mapping.handle, mapping.start.offset(coverage.len)))
    }

    /// The handle of a mapping other than `mapping` that holds the `len` bytes at `start`.
    pub(super) fn other_covering(
        &self,
        mapping: Mapping,
        start: Address,
        len: usize,
    ) -> Option<Address> {
        let found = self.all_covering(start, len, usize::MAX);
        found.map(|(other, _)| other.handle).find(|&handle| handle != mapping.handle)
    }

    /// Whether each of the `len` bytes at `start` lies in some mapping other than `mapping`.
    pub(super) fn others_cover(&self, mapping: Mapping, start: Address, len: usize) -> bool {
        let further = |&at: &Address| {
            let others = self.all_covering(at, 1, usize::MAX).filter(|(it, _)| **it != mapping);
            others.map(|(other, coverage)| other.start.offset(coverage.len)).max()
        };
        std::iter::successors(Some(start), further).any(|at| at >= start.offset(len))
    }

    /// The open mappings that hold the `len` bytes at `start`, among the `most` nearest.
    #[inline]
    fn all_covering(
        &self,
        start: Address,
        len: usize,
        most: usize,
    ) -> impl Iterator<Item = (&Mapping, &Coverage)> {
        let last = Mapping { start, handle: Address(usize::MAX) };
        let end = start.0.saturating_add(len);
        (self.mappings.range(..=last).rev().take(most))
            .take_while(move |(mapping, _)| end - mapping.start.0 <= self.longest)
            .filter(move |(mapping, it)| end - mapping.start.0 <= it.len && !it.is_closing)
    }

    /// Keeps later transfers off a mapping.
    pub(super) fn close(&mut self, mapping: Mapping) {
        self.mappings.entry(mapping).and_modify(|it| it.is_closing = true);
    }

    /// Whether a transfer gives UCX the handle of its local side. Only a card needs it, and where
    /// mappings overlap it would tie the transfer to one that its caller knows nothing of.
    #[inline]
    pub(super) fn passes_handles(&self) -> bool {
        self.cards > 0 || !self.allows_overlap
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
