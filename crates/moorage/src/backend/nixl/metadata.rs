//! NIXL's metadata, as far as we read and write it.
//!
//! It is a prefix and then fields. Each is a tag, a length in 8 bytes, that many bytes and a bar. The
//! first field names the agent. NIXL does not document this, so all that is not as expected is refused.

use std::ffi::{CStr, CString};
use std::sync::Arc;

const PREFIX: &[u8] = b"nixlSerDes|";
const NAME_TAG: &[u8] = b"Agent";

/// What an agent says of its connections, or of one registration.
#[derive(Clone, Debug)]
pub(super) struct Metadata {
    pub(super) name: Arc<CStr>,
    /// The fields after the name.
    rest: Arc<[u8]>,
}

impl Metadata {
    pub(super) fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let (len, bytes) =
            bytes.strip_prefix(PREFIX)?.strip_prefix(NAME_TAG)?.split_first_chunk()?;
        let (name, bytes) = bytes.split_at_checked(usize::from_ne_bytes(*len))?;
        let rest = bytes.strip_prefix(b"|").filter(|rest| !rest.is_empty())?;
        Some(Self { name: CString::new(name).ok()?.into(), rest: rest.into() })
    }

    pub(super) fn to_bytes(&self) -> Vec<u8> {
        self.under(&self.name)
    }

    /// The same, as if from an agent named `alias`.
    pub(super) fn under(&self, alias: &CStr) -> Vec<u8> {
        [PREFIX, &field(NAME_TAG, alias.to_bytes()), &self.rest].concat()
    }
}

/// Metadata that ends where its list of memory should start. NIXL refuses it, and in doing so drops all
/// the keys of `alias` and keeps the connection.
pub(super) fn cut_short(alias: &CStr) -> Vec<u8> {
    let no_connections = field(b"Conns", &0_usize.to_ne_bytes());
    [PREFIX, &field(NAME_TAG, alias.to_bytes()), &no_connections, &field(b"", b"MemSection")]
        .concat()
}

fn field(tag: &[u8], value: &[u8]) -> Vec<u8> {
    [tag, &value.len().to_ne_bytes(), value, b"|"].concat()
}
