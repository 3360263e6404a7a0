//! What the commands print, and how they mark a failure as the user's.

use std::fmt::{self, Display};
use std::io::{ErrorKind, Write};

use anyhow::{Context, Result};
use serde::Serialize;

#[derive(Clone, Copy)]
pub(crate) struct Output {
    pub(crate) json: bool,
}

impl Output {
    pub(crate) fn print(self, report: &(impl Serialize + Display)) -> Result<()> {
        let text =
            if self.json { serde_json::to_string_pretty(report)? } else { report.to_string() };
        match writeln!(std::io::stdout(), "{}", text.trim_end()) {
            Err(cause) if cause.kind() == ErrorKind::BrokenPipe => Ok(()),
            outcome => outcome.context("cannot write the report"),
        }
    }
}

/// Bad usage or unreadable input, which ends the command with status 2.
#[derive(Debug)]
pub(crate) struct BadInput(String);

impl std::error::Error for BadInput {}

impl Display for BadInput {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

pub(crate) fn bad_input(cause: impl Display) -> anyhow::Error {
    BadInput(format!("{cause:#}")).into()
}

/// Escapes what a terminal would act on, or what would reorder or break the text around it.
pub(crate) fn printable(text: &str) -> String {
    let acts = |it: char| {
        it.is_control()
            || matches!(it, '\u{61C}' | '\u{200E}' | '\u{200F}' | '\u{2028}'..='\u{202E}')
            || matches!(it, '\u{2066}'..='\u{2069}' | '\u{FFFE}' | '\u{FFFF}')
    };
    text.chars()
        .map(|it| if acts(it) { it.escape_default().to_string() } else { it.into() })
        .collect()
}
