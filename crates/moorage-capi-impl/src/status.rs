//! Status codes, the last error, and the boundary that no panic crosses.

use std::any::Any;
use std::cell::{Cell, RefCell};
use std::ffi::{CStr, CString, c_char};
use std::panic::{AssertUnwindSafe, catch_unwind};

use moorage::{Error, ErrorKind};

/// How a call ended. Later releases may add codes.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum moorage_status {
    /// It worked.
    MOORAGE_OK = 0,
    /// An argument is null, out of range, stale or malformed.
    MOORAGE_INVALID = 1,
    /// Memory, keys or a quota ran out.
    MOORAGE_OUT_OF_MEMORY = 2,
    /// A library, device or domain is missing.
    MOORAGE_UNAVAILABLE = 3,
    /// This memory or backend cannot do that.
    MOORAGE_UNSUPPORTED = 4,
    /// Something still uses it.
    MOORAGE_BUSY = 5,
    /// Time ran out.
    MOORAGE_TIMEOUT = 6,
    /// A ticket was abandoned, and its memory is in quarantine.
    MOORAGE_ABANDONED = 7,
    /// Another rank differed, failed or died.
    MOORAGE_PEER = 8,
    /// A driver, a domain or a callback failed.
    MOORAGE_DRIVER = 9,
    /// A bug in Moorage. Destroy the handles that the call was given.
    MOORAGE_INTERNAL = 10,
    /// The pool is asleep.
    MOORAGE_SUSPENDED = 11,
    /// A peer was recalled, so its transfer may have been cut short.
    MOORAGE_RECALLED = 12,
    /// Never returned. It keeps the type wide enough for later codes.
    MOORAGE_STATUS_MAX = 0x7fff_ffff,
}

pub(crate) struct Failure(pub(crate) moorage_status, pub(crate) String);

pub(crate) type Outcome<T = ()> = Result<T, Failure>;

pub(crate) fn invalid(message: impl Into<String>) -> Failure {
    Failure(moorage_status::MOORAGE_INVALID, message.into())
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        use moorage_status::*;
        crate::pool::shortage::keep_figures(&error);
        let status = match error.kind() {
            ErrorKind::OutOfMemory => MOORAGE_OUT_OF_MEMORY,
            ErrorKind::Unavailable => MOORAGE_UNAVAILABLE,
            ErrorKind::Unsupported => MOORAGE_UNSUPPORTED,
            ErrorKind::Busy | ErrorKind::Reentered => MOORAGE_BUSY,
            ErrorKind::Suspended => MOORAGE_SUSPENDED,
            ErrorKind::Timeout => MOORAGE_TIMEOUT,
            ErrorKind::Abandoned => MOORAGE_ABANDONED,
            ErrorKind::Peer => MOORAGE_PEER,
            ErrorKind::Recalled => MOORAGE_RECALLED,
            ErrorKind::Driver => MOORAGE_DRIVER,
            _ => MOORAGE_INVALID,
        };
        Self(status, error.to_string())
    }
}

impl From<moorage_range::Error> for Failure {
    fn from(error: moorage_range::Error) -> Self {
        use moorage_range::Error::{Bookkeeping, Exhausted};
        match error {
            Exhausted { .. } | Bookkeeping => {
                Self(moorage_status::MOORAGE_OUT_OF_MEMORY, error.to_string())
            }
            _ => invalid(error.to_string()),
        }
    }
}

/// Runs a user's callback, and gives its code and its cause as the library's error.
pub(crate) fn call_back(
    call: &'static str,
    requested: usize,
    callback: impl FnOnce() -> i32,
) -> moorage::Result<()> {
    // Callbacks may nest, and each has its own cause.
    let outer = swap_callback_error(None);
    let code = callback();
    let cause = swap_callback_error(outer);
    let detail = || cause.unwrap_or_else(|| "the callback failed".into());
    match code {
        0 => Ok(()),
        _ if code == moorage_status::MOORAGE_OUT_OF_MEMORY as i32 => {
            Err(Error::Exhausted { call, requested, detail: detail() })
        }
        _ => Err(Error::Driver { call, code: code.into(), detail: detail() }),
    }
}

fn swap_callback_error(cause: Option<String>) -> Option<String> {
    // A thread that is ending has nowhere to keep it.
    CALLBACK_ERROR.try_with(|kept| kept.replace(cause)).ok()?
}

