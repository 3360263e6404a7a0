//! A source of the user's own.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::sync::Arc;

use moorage::memory::{Allocation, Reservation, Source};
use moorage::{Address, Error, MemoryType, Result};

use super::{kind_of, moorage_device, moorage_source};
use crate::arguments::{create, read_versioned, required};
use crate::status::{Outcome, call_back, invalid, moorage_status};

/// Your own source. Callbacks return 0, or MOORAGE_OUT_OF_MEMORY if giving other memory back could
/// help, or any other code. They may block, and several may run at once.
/// An errno is no status: see moorage_set_callback_error.
#[repr(C)]
#[derive(Debug)]
pub struct moorage_source_callbacks {
    /// sizeof(moorage_source_callbacks).
    pub struct_size: usize,
    /// The first argument of each callback.
    pub context: *mut c_void,
    /// The power of two of which every size is a multiple. The default is 256.
    pub granularity: usize,
    /// The most bytes that it could ever supply. The default is unknown.
    pub capacity: usize,
    /// Sets `address` to `size` bytes at a multiple of `alignment`. It may set `token` too.
    pub allocate: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            size: usize,
            alignment: usize,
            address: *mut *mut c_void,
            token: *mut *mut c_void,
        ) -> c_int,
    >,
    /// Takes back what `allocate` gave. If it fails, the memory counts as lost.
    pub deallocate: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            address: *mut c_void,
            size: usize,
            token: *mut c_void,
        ) -> c_int,
    >,
    /// Called once no other callback will be, which can be after the handle is destroyed. May be null.
    pub release: Option<unsafe extern "C" fn(context: *mut c_void)>,
    /// The power of two in steps of which it can back a range of addresses. With one, the next four
    /// are needed too, and pools grow by pages. The default is that it cannot.
    pub page_size: usize,
    /// Sets `address` to a range of `size` addresses, at a multiple of `page`, with no memory yet.
    pub reserve: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            size: usize,
            page: usize,
            address: *mut *mut c_void,
        ) -> c_int,
    >,
    /// Backs a run of pages: all of them, or on failure none.
    pub commit: Option<
        unsafe extern "C" fn(context: *mut c_void, address: *mut c_void, size: usize) -> c_int,
    >,
    /// Gives back any run of pages, whichever calls backed them.
    pub decommit: Option<
        unsafe extern "C" fn(context: *mut c_void, address: *mut c_void, size: usize) -> c_int,
    >,
    /// Frees a whole range, with any pages that it still has.
    pub unreserve:
        Option<unsafe extern "C" fn(context: *mut c_void, address: *mut c_void, size: usize)>,
}

#[derive(Debug)]
struct Table(moorage_source_callbacks);

// SAFETY: the header says that callbacks may run on any thread.
unsafe impl Send for Table {}
// SAFETY: as above.
unsafe impl Sync for Table {}

impl Drop for Table {
    fn drop(&mut self) {
        // SAFETY: the user's own callback, with its context.
        self.0.release.inspect(|release| unsafe { release(self.0.context) });
    }
}

#[derive(Debug)]
struct UserSource(MemoryType, Arc<Table>);

#[derive(Debug)]
struct UserRange {
    table: Arc<Table>,
    address: Address,
    size: usize,
}

fn check_placed(address: Address, alignment: usize) -> Result<()> {
    if address.0 != 0 && address.0.is_multiple_of(alignment) {
        return Ok(());
    }
    let reason =
        format!("a callback gave {address}, where a multiple of {alignment} was asked for");
    Err(Error::Invalid { what: "source", reason })
}

// SAFETY: the callbacks keep the trait's promises, as the header asks.
unsafe impl Source for UserSource {
    fn memory_type(&self) -> MemoryType {
        self.0
    }

    fn granularity(&self) -> usize {
        self.1.0.granularity
    }

    fn capacity(&self) -> Option<usize> {
        Some(self.1.0.capacity).filter(|&capacity| capacity != 0)
    }

    fn allocate(&self, size: usize, alignment: usize) -> Result<Allocation> {
        let (table, mut address, mut token) =
            (&self.1.0, std::ptr::null_mut(), std::ptr::null_mut());
        call_back("allocate", size, || {
            // SAFETY: the user's own callback, with its context and two locals.
            table.allocate.map_or(-1, |allocate| unsafe {
                allocate(table.context, size, alignment, &mut address, &mut token)
            })
        })?;
        let allocation = Allocation::new(Address::of(address), size, Address::of(token).0);
        match check_placed(allocation.address, alignment) {
            Ok(()) => Ok(allocation),
            Err(cause) if address.is_null() => Err(cause),
            // SAFETY: it was just allocated, and nobody has seen it.
            Err(cause) => unsafe { self.release(allocation) }.and(Err(cause)),
        }
    }

