//! An SVG of a replay: bytes over time, who holds them, and a map of addresses over time.
//!
//! Its size does not grow with the trace: each panel draws a bounded number of shapes.

mod addresses;
mod bytes;
mod canvas;

use std::io::{Result, Write};

use self::canvas::{Canvas, FAILURE, LEFT, LIVE, WIDTH};
use super::diagnosis::Cause;
use super::holders::Holder;
use super::player::Played;
use super::report::Report;
use super::words::{counted, size};
use crate::trace::Trace;

const BYTES_PANEL: std::ops::Range<f64> = 100.0..340.0;
const HOLDERS_TOP: f64 = 405.0;
const MOST_HOLDERS: usize = 6;
const ROW: f64 = 19.0;
const LONGEST_BAR: f64 = 130.0;
const MAP_HEIGHT: f64 = 240.0;

/// The holders at one moment.
struct Table<'a> {
    title: String,
    colour: &'static str,
    live: u64,
    holders: &'a [Holder],
}

pub(super) fn draw(
    out: &mut dyn Write,
    trace: &Trace,
    played: &Played,
    report: &Report,
) -> Result<()> {
    let tables = tables(report);
    let rows: usize = tables.iter().map(|it| it.holders.len().min(MOST_HOLDERS) + 2).sum();
    let map_top = HOLDERS_TOP + ROW * rows as f64 + 15.0;
    let height = map_top + MAP_HEIGHT + 50.0;
    writeln!(
        out,
        r##"<svg xmlns="http://www.w3.org/2000/svg" width="960" height="{height}" viewBox="0 0 960 {height}" font-family="sans-serif" font-size="12" fill="#1a202c">
<rect width="960" height="{height}" fill="#fff"/>"##
    )?;
    let mut canvas = Canvas { out, ops: played.ops.max(1) };
    canvas.text(
        (LEFT, 28.0),
        r#"font-size="16" font-weight="bold""#,
        &shortened(&report.file, 80),
    )?;
    canvas.text((LEFT, 50.0), r#"font-size="13""#, &headline(report))?;
    bytes::draw(&mut canvas, &BYTES_PANEL, trace, played, report)?;
    canvas.time_axis(BYTES_PANEL.end)?;
    tables.iter().try_fold(HOLDERS_TOP, |top, table| table.draw(&mut canvas, top))?;
    addresses::draw(&mut canvas, &(map_top..map_top + MAP_HEIGHT), trace, played)?;
    canvas.time_axis(map_top + MAP_HEIGHT)?;
    writeln!(canvas.out, "</svg>")
}

fn headline(report: &Report) -> String {
    if let Some(stop) = &report.stop {
        let (request, live) = (size(stop.requested_bytes), size(stop.live_bytes));
        return format!(
            "The replay ran out of memory at id {}: it asked for {request} with {live} live.",
            stop.id
        );
    }
    let Some(oom) = report.ooms.last() else { return "The file records no failure.".into() };
    let cause = match oom.cause {
        Cause::TooBig => "The job was too big",
        Cause::ProbablyTooBig => "The job was probably too big",
        Cause::Fragmented => "The memory was fragmented",
        Cause::Capped => "The job met a cap",
    };
    let of_many = if report.ooms.len() > 1 {
        format!(", at the last of {} failures", report.ooms.len())
    } else {
        String::new()
    };
    format!(
        "{cause}{of_many}: a request for {} failed with {} live.",
        size(oom.requested_bytes),
        size(oom.live_bytes)
    )
}

/// Those at the peak, and at the last failure if that is another moment.
fn tables<'a>(report: &'a Report) -> Vec<Table<'a>> {
    let of_stop = report.stop.as_ref().map(|it| (it.after_operations, it.live_bytes, &it.holders));
    let of_oom = report.ooms.last().map(|it| (it.after_operations, it.live_bytes, &it.holders));
    let (peak, failure) = (report.peak_after_operations, of_stop.or(of_oom));
    let table = |moment: &str, colour, (after, live, holders): (usize, u64, &'a Vec<Holder>)| {
        let title = format!("Largest holders at {moment}, after {}", counted(after, "operation"));
        Table { title, colour, live, holders }
    };
    let is_one_moment = failure.is_some_and(|(after, ..)| after == peak);
    let moment = if is_one_moment { "the peak and the failure" } else { "the peak" };
    let at_peak = table(moment, LIVE, (peak, report.peak_live_bytes, &report.holders));
    let at_failure = failure.filter(|_| !is_one_moment).map(|it| table("the failure", FAILURE, it));
    [at_peak].into_iter().chain(at_failure).filter(|it| !it.holders.is_empty()).collect()
}

impl Table<'_> {
    /// Returns where the next one may start.
    fn draw(&self, canvas: &mut Canvas, mut y: f64) -> Result<f64> {
        canvas.text((LEFT, y), r#"font-weight="bold""#, &self.title)?;
        // The user's own code is listed first, but the largest must not be what is left out.
        let mut sizes: Vec<_> = self.holders.iter().map(|it| it.bytes).collect();
        sizes.sort_unstable_by(|a, b| b.cmp(a));
        let least = sizes.get(MOST_HOLDERS - 1).copied().unwrap_or(0);
        for holder in self.holders.iter().filter(|it| it.bytes >= least).take(MOST_HOLDERS) {
            y += ROW;
            let length = (LONGEST_BAR * holder.bytes as f64 / self.live.max(1) as f64)
                .clamp(1.0, LONGEST_BAR);
            canvas.text(
                (LEFT - 8.0, y),
                r#"text-anchor="end""#,
                &size(holder.bytes).to_string(),
            )?;
            canvas.rectangle((LEFT, y - 11.0), (LONGEST_BAR, 13.0), "#edf2f7")?;
            canvas.rectangle((LEFT, y - 11.0), (length, 13.0), self.colour)?;
            let inner = holder
                .inside
                .first()
                .map(|it| format!(", most through {}", shortened(&it.name, 45)));
            let room = ((WIDTH - LONGEST_BAR) / 6.6) as usize
                - inner.as_ref().map_or(0, |it| it.chars().count());
            let label = shortened(&holder.label(), room) + &inner.unwrap_or_default();
            canvas.text((LEFT + LONGEST_BAR + 10.0, y), "", &label)?;
        }
        Ok(y + 2.0 * ROW)
    }
}

/// The end of a name, which says more than the start of its path.
fn shortened(name: &str, most: usize) -> String {
    match name.chars().count().saturating_sub(most) {
        0 => name.into(),
        excess => ['…'].into_iter().chain(name.chars().skip(excess + 1)).collect(),
    }
}
