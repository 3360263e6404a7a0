//! What the kernel says that this process holds, beside what its pools say.

use std::fmt::Display;

use moorage::{ByteSize, Pool};

use crate::Result;

/// Prints a row for each stage, with the sums of the pools' figures.
pub(crate) struct Table<'a>([&'a Pool; 3]);

/// The bytes that this process has in physical memory, but for those of files.
#[derive(Clone, Copy)]
pub(crate) struct Resident(usize);

impl<'a> Table<'a> {
    pub(crate) fn start(pools: [&'a Pool; 3]) -> Result<Self> {
        println!("{:8}{:>39}{:>26}", "", "the pools", "resident");
        print_row("stage", ["live", "reserved", "suspended", "anonymous", "shared"]);
        let table = Self(pools);
        table.row("started")?;
        Ok(table)
    }

    pub(crate) fn row(&self, stage: &str) -> Result<Resident> {
        let status = std::fs::read_to_string("/proc/self/status")?;
        let (anonymous, shared) = (figure(&status, "RssAnon:")?, figure(&status, "RssShmem:")?);
        let stats = self.0.map(Pool::stats);
        let live = stats.iter().map(|it| it.live).sum();
        let reserved = stats.iter().map(|it| it.reserved).sum();
        let suspended = stats.iter().map(|it| it.suspended).sum();
        print_row(stage, [live, reserved, suspended, anonymous, shared].map(ByteSize));
        Ok(Resident(anonymous + shared))
    }
}

impl Resident {
    /// Fails unless it is about `bytes` below `before`. The kernel's counts are rough, and the rest of the
    /// process uses memory too.
    pub(crate) fn check_fell(self, before: Self, bytes: usize) -> Result<()> {
        let fall = before.0.saturating_sub(self.0);
        if fall < bytes / 4 * 3 {
            let (fall, bytes) = (ByteSize(fall), ByteSize(bytes));
            return Err(format!("resident memory fell by {fall}, and not by {bytes}").into());
        }
        Ok(())
    }
}

fn print_row(stage: &str, cells: [impl Display; 5]) {
    println!("{stage:8}{}", cells.map(|cell| format!("{cell:>13}")).concat());
}

/// The bytes in a line such as `RssAnon:   1024 kB`.
fn figure(status: &str, name: &str) -> Result<usize> {
    let line = status.lines().find_map(|line| line.strip_prefix(name));
    let kib = line.ok_or(format!("the kernel reports no {name}"))?.trim_end_matches("kB");
    Ok(ByteSize::kib(kib.trim().parse()?).0)
}
