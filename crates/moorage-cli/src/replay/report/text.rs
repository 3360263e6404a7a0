//! A report for people.

use std::fmt::{Display, Formatter, Result};

use super::{RecordedOom, Report, Stop};
use crate::replay::holders::Holder;
use crate::replay::words::{counted, size};

/// Of more failures, it shows the first and the last ones.
const MOST_OOMS: usize = 3;
const WIDTH: usize = 100;
const INDENT: &str = "                  ";

fn row(f: &mut Formatter, name: &str, value: impl Display) -> Result {
    writeln!(f, "{name:<18}{value}")
}

/// A row of sentences. Names from a file are never wrapped, so that they can be copied.
fn paragraph(f: &mut Formatter, name: &str, text: &str) -> Result {
    let lines = textwrap::wrap(text, WIDTH - INDENT.len());
    row(f, name, lines.join(&format!("\n{INDENT}")))
}

impl Display for Report<'_> {
    fn fmt(&self, f: &mut Formatter) -> Result {
        self.workload(f)?;
        self.footprint(f)?;
        self.costs(f)?;
        self.notes.iter().try_for_each(|note| paragraph(f, "note", note))?;
        let is_shown = |index: usize| index == 0 || self.ooms.len() - index < MOST_OOMS;
        let shown = || self.ooms.iter().enumerate().filter(|&(index, _)| is_shown(index));
        let mut failures = shown().map(|(_, oom)| oom.after_operations);
        let stop = self.stop.as_ref().map(|stop| stop.after_operations);
        let peak = self.peak_after_operations;
        if !self.holders.is_empty() && stop != Some(peak) && failures.all(|after| after != peak) {
            writeln!(f, "\nThe peak, after {}", counted(peak, "operation"))?;
            holders(f, &self.holders, self.peak_live_bytes, 0)?;
        }
        for (index, oom) in shown() {
            let (count, after) = (self.ooms.len(), counted(oom.after_operations, "operation"));
            let which =
                if count > 1 { format!(" ({} of {count})", index + 1) } else { String::new() };
            writeln!(f, "\nThe job ran out of memory{which}, after {after}")?;
            recorded_oom(f, oom)?;
            if index == 0 && count > MOST_OOMS {
                writeln!(
                    f,
                    "\n--json also has the {} between.",
                    counted(count - MOST_OOMS, "failure")
                )?;
            }
        }
        self.stop.iter().try_for_each(|it| self.stop(f, it))
    }
}

