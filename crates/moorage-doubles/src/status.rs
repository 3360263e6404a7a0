//! How a call fails. Both drivers use these numbers.

use std::ffi::CStr;
use std::fmt::Display;

pub(crate) type Status = u32;
pub(crate) type Outcome<T = ()> = Result<T, Status>;

macro_rules! statuses {
    ($($name:ident = $number:literal $text:literal;)*) => {
        $(pub(crate) const $name: Status = $number;)*

        pub(crate) fn describe(status: Status) -> &'static CStr {
            match status {
                $($name => $text,)*
                _ => c"unknown error",
            }
        }
    };
}

statuses! {
    SUCCESS = 0 c"no error";
    INVALID_VALUE = 1 c"invalid argument";
    OUT_OF_MEMORY = 2 c"out of memory";
    NOT_INITIALIZED = 3 c"initialization error";
    STUB_LIBRARY = 34 c"the driver is a stub library";
    NO_DEVICE = 100 c"no device is detected";
    INVALID_DEVICE = 101 c"invalid device ordinal";
    INVALID_IMAGE = 200 c"device kernel image is invalid";
    INVALID_CONTEXT = 201 c"invalid device context";
    INVALID_HANDLE = 400 c"invalid resource handle";
    ILLEGAL_STATE = 401 c"the operation is not allowed in the present state";
    NOT_FOUND = 500 c"named symbol not found";
    NOT_READY = 600 c"device not ready";
    CONTEXT_DESTROYED = 709 c"context is destroyed";
    ALREADY_REGISTERED = 712 c"part or all of the range is already registered";
    NOT_REGISTERED = 713 c"the pointer is not of a registered range";
    NOT_PERMITTED = 800 c"operation not permitted";
    NOT_SUPPORTED = 801 c"operation not supported";
    CAPTURE_UNSUPPORTED = 900 c"operation not permitted when a stream is capturing";
    CAPTURE_INVALIDATED = 901 c"an earlier error spoiled the capture";
    CAPTURE_MERGE = 902 c"two captures would be merged";
    CAPTURE_UNMATCHED = 903 c"the capture did not begin on this stream";
    CAPTURE_UNJOINED = 904 c"the capture has work that was not joined";
    CAPTURE_ISOLATION = 905 c"dependency on uncaptured work";
    CAPTURE_IMPLICIT = 906 c"the legacy stream would depend on a capturing blocking stream";
    CAPTURED_EVENT = 907 c"the event was last recorded in a capturing stream";
    CAPTURE_WRONG_THREAD = 908 c"the capture began on another thread";
}

pub(crate) fn require(condition: bool, status: Status) -> Outcome {
    if condition { Ok(()) } else { Err(status) }
}

/// Ends the process, for a misuse that a real driver would not survive or not notice.
pub(crate) fn crash(misuse: impl Display) -> ! {
    eprintln!("driver double: {misuse}");
    std::process::abort()
}

/// The result of a call to the simulated device, which can only run out of memory.
pub(crate) fn simulated<T>(result: moorage::Result<T>) -> Outcome<T> {
    result.map_err(|error| match error {
        moorage::Error::Overflow { .. } => OUT_OF_MEMORY,
        _ if error.is_exhaustion() => OUT_OF_MEMORY,
        _ => crash(error),
    })
}
