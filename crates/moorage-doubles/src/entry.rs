//! What every exported function does around its body.

use std::cell::Cell;
use std::ffi::c_char;
use std::mem::MaybeUninit;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::control;
use crate::settings::SETTINGS;
use crate::status::*;

/// Exports one body under each name. It gives an [`Outcome`].
///
/// Callers keep the promises that the driver's header asks for, which is what the `SAFETY`
/// comments in these bodies rest on.
macro_rules! entries {
    ($(fn $($name:ident)|+ ($($parameters:tt)*) $body:block)*) => {
        $($crate::entry::entries!(@each [$($name)+] ($($parameters)*) $body);)*
    };
    (@each [$($name:ident)+] $parameters:tt $body:block) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name $parameters -> $crate::status::Status {
            $crate::entry::enter(stringify!($name), || $body)
        }
    )+};
}
pub(crate) use entries;

/// A pointer to a result.
#[repr(transparent)]
pub(crate) struct Out<'a, T>(Option<&'a mut MaybeUninit<T>>);

impl<T> Out<'_, T> {
    pub(crate) fn set(self, value: T) -> Outcome {
        self.0.ok_or(INVALID_VALUE)?.write(value);
        Ok(())
    }

    /// For a result that the caller may decline with a null pointer.
    pub(crate) fn offer(self, value: T) {
        let _ = self.set(value);
    }
}

static STARTED: AtomicBool = AtomicBool::new(false);

thread_local! {
    static LAST_ERROR: Cell<Status> = const { Cell::new(SUCCESS) };
    static IS_IN_CALLBACK: Cell<bool> = const { Cell::new(false) };
}

/// Runs a stream's callback, which may not call the driver.
pub(crate) fn as_callback(callback: impl FnOnce()) {
    IS_IN_CALLBACK.set(true);
    callback();
    IS_IN_CALLBACK.set(false);
}

pub(crate) fn enter(name: &'static str, body: impl FnOnce() -> Outcome) -> Status {
    static PROCESS: OnceLock<u32> = OnceLock::new();
    if *PROCESS.get_or_init(std::process::id) != std::process::id() {
        crash(format!("{name} was called in the child of a fork"));
    }
    if IS_IN_CALLBACK.get() {
        crash(format!("{name} was called from a stream's callback"));
    }
    let outcome = control::count(name).and_then(|()| {
        require(!SETTINGS.stub, STUB_LIBRARY)?;
        require(SETTINGS.gpus > 0, NO_DEVICE)?;
        // HIP starts by itself.
        if name == "cuInit" || name.starts_with("hip") {
            STARTED.store(true, Ordering::Relaxed);
        }
        require(STARTED.load(Ordering::Relaxed), NOT_INITIALIZED)?;
        body()
    });
    outcome.inspect_err(|&status| LAST_ERROR.set(status)).err().unwrap_or(SUCCESS)
}

#[unsafe(no_mangle)]
extern "C" fn hipPeekAtLastError() -> Status {
    LAST_ERROR.get()
}

#[unsafe(no_mangle)]
extern "C" fn hipGetLastError() -> Status {
    LAST_ERROR.replace(SUCCESS)
}

#[unsafe(no_mangle)]
extern "C" fn hipGetErrorString(status: Status) -> *const c_char {
    describe(status).as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn cuGetErrorString(status: Status, text: Out<*const c_char>) -> Status {
    text.set(describe(status).as_ptr()).err().unwrap_or(SUCCESS)
}

#[unsafe(no_mangle)]
extern "C" fn cuGetErrorName(status: Status, text: Out<*const c_char>) -> Status {
    cuGetErrorString(status, text)
}
