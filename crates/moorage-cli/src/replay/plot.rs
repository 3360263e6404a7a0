//! An SVG of a replay: live and reserved bytes over time, and a map of addresses over time.

use std::io::{Result, Write};
use std::ops::Range;

use crate::trace::Trace;
use moorage::ByteSize;

use super::player::History;

const LEFT: f64 = 90.0;
const COLUMNS: usize = 840;
const BYTES_PANEL: Range<f64> = 70.0..250.0;
const MAP_PANEL: Range<f64> = 300.0..580.0;
/// Only the buffers that cover most of the map are drawn, which bounds the file's size.
const MOST_RECTANGLES: usize = 4000;
/// The map leaves out unused stretches of addresses that are longer than this.
const LONGEST_GAP: usize = 2 << 20;
const LIVE: &str = "#2b6cb0";
const RESERVED: &str = "#dd6b20";
/// Each colour is for the sizes below its bound.
const SIZE_COLOURS: [(usize, &str, &str); 4] = [
    (1 << 20, "#38a169", "under 1 MiB"),
    (16 << 20, "#63b3ed", "under 16 MiB"),
    (128 << 20, "#2b6cb0", "under 128 MiB"),
    (usize::MAX, "#805ad5", "larger"),
];

struct Canvas<'a> {
    out: &'a mut dyn Write,
    ops: usize,
}

pub(super) fn draw(
    out: &mut dyn Write,
    name: &str,
    trace: &Trace,
    history: &History,
) -> Result<()> {
    let name = name.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
    writeln!(
        out,
        r##"<svg xmlns="http://www.w3.org/2000/svg" width="960" height="630" viewBox="0 0 960 630" font-family="sans-serif" font-size="12" fill="#1a202c">
<rect width="960" height="630" fill="#fff"/>
<text x="{LEFT}" y="28" font-size="16" font-weight="bold">{name}</text>"##
    )?;
    let mut canvas = Canvas { out, ops: trace.ops.len().max(1) };
    canvas.bytes_over_time(trace, history)?;
    canvas.address_map(trace, history)?;
    canvas.time_axis()?;
    writeln!(canvas.out, "</svg>")
}

fn height_in(panel: &Range<f64>, bytes: usize, top: usize) -> f64 {
    panel.end - (panel.end - panel.start) * bytes as f64 / top as f64
}