impl Report<'_> {
    fn workload(&self, f: &mut Formatter) -> Result {
        row(f, "trace", format_args!("{} ({})", self.file, self.format))?;
        if let [chosen, others @ ..] = self.trace_devices {
            let ran_out = if self.ooms.is_empty() { "" } else { ", which ran out of memory" };
            let choice = format!("; --trace-device can choose {}", others.join(", "));
            let choice = if others.is_empty() { "" } else { &choice };
            row(f, "recorded on", format_args!("{chosen}{ran_out}{choice}"))?;
        }
        row(f, "device", format_args!("{} ({} memory)", self.device, self.memory))?;
        if !self.domains.is_empty() {
            let note = match self.domains_without_overlap.join(", ") {
                names if names.is_empty() => names,
                names => format!(" (keys cannot overlap in {names})"),
            };
            row(f, "domains", format_args!("{}{note}", self.domains.join(", ")))?;
        }
        let (allocations, frees) =
            (counted(self.allocations, "allocation"), counted(self.frees, "free"));
        let until = if self.completed { "" } else { ", until the replay stopped" };
        row(f, "operations", format_args!("{allocations}, {frees}{until}"))?;
        if self.streams > 1 {
            row(f, "streams", self.streams)?;
        }
        Ok(())
    }

    fn footprint(&self, f: &mut Formatter) -> Result {
        let it = &self.comparison;
        let (live, ours) = (it.peak_live_with_baseline_bytes, it.peak_reserved_with_baseline_bytes);
        let has_baseline = live != self.peak_live_bytes || it.baseline_bytes > 0;
        let beside = |bytes: u64, with_baseline: u64| match has_baseline {
            true => format!("{}, or {} with the baseline", size(bytes), size(with_baseline)),
            false => size(bytes).to_string(),
        };
        let ratio = |bytes: u64| match bytes as f64 / live as f64 {
            _ if live == 0 => String::new(),
            ratio if it.comparable => format!(" ({ratio:.3} times live)"),
            // With no rival in the file, Moorage's own overhead can flatter nobody.
            ratio if it.pytorch_reserved_bytes.is_none() => {
                format!(" ({:.1}% above live)", 100.0 * (ratio - 1.0))
            }
            _ => String::new(),
        };
        if has_baseline {
            row(
                f,
                "baseline",
                format_args!("{} allocated before the profile began", size(it.baseline_bytes)),
            )?;
        }
        row(f, "peak live", beside(self.peak_live_bytes, live))?;
        row(f, "peak reserved", beside(self.peak_reserved_bytes, ours) + &ratio(ours))?;
        if let Some(limit) = self.limit_bytes {
            row(f, "limit", size(limit))?;
        }
        if let Some(limit) = self.smallest_limit_bytes {
            let sizes = beside(limit, limit.saturating_add(live - self.peak_live_bytes));
            row(f, "smallest limit", format_args!("{sizes} (--limit {limit})"))?;
        }
        if let Some(bytes) = it.pytorch_reserved_bytes {
            row(f, "PyTorch reserved", format_args!("{}{}", size(bytes), ratio(bytes)))?;
        }
        it.not_comparable_because
            .iter()
            .try_for_each(|reason| paragraph(f, "not comparable", reason))
    }

    fn costs(&self, f: &mut Formatter) -> Result {
        row(
            f,
            "driver calls",
            format_args!("{} ({} saved)", self.driver_calls, self.driver_calls_saved),
        )?;
        if self.registrations > 0 {
            let share = 100.0 * self.registrations as f64 / self.allocations.max(1) as f64;
            row(
                f,
                "registrations",
                format_args!("{} ({share:.2}% of allocations)", self.registrations),
            )?;
        }
        if let (Some(keys), Some(bytes)) = (self.peak_keys, self.peak_registered_bytes) {
            row(f, "peak keys", format_args!("{keys} in each domain"))?;
            let share = 100.0 * bytes as f64 / self.peak_live_bytes.max(1) as f64;
            row(f, "peak registered", format_args!("{} ({share:.0}% of live)", size(bytes)))?;
        }
        let included = if self.verified { "growth and verification" } else { "growth" };
        row(
            f,
            "time",
            format_args!("{:.0} ns per operation, {included} included", self.ns_per_op),
        )?;
        if self.verified {
            let keys = if self.domains.is_empty() { "" } else { ", and had a key in each domain" };
            row(f, "verified", format_args!("every buffer kept its stamps{keys}"))?;
        }
        Ok(())
    }

    fn stop(&self, f: &mut Formatter, stop: &Stop) -> Result {
        let (id, after, all) = (stop.id, stop.after_operations, self.trace_operations);
        writeln!(
            f,
            "\nThe replay ran out of memory at id {id}, after {after} of {}",
            counted(all, "operation")
        )?;
        request(f, stop.requested_bytes, stop.requested_at.as_deref())?;
        row(f, "  live", size(stop.live_bytes))?;
        row(f, "  reserved", size(stop.reserved_bytes))?;
        row(f, "  largest gap", size(stop.largest_gap_bytes))?;
        paragraph(f, "  why", &stop.explanation)?;
        holders(f, &stop.holders, stop.live_bytes, 0)
    }
}

fn request(f: &mut Formatter, bytes: u64, site: Option<&str>) -> Result {
    let site = site.map(|site| format!(", at {site}")).unwrap_or_default();
    row(f, "  requested", format_args!("{}{site}", size(bytes)))
}

fn recorded_oom(f: &mut Formatter, oom: &RecordedOom) -> Result {
    request(f, oom.requested_bytes, oom.requested_at.as_deref())?;
    row(f, "  live", size(oom.live_bytes))?;
    let figures = [
        ("  reserved", oom.reserved_bytes),
        ("  largest gap", oom.largest_gap_bytes),
        ("  free on device", oom.free_bytes),
    ];
    for (name, bytes) in figures {
        row(f, name, bytes.map_or("not in the file".into(), |bytes| size(bytes).to_string()))?;
    }
    paragraph(f, "  why", &oom.explanation)?;
    holders(f, &oom.holders, oom.live_bytes, oom.baseline_bytes)
}

fn holders(f: &mut Formatter, holders: &[Holder], live: u64, baseline: u64) -> Result {
    let mut line = |bytes: u64, name: &dyn Display| {
        let share = 100.0 * bytes as f64 / live.max(1) as f64;
        writeln!(f, "  {:>11} {share:>3.0}%  {name}", size(bytes))
    };
    for holder in holders {
        line(holder.bytes, &holder.label())?;
        for part in &holder.inside {
            line(part.bytes, &format_args!("  through {}", part.label()))?;
        }
    }
    let rest =
        live.saturating_sub(baseline).saturating_sub(holders.iter().map(|it| it.bytes).sum());
    let others = [(baseline, "the baseline"), (rest, "everything else")];
    others
        .into_iter()
        .filter(|&(bytes, _)| bytes > 0)
        .try_for_each(|(bytes, name)| line(bytes, &name))
}
