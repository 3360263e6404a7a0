//! A connection that is made of a user's callbacks.

use std::ffi::{c_char, c_int, c_void};
use std::mem::MaybeUninit;
use std::sync::Arc;
use std::time::Duration;

use moorage::memory::{RemoteAddress, Span};
use moorage::region::{Rma, Window};
use moorage::{Error, MemoryType};

use super::moorage_rma;
use crate::arguments::{Callbacks, Context, create, read_versioned, required, text};
use crate::region::memory::moorage_span;
use crate::status::{call_back, moorage_status};

/// Your own connection. Callbacks return 0, MOORAGE_TIMEOUT if they have a timeout and it ran out, or
/// any other code. A timeout is negative for ever. Moorage checks bounds, rights and alignment first.
/// An errno is no status: see moorage_set_callback_error.
#[repr(C)]
#[derive(Debug)]
pub struct moorage_rma_callbacks {
    /// sizeof(moorage_rma_callbacks).
    pub struct_size: usize,
    /// The name of the domain whose keys it takes. It is copied.
    pub domain_name: *const c_char,
    /// The first argument of each callback.
    pub context: *mut c_void,
    /// Unpacks a key for `size` bytes at the peer's `address`, and sets `unpacked`.
    pub open: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            key: *const c_void,
            key_size: usize,
            address: u64,
            size: usize,
            unpacked: *mut *mut c_void,
        ) -> c_int,
    >,
    /// Ends an unpacked key. May be null.
    pub close: Option<unsafe extern "C" fn(context: *mut c_void, unpacked: *mut c_void)>,
    /// Starts writing `local`, which has bytes, to the peer's `address`.
    pub put: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            unpacked: *mut c_void,
            local: *const moorage_span,
            address: u64,
        ) -> c_int,
    >,
    /// Starts reading from the peer's `address` into `local`, which has bytes.
    pub get: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            unpacked: *mut c_void,
            local: *const moorage_span,
            address: u64,
        ) -> c_int,
    >,
    /// Waits until all that was started with that key is complete on both sides. It must make progress
    /// even with a timeout of 0. It may be null if `put` and `get` are complete when they return.
    pub flush: Option<
        unsafe extern "C" fn(context: *mut c_void, unpacked: *mut c_void, timeout_ms: i64) -> c_int,
    >,
    /// Adds to a word, and sets `before` to what it held. May be null.
    pub fetch_add: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            unpacked: *mut c_void,
            address: u64,
            value: u64,
            timeout_ms: i64,
            before: *mut u64,
        ) -> c_int,
    >,
    /// Replaces a word if it holds `expected`, and sets `before` to what it held. May be null.
    pub compare_swap: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            unpacked: *mut c_void,
            address: u64,
            expected: u64,
            value: u64,
            timeout_ms: i64,
            before: *mut u64,
        ) -> c_int,
    >,
    /// Works without blocking. May be null.
    pub progress: Option<unsafe extern "C" fn(context: *mut c_void) -> c_int>,
    /// Called once no other callback will be, which can be after the handle is destroyed. May be null.
    pub release: Option<unsafe extern "C" fn(context: *mut c_void)>,
}

type Table = Callbacks<moorage_rma_callbacks>;

#[derive(Debug)]
struct UserRma {
    domain_name: String,
    table: Arc<Table>,
}

#[derive(Debug)]
struct UserWindow {
    table: Arc<Table>,
    unpacked: Context,
    start: RemoteAddress,
    len: usize,
}

type Copier = unsafe extern "C" fn(*mut c_void, *mut c_void, *const moorage_span, u64) -> c_int;

fn present<F>(callback: Option<F>, name: &str) -> moorage::Result<F> {
    callback.ok_or_else(|| Error::Unsupported(format!("the connection has no callback {name}")))
}

/// Runs a callback that has a timeout, which is rounded up to milliseconds.
fn timed(
    name: &'static str,
    timeout: Duration,
    call: impl FnOnce(i64) -> c_int,
) -> moorage::Result<()> {
    let milliseconds = timeout.as_nanos().div_ceil(1_000_000).try_into().unwrap_or(-1);
    call_back(name, 0, || call(milliseconds)).map_err(|cause| match cause {
        Error::Driver { code, .. } if code == moorage_status::MOORAGE_TIMEOUT as i64 => {
            Error::Timeout { what: name, after: timeout }
        }
        cause => cause,
    })
}

// SAFETY: the callbacks keep the trait's promises, as the header asks.
unsafe impl Rma for UserRma {
    fn domain_name(&self) -> &str {
        &self.domain_name
    }

    unsafe fn open(
        &self,
        key: &[u8],
        start: RemoteAddress,
        len: usize,
    ) -> moorage::Result<Box<dyn Window>> {
        let (table, mut unpacked) = (&self.table, std::ptr::null_mut());
        let open = present(table.open, "open")?;
        // SAFETY: the user's own callback, with its context.
        call_back("open", len, || unsafe {
            open(table.context, key.as_ptr().cast(), key.len(), start.0, len, &mut unpacked)
        })?;
        Ok(Box::new(UserWindow {
            table: Arc::clone(&self.table),
            unpacked: Context(unpacked),
            start,
            len,
        }))
    }

