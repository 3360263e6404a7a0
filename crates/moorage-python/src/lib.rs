//! `moorage._native`. It exports the C API too, so Python, PyTorch and C extensions share their pools.
//!
//! Two rules hold throughout. Whatever may block or reach a domain runs inside
//! [`blocking`](interpreter::blocking), since a domain written in Python needs the interpreter while its
//! pool is locked. And a Python program stands in for the `unsafe` caller of the Rust API: the docstrings
//! say what it promises when it exposes memory or completes a ticket.

// Its tests are in Python, and a test program would have no interpreter to link with.
#![cfg(not(test))]

mod arguments;
mod buffer;
mod command;
mod descriptor;
mod domain;
mod error;
mod exit;
mod fence;
mod fork;
mod interpreter;
mod loan;
mod pool;
mod stream;

use pyo3::prelude::*;

#[pymodule(name = "_native")]
mod native {
    #[pymodule_export]
    #[expect(non_upper_case_globals, reason = "this is its name in Python")]
    const __version__: &str = env!("CARGO_PKG_VERSION");

    #[pymodule_export]
    use crate::{
        buffer::{Buffer, Use, begin_use, copy_batch, import_buffer},
        command::run_command,
        descriptor::{Descriptor, ListDescriptor},
        exit::prepare_to_exit,
        fence::{Fence, Watch},
        loan::{Loan, Peer, Ticket, begin_loan},
        pool::{Budget, Pool, collect},
        stream::{CaptureScope, Stream},
    };
}
