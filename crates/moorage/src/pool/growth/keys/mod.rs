//! The keys of a pool's memory.
//!
//! An *extent* is a run of the pool's memory with one registration in each domain. Every block that has
//! been placed lies wholly within some extent, and no extent has a page that is not mapped.
//!
//! A segment is one extent for life. Over pages, extents overlap: a block that lies within none gets a
//! new one, with a margin. Before pages go back, the extents over them are replaced by what is left of
//! them. That is not allowed for one that is *pinned*: a buffer has given out its keys, or the work of
//! such a buffer has not finished. A loan's pin ends with the loan, and any other *lasts* as its buffer
//! does. A pinned extent that is in a trim's way is *retired*: it gets no new pins, so that it can end.
//!
//! | File | Has |
//! |---|---|
//! | `extent.rs` | One extent, and the pins on it |
//! | `table.rs` | All extents of a pool, by address and by generation |
//! | `registrar/` | Choosing, making and ending the extents of pages, under the growth lock |
//! | `given.rs` | What one buffer of such a pool has given out |

mod extent;
mod given;
mod registrar;
mod table;

pub(in crate::pool) use self::extent::ExtentRecord;
pub(in crate::pool) use self::given::Given;
pub(in crate::pool) use self::registrar::Registrar;
pub(in crate::pool) use self::table::Extents;
use crate::error::Error;

const STUCK: Error = Error::Busy("a registration that could not be ended");
