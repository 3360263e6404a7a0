//! The registration cache, for memory that no pool owns.

mod builder;
mod entry;
mod handle;
mod index;
mod watcher;

pub use builder::RegistrationCacheBuilder;
pub use handle::{CacheStats, Cached, RegistrationCache};
