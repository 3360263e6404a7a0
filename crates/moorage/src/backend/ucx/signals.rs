//! Taking back the signals that UCX claims as it loads.

use std::ffi::c_int;
use std::{env, mem, ptr};

use super::api::Api;

/// The settings with which a user asks for UCX's handlers.
const OPT_IN: [&str; 4] =
    ["UCX_HANDLE_ERRORS", "UCX_ERROR_SIGNALS", "UCX_DEBUG_SIGNO", "UCX_PROFILE_MODE"];

/// The signals that UCX handles by default.
const CLAIMED: [c_int; 5] = [libc::SIGHUP, libc::SIGILL, libc::SIGBUS, libc::SIGFPE, libc::SIGSEGV];

/// The handler of each signal in [`CLAIMED`].
pub(super) struct Handlers([libc::sighandler_t; CLAIMED.len()]);

impl Handlers {
    pub(super) fn now() -> Self {
        Self(CLAIMED.map(|signal| {
            // SAFETY: zeros are a valid `sigaction`, and without a new action the call only reads.
            unsafe {
                let mut action: libc::sigaction = mem::zeroed();
                libc::sigaction(signal, ptr::null(), &mut action);
                action.sa_sigaction
            }
        }))
    }

    /// Has UCX put back each handler that changed. None did if the program had loaded UCX itself.
    pub(super) fn restore(self, api: &Api) {
        let Some(disable) = api.ucs_debug_disable_signal else { return };
        if OPT_IN.iter().any(|name| env::var_os(name).is_some()) {
            return;
        }
        for ((signal, before), after) in CLAIMED.into_iter().zip(self.0).zip(Self::now().0) {
            if before != after {
                // SAFETY: it reinstalls the action that UCX saved, or warns if there is none.
                unsafe { disable(signal) };
            }
        }
    }
}
