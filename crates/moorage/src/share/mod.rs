//! Mapping a loan into another process on the same machine.
//!
//! The owner builds a [shareable](crate::pool::PoolBuilder::shareable) pool,
//! [lends](crate::Buffer::lend) a buffer, and sends the descriptor by any means. Another process of
//! the same user opens that as an [`Import`]. The buffer comes back once its ticket is completed and
//! every import is dropped, or its process has ended.
//!
//! ```
//! use moorage::backend::host::Host;
//! use moorage::share::Import;
//! use moorage::{Access, Descriptor, Kind, Pool};
//!
//! // SAFETY: the importer below touches only what is on loan to it.
//! let pool = unsafe { Pool::builder(Host::source(Kind::Host)?).shareable() }.build()?;
//! let (loan, ticket) = pool.alloc(4096)?.lend(Access::REMOTE_WRITE)?;
//! let message = loan.descriptor().to_bytes();
//!
//! // Any process of this user could take the next two steps.
//! // SAFETY: the descriptor is the owner's, and nothing else uses the bytes.
//! let mut import =
//!     unsafe { Import::open(&Descriptor::from_bytes(&message)?, &Host::source(Kind::Host)?) }?;
//! import.write(0, b"hello")?;
//!
//! // SAFETY: no transport has the descriptor, and the loan itself waits for imports.
//! unsafe { ticket.complete() };
//! assert!(!loan.poll()?);
//! drop(import);
//! assert_eq!(&loan.wait()?.as_slice()?[..5], b"hello");
//! # Ok::<(), moorage::Error>(())
//! ```

// The pool's thread listens on a Unix socket, which the descriptor's key names. Each import is one
// connection to it, or *line*. The owner counts the mapping until the importer says that it has unmapped,
// or its process has ended.
//
// | File | Has |
// |---|---|
// | `protocol` | The key, and the messages of a connection |
// | `exporter` | What a pool holds |
// | `offers` | The loans that may be mapped, and when each comes back |
// | `server` | The pool's thread |
// | `connection` | The importer's end of a connection |
// | `import` | The mapping, and access to its bytes |

mod connection;
mod exporter;
mod import;
mod offers;
mod protocol;
mod server;

pub(crate) use exporter::Exporter;
pub use import::Import;
