//! The checks that every source, queue and domain passes. Run them on your own, too.
//!
//! They move and verify real data, and need about 64 MiB of the memory under test. A check that
//! `RLIMIT_MEMLOCK` stops is skipped, with the limit as its reason.
//!
//! ```
//! use moorage::{Device, conformance::Report};
//!
//! let mut report = Report::new();
//! report.check_device(&Device::open("sim")?);
//! assert_eq!(report.failed(), 0, "{report}");
//! # Ok::<(), moorage::Error>(())
//! ```

mod domain;
mod lists;
mod probe;
mod queue;
mod report;
mod source;

pub use report::{Check, Outcome, Report};
