//! The name under which a descriptor carries a key.

use std::ffi::CStr;
use std::fmt;
use std::ops::Deref;
use std::sync::Arc;

/// A domain's name. It is stored with a zero byte after it, so that C can borrow it as a string.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Name(Arc<str>);

impl Name {
    /// Says why the wire form has no room for it, if so.
    pub(super) fn check(&self) -> Result<(), String> {
        match self.len() {
            1..=255 => Ok(()),
            _ => Err(format!("the name {self:?} is not 1 to 255 bytes long")),
        }
    }

    /// It ends early if the name itself has a zero byte.
    pub(super) fn as_c_str(&self) -> &CStr {
        CStr::from_bytes_until_nul(self.0.as_bytes()).unwrap_or_default()
    }
}

impl From<&str> for Name {
    fn from(name: &str) -> Self {
        Self([name, "\0"].concat().into())
    }
}

impl Deref for Name {
    type Target = str;

    #[inline]
    fn deref(&self) -> &str {
        &self.0[..self.0.len() - 1]
    }
}

impl fmt::Debug for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (**self).fmt(f)
    }
}
