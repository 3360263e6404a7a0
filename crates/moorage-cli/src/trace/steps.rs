//! A number of bytes that changes in the course of a trace.

/// Each value that it takes, with how many operations came before. It is 0 until the first.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Steps(Vec<(usize, u64)>);

impl Steps {
    /// `ops` never falls from one call to the next.
    pub(super) fn set(&mut self, ops: usize, bytes: u64) {
        if self.0.last().is_none_or(|&(_, last)| last != bytes) {
            self.0.push((ops, bytes));
        }
    }

    pub fn first(&self) -> u64 {
        self.0.first().map_or(0, |&(_, bytes)| bytes)
    }

    /// The highest value that it had between these `ops` and the next operation.
    pub fn after(&self, ops: usize) -> u64 {
        let [start, end] =
            [ops, ops + 1].map(|it| self.0.partition_point(|&(before, _)| before < it));
        self.0[start.saturating_sub(1)..end].iter().map(|&(_, bytes)| bytes).max().unwrap_or(0)
    }

    pub fn changes(&self) -> &[(usize, u64)] {
        &self.0
    }
}
