//! Finding and opening devices and transports by name.

mod discovery;
mod handle;
mod holder;
mod transport;
mod unseen_work;

pub use discovery::Probe;
pub use handle::Device;
pub use transport::Transport;
pub use unseen_work::fences_of_unseen_work;

use crate::error::Error;

/// The error for a backend whose Cargo feature is off.
fn not_built(name: &str) -> Error {
    Error::Unavailable { name: name.into(), reason: format!("built without the `{name}` feature") }
}