/// Gives the cause of the failure that the running callback is about to return, for the error of the
/// call that it fails. Call it on the callback's thread. The text is copied, and null takes it back.
///
/// Callbacks return statuses, and errno values are none: ENOENT would be read as MOORAGE_OUT_OF_MEMORY,
/// and ENOMEM would not. Return MOORAGE_DRIVER, and give strerror's text here.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn moorage_set_callback_error(cause: *const c_char) {
    // SAFETY: `cause` is null or a C string.
    let cause = (!cause.is_null()).then(|| unsafe { CStr::from_ptr(cause) });
    swap_callback_error(cause.map(|it| it.to_string_lossy().into_owned()));
}

const LATE_ERROR_LEN: usize = 192;

thread_local! {
    static CALLBACK_ERROR: Cell<Option<String>> = const { Cell::new(None) };
    static LAST_ERROR: RefCell<CString> = RefCell::default();
    /// The start of the cause, once `LAST_ERROR` is destroyed. C++ destroys its static objects after that.
    static LATE_ERROR: Cell<[u8; LATE_ERROR_LEN]> = const { Cell::new([0; LATE_ERROR_LEN]) };
}

/// Runs the body of an exported function.
#[inline(always)]
pub(crate) fn guard(body: impl FnOnce() -> Outcome) -> moorage_status {
    match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(())) => moorage_status::MOORAGE_OK,
        Ok(Err(failure)) => report(failure),
        Err(panic) => report_panic(panic),
    }
}

#[cold]
#[inline(never)]
fn report_panic(panic: Box<dyn Any + Send>) -> moorage_status {
    let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref().copied());
    let message = format!("internal error: {}", text.unwrap_or("a panic"));
    report(Failure(moorage_status::MOORAGE_INTERNAL, message))
}

#[cold]
#[inline(never)]
fn report(Failure(status, message): Failure) -> moorage_status {
    let message = message.replace('\0', " ");
    let keep = |last: &RefCell<_>| last.replace(CString::new(&*message).unwrap_or_default());
    if LAST_ERROR.try_with(keep).is_err() {
        let (mut start, len) = ([0; LATE_ERROR_LEN], message.len().min(LATE_ERROR_LEN - 1));
        start[..len].copy_from_slice(&message.as_bytes()[..len]);
        LATE_ERROR.set(start);
    }
    status
}

/// Runs the body of a function that ends a handle, and has no status.
#[inline(always)]
pub(crate) fn destroy<T>(handle: T) {
    end(handle);
}

/// Drops `value`, and lets no panic out.
#[inline(always)]
pub(crate) fn end<T>(value: T) -> moorage_status {
    guard(
        #[inline(always)]
        || {
            drop(value);
            Ok(())
        },
    )
}

/// The cause of this thread's latest failure, or "". It lasts until the thread's next failure.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_last_error() -> *const c_char {
    let late = |_| LATE_ERROR.with(|late| late.as_ptr().cast_const().cast());
    LAST_ERROR.try_with(|last| last.borrow().as_ptr()).unwrap_or_else(late)
}

/// The library's version, such as "0.2.0".
#[unsafe(no_mangle)]
pub extern "C" fn moorage_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_callback_has_its_own_cause() {
        // SAFETY: it is a C string.
        let set = |cause: &CStr| unsafe { moorage_set_callback_error(cause.as_ptr()) };
        let text = |outcome: moorage::Result<()>| outcome.unwrap_err().to_string();
        set(c"from no callback");
        let outer = call_back("outer", 0, || {
            set(c"no link");
            assert_eq!(
                text(call_back("inner", 0, || 9)),
                "inner failed: the callback failed (code 9)"
            );
            9
        });
        assert_eq!(text(outer), "outer failed: no link (code 9)");
        assert!(text(call_back("next", 0, || 9)).contains("the callback failed"));
    }

    #[test]
    fn a_panic_becomes_a_status() {
        assert_eq!(
            guard(|| panic!("slot {} is empty", std::hint::black_box(3))),
            moorage_status::MOORAGE_INTERNAL
        );
        assert_eq!(LAST_ERROR.take().to_str(), Ok("internal error: slot 3 is empty"));
    }
}