    fn progress(&self) -> moorage::Result<()> {
        let table = &self.table;
        // SAFETY: the user's own callback, with its context.
        call_back("progress", 0, || table.progress.map_or(0, |it| unsafe { it(table.context) }))
    }
}

impl UserWindow {
    /// The peer's address of the `len` bytes at `offset`, if they lie inside.
    fn address_of(&self, offset: usize, len: usize) -> moorage::Result<u64> {
        let whole = Span { address: moorage::Address(0), len: self.len, memory: MemoryType::HOST };
        whole.part(offset, len).map(|_| self.start.0 + offset as u64)
    }

    fn address_of_word(&self, offset: usize) -> moorage::Result<u64> {
        let address = self.address_of(offset, size_of::<u64>())?;
        if !address.is_multiple_of(8) {
            let reason = format!("{address:#x} is not a multiple of 8");
            return Err(Error::Invalid { what: "address of a word", reason });
        }
        Ok(address)
    }

    fn copy(
        &self,
        name: &'static str,
        callback: Option<Copier>,
        local: Span,
        offset: usize,
    ) -> moorage::Result<()> {
        let (callback, address) = (present(callback, name)?, self.address_of(offset, local.len)?);
        if local.len == 0 {
            return Ok(());
        }
        // SAFETY: the user's own callback, with its context and the key that it unpacked.
        call_back(name, local.len, || unsafe {
            callback(self.table.context, self.unpacked.0, &local.into(), address)
        })
    }
}

// SAFETY: the callbacks keep the trait's promises, as the header asks.
unsafe impl Window for UserWindow {
    unsafe fn put(&self, local: Span, offset: usize) -> moorage::Result<()> {
        self.copy("put", self.table.put, local, offset)
    }

    unsafe fn get(&self, local: Span, offset: usize) -> moorage::Result<()> {
        self.copy("get", self.table.get, local, offset)
    }

    unsafe fn fetch_add(
        &self,
        offset: usize,
        value: u64,
        timeout: Duration,
    ) -> moorage::Result<u64> {
        let (table, address, mut before) = (&self.table, self.address_of_word(offset)?, 0);
        let add = present(table.fetch_add, "fetch_add")?;
        // SAFETY: the user's own callback, with its context and the key that it unpacked.
        timed("fetch_add", timeout, |wait| unsafe {
            add(table.context, self.unpacked.0, address, value, wait, &mut before)
        })?;
        Ok(before)
    }

    unsafe fn compare_swap(
        &self,
        offset: usize,
        expected: u64,
        new: u64,
        timeout: Duration,
    ) -> moorage::Result<u64> {
        let (table, address, mut before) = (&self.table, self.address_of_word(offset)?, 0);
        let swap = present(table.compare_swap, "compare_swap")?;
        // SAFETY: the user's own callback, with its context and the key that it unpacked.
        timed("compare_swap", timeout, |wait| unsafe {
            swap(table.context, self.unpacked.0, address, expected, new, wait, &mut before)
        })?;
        Ok(before)
    }

    fn flush(&self, timeout: Duration) -> moorage::Result<()> {
        let table = &self.table;
        let Some(flush) = table.flush else { return Ok(()) };
        // SAFETY: the user's own callback, with its context and the key that it unpacked.
        timed("flush", timeout, |wait| unsafe { flush(table.context, self.unpacked.0, wait) })
    }
}

impl Drop for UserWindow {
    fn drop(&mut self) {
        let table = &self.table;
        // SAFETY: the user's own callback, with its context and the key that it unpacked.
        table.close.inspect(|close| unsafe { close(table.context, self.unpacked.0) });
    }
}

/// Makes a connection of your callbacks. It must not touch a local span after a flush that began later
/// has succeeded. After a failure `release` is not called.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn moorage_rma_create(
    callbacks: *const moorage_rma_callbacks,
    rma: Option<&mut MaybeUninit<*mut moorage_rma>>,
) -> moorage_status {
    create(rma, || {
        // SAFETY: `callbacks` is null or has the size that it states, and its name is a C string.
        let (name, table) = unsafe {
            let table = read_versioned(callbacks)?;
            (required(text(table.domain_name)?, "domain_name")?, table)
        };
        required(table.open, "open")?;
        required(table.put, "put")?;
        required(table.get, "get")?;
        // SAFETY: the header says that callbacks may run on any thread, and the name is copied.
        let table = unsafe { Table::new(table.context, table.release, table) };
        let rma: Arc<dyn Rma> = Arc::new(UserRma { domain_name: name.into(), table });
        Ok(rma.into())
    })
}
