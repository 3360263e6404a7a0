//! What the kernel lists of this process's mappings.

use std::fs;

use super::Span;

impl Span {
    /// Whether every byte is mapped with rights that start so, such as "r" or "rw". `None` where
    /// `/proc` is hidden.
    pub(crate) fn is_mapped_with(self, wanted: &str) -> Option<bool> {
        let maps = fs::read("/proc/thread-self/maps").ok()?;
        let mut reached = self.address.0;
        for line in String::from_utf8_lossy(&maps).lines() {
            let (range, rights) = line.split_once(' ')?;
            let (start, end) = range.split_once('-')?;
            let [start, end] = [start, end].map(|it| usize::from_str_radix(it, 16).ok());
            if (start?..end?).contains(&reached) && rights.starts_with(wanted) {
                reached = end?;
            }
        }
        Some(reached - self.address.0 >= self.len)
    }
}