    unsafe fn release(&self, allocation: Allocation) -> Result<()> {
        let (table, Allocation { address, len, token, .. }) = (&self.1.0, allocation);
        call_back("deallocate", len, || {
            // SAFETY: the user's own callback, with its context and what it allocated.
            table.deallocate.map_or(-1, |deallocate| unsafe {
                deallocate(table.context, address.as_ptr(), len, Address(token).as_ptr())
            })
        })
    }

    fn page_size(&self) -> Option<usize> {
        Some(self.1.0.page_size).filter(|&page| page != 0)
    }

    fn reserve(&self, size: usize, page: usize) -> Result<Box<dyn Reservation>> {
        let (table, mut address) = (&self.1.0, std::ptr::null_mut());
        let lacking = || Error::Unsupported("this source has no callbacks for pages".into());
        let reserve = table.reserve.ok_or_else(lacking)?;
        // SAFETY: the user's own callback, with its context and a local.
        call_back("reserve", size, || unsafe { reserve(table.context, size, page, &mut address) })?;
        let range = UserRange { table: Arc::clone(&self.1), address: Address::of(address), size };
        check_placed(range.address, page)?;
        Ok(Box::new(range))
    }
}

// SAFETY: the callbacks keep the trait's promises, as the header asks.
unsafe impl Reservation for UserRange {
    fn address(&self) -> Address {
        self.address
    }

    unsafe fn commit(&self, offset: usize, len: usize) -> Result<()> {
        let (table, start) = (&self.table.0, self.address.offset(offset).as_ptr());
        call_back("commit", len, || {
            // SAFETY: the user's own callback, with its context and pages of its range.
            table.commit.map_or(-1, |call| unsafe { call(table.context, start, len) })
        })
    }

    unsafe fn decommit(&self, offset: usize, len: usize) -> Result<()> {
        let (table, start) = (&self.table.0, self.address.offset(offset).as_ptr());
        call_back("decommit", len, || {
            // SAFETY: the user's own callback, with its context and pages of its range.
            table.decommit.map_or(-1, |call| unsafe { call(table.context, start, len) })
        })
    }
}

impl Drop for UserRange {
    fn drop(&mut self) {
        if let Some(unreserve) = self.table.0.unreserve.filter(|_| self.address.0 != 0) {
            // SAFETY: the user's own callback, with its context and its range.
            unsafe { unreserve(self.table.0.context, self.address.as_ptr(), self.size) };
        }
    }
}

fn check(table: &moorage_source_callbacks) -> Outcome {
    required(table.allocate, "allocate")?;
    required(table.deallocate, "deallocate")?;
    for (name, size) in [("granularity", table.granularity), ("page_size", table.page_size)] {
        if size != 0 && !size.is_power_of_two() {
            return Err(invalid(format!("{name} is {size}, which is no power of two")));
        }
    }
    let (reserve, unreserve) = (table.reserve.is_some(), table.unreserve.is_some());
    let paging = [reserve, table.commit.is_some(), table.decommit.is_some(), unreserve];
    if paging != [table.page_size != 0; 4] {
        return Err(invalid(
            "set all or none of page_size, reserve, commit, decommit and unreserve",
        ));
    }
    Ok(())
}

/// Makes a source of your own, whose memory is of one MOORAGE_KIND of `device`. The struct is copied.
/// If this fails, `release` is not called. Its pools can neither be shareable nor grant access.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn moorage_source_from_callbacks(
    device: Option<&moorage_device>,
    kind: u32,
    callbacks: *const moorage_source_callbacks,
    source: Option<&mut MaybeUninit<*mut moorage_source>>,
) -> moorage_status {
    create(source, || {
        let memory = required(device, "device")?.memory_type(kind_of(kind.into())?)?;
        required((!callbacks.is_null()).then_some(()), "callbacks")?;
        // SAFETY: `callbacks` has the size that it states.
        let mut table = unsafe { read_versioned(callbacks) }?;
        check(&table)?;
        if table.granularity == 0 {
            table.granularity = 256;
        }
        Ok(moorage_source(Arc::new(UserSource(memory, Arc::new(Table(table))))))
    })
}
