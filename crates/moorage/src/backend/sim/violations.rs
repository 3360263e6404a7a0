//! The log of misuse.

use std::fmt::Display;

/// A test that repeats a misuse learns nothing from more lines than this.
const MOST_LINES: usize = 1000;

#[derive(Debug, Default)]
pub(super) struct Violations {
    lines: Vec<String>,
    left_out: usize,
}

impl Violations {
    pub(super) fn add(&mut self, what: &str, misuse: impl Display) {
        if self.lines.len() < MOST_LINES {
            self.lines.push(format!("{what}: {misuse}"));
        } else {
            self.left_out += 1;
        }
    }

    pub(super) fn lines(&self) -> Vec<String> {
        let rest = (self.left_out > 0).then(|| format!("and {} more", self.left_out));
        self.lines.iter().cloned().chain(rest).collect()
    }
}