impl Canvas<'_> {
    fn x(&self, op: usize) -> f64 {
        LEFT + COLUMNS as f64 * op as f64 / self.ops as f64
    }

    fn text(&mut self, (x, y): (f64, f64), anchor: &str, text: &str) -> Result<()> {
        writeln!(self.out, r#"<text x="{x:.0}" y="{y:.0}" text-anchor="{anchor}">{text}</text>"#)
    }

    /// Draws a panel's title, legend and grid, and returns the bytes at its top.
    fn frame(
        &mut self,
        panel: &Range<f64>,
        title: &str,
        legend: &[(&str, &str)],
        most: usize,
    ) -> Result<usize> {
        self.text((LEFT, panel.start - 12.0), "start", title)?;
        for (place, (colour, label)) in legend.iter().rev().enumerate() {
            let (x, y) = (LEFT + COLUMNS as f64 - 75.0 - 115.0 * place as f64, panel.start - 22.0);
            writeln!(
                self.out,
                r#"<rect x="{x}" y="{y}" width="11" height="11" fill="{colour}"/>"#
            )?;
            self.text((x + 16.0, y + 10.0), "start", label)?;
        }
        let step = (most / 6).max(1).next_power_of_two();
        let top = most.max(1).next_multiple_of(step);
        for bytes in (0..=top).step_by(step) {
            let y = height_in(panel, bytes, top);
            writeln!(self.out, r##"<path d="M{LEFT} {y:.1}h{COLUMNS}" stroke="#e2e8f0"/>"##)?;
            self.text((LEFT - 8.0, y + 4.0), "end", &ByteSize(bytes).to_string())?;
        }
        Ok(top)
    }

    /// Each column shows the peak of its operations, so that no spike is lost.
    fn bytes_over_time(&mut self, trace: &Trace, history: &History) -> Result<()> {
        let columns = COLUMNS.min(self.ops);
        let (mut peaks, mut now) = (vec![[0; 2]; columns], [0, 0]);
        for (time, op) in trace.ops.iter().enumerate() {
            let (index, peak) = (op.allocation as usize, &mut peaks[time * columns / self.ops]);
            let size = trace.allocations[index].size;
            now = if op.is_free {
                [now[0] - size, now[1]]
            } else {
                [now[0] + size, history.reserved[index]]
            };
            *peak = [peak[0].max(now[0]), peak[1].max(now[1])];
        }
        let most = peaks.iter().flatten().copied().max().unwrap_or(0);
        let legend = [(LIVE, "live"), (RESERVED, "reserved")];
        let top = self.frame(&BYTES_PANEL, "Bytes", &legend, most)?;
        let steps = |series: usize| -> String {
            let step = |(column, peak): (usize, &[usize; 2])| {
                let right = LEFT + (COLUMNS * (column + 1)) as f64 / columns as f64;
                format!("V{:.1}H{right:.0}", height_in(&BYTES_PANEL, peak[series], top))
            };
            peaks.iter().enumerate().map(step).collect()
        };
        let (live, reserved, floor) = (steps(0), steps(1), BYTES_PANEL.end);
        writeln!(
            self.out,
            r#"<path d="M{LEFT} {floor}{live}V{floor}" fill="{LIVE}" opacity=".75"/>"#
        )?;
        writeln!(
            self.out,
            r#"<path d="M{LEFT} {floor}{reserved}" fill="none" stroke="{RESERVED}" stroke-width="2"/>"#
        )
    }

    fn address_map(&mut self, trace: &Trace, history: &History) -> Result<()> {
        let mut lives = vec![0..self.ops; trace.allocations.len()];
        for (time, op) in trace.ops.iter().enumerate() {
            let life = &mut lives[op.allocation as usize];
            if op.is_free { life.end = time } else { life.start = time }
        }
        let size = |index: usize| trace.allocations[index].size;
        let (offsets, extent) = pack(&history.addresses, size);
        let mut shown: Vec<_> = (0..lives.len()).collect();
        shown.sort_by_key(|&index| {
            std::cmp::Reverse(size(index) as u128 * lives[index].len() as u128)
        });
        shown.truncate(MOST_RECTANGLES);
        let title = match lives.len() {
            all if all > shown.len() => {
                format!("Addresses (the {} most visible of {all} buffers)", shown.len())
            }
            _ => "Addresses".into(),
        };
        let legend = SIZE_COLOURS.map(|(_, colour, label)| (colour, label));
        let top = self.frame(&MAP_PANEL, &title, &legend, extent)?;
        let mut bound_below = 0;
        for (bound, colour, _) in SIZE_COLOURS {
            write!(self.out, r##"<path fill="{colour}" stroke="#fff" stroke-width=".15" d=""##)?;
            for &index in shown.iter().filter(|&&index| (bound_below..bound).contains(&size(index)))
            {
                let [left, right] = [lives[index].start, lives[index].end].map(|op| self.x(op));
                let [low, high] =
                    [0, size(index)].map(|up| height_in(&MAP_PANEL, offsets[index] + up, top));
                write!(self.out, "M{left:.1} {low:.1}H{right:.1}V{high:.1}H{left:.1}z")?;
            }
            writeln!(self.out, r#""/>"#)?;
            bound_below = bound;
        }
        Ok(())
    }

    fn time_axis(&mut self) -> Result<()> {
        let decade = 10usize.pow((self.ops / 2).max(1).ilog10());
        let step = [1, 2, 5].map(|times| times * decade).into_iter().find(|it| self.ops / it <= 8);
        for op in (0..=self.ops).step_by(step.unwrap_or(decade)) {
            self.text((self.x(op), MAP_PANEL.end + 18.0), "middle", &op.to_string())?;
        }
        self.text((LEFT + COLUMNS as f64 / 2.0, MAP_PANEL.end + 38.0), "middle", "operations")
    }
}

/// Each buffer's offset once the long gaps between segments are closed, and the highest end.
fn pack(addresses: &[usize], size: impl Fn(usize) -> usize) -> (Vec<usize>, usize) {
    let mut by_address: Vec<_> = (0..addresses.len()).filter(|&index| size(index) > 0).collect();
    by_address.sort_unstable_by_key(|&index| addresses[index]);
    let (mut offsets, mut skipped, mut end) = (vec![0; addresses.len()], 0, 0);
    for index in by_address {
        let gap = addresses[index].saturating_sub(end);
        skipped += if gap > LONGEST_GAP { gap } else { 0 };
        offsets[index] = addresses[index] - skipped;
        end = end.max(addresses[index] + size(index));
    }
    (offsets, end - skipped)
}
