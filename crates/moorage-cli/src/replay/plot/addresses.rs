//! The panel that shows where each buffer lay, and for how long.

use std::io::Result;
use std::ops::{Range, RangeInclusive};

use super::canvas::Canvas;
use crate::replay::player::Played;
use crate::trace::Trace;

/// Only the buffers that cover most of the map are drawn, which bounds the file's size.
/// A long trace gets more of them, since each is thinner.
const RECTANGLES: RangeInclusive<usize> = 4000..=30_000;
const BUFFERS_PER_RECTANGLE: usize = 16;
/// The map leaves out unused stretches of addresses that are longer than this.
const LONGEST_GAP: usize = 2 << 20;
/// Each colour is for the sizes below its bound.
const SIZE_COLOURS: [(usize, &str, &str); 4] = [
    (1 << 20, "#38a169", "under 1 MiB"),
    (16 << 20, "#63b3ed", "under 16 MiB"),
    (128 << 20, "#2b6cb0", "under 128 MiB"),
    (usize::MAX, "#805ad5", "larger"),
];

pub(super) fn draw(
    canvas: &mut Canvas,
    panel: &Range<f64>,
    trace: &Trace,
    played: &Played,
) -> Result<()> {
    let addresses = &played.history.addresses;
    let mut lives = vec![0..played.ops; addresses.len()];
    for (time, op) in trace.ops[..played.ops].iter().enumerate() {
        let life = &mut lives[op.allocation as usize];
        if op.is_free { life.end = time } else { life.start = time }
    }
    let size = |index: usize| trace.allocations[index].size;
    let (offsets, extent) = pack(addresses, size);
    let mut shown: Vec<_> = (0..lives.len()).collect();
    shown.sort_by_key(|&index| std::cmp::Reverse(size(index) as u128 * lives[index].len() as u128));
    shown.truncate(
        (lives.len() / BUFFERS_PER_RECTANGLE).clamp(*RECTANGLES.start(), *RECTANGLES.end()),
    );
    let title = match lives.len() {
        all if all > shown.len() => {
            format!("Moorage's addresses ({} of {all} buffers)", shown.len())
        }
        _ => "Moorage's addresses".into(),
    };
    let legend = SIZE_COLOURS.map(|(_, colour, label)| (colour, label));
    let scale = canvas.frame(panel, &title, &legend, extent as u64)?;
    let (mut bound_below, rim) = (0, if shown.len() < 200 { 0.8 } else { 0.15 });
    for (bound, colour, _) in SIZE_COLOURS {
        write!(canvas.out, r##"<path fill="{colour}" stroke="#fff" stroke-width="{rim}" d=""##)?;
        for &index in shown.iter().filter(|&&index| (bound_below..bound).contains(&size(index))) {
            let [left, right] = [lives[index].start, lives[index].end].map(|op| canvas.x(op));
            let [low, high] = [0, size(index)].map(|up| scale.y((offsets[index] + up) as u64));
            write!(canvas.out, "M{left:.1} {low:.1}H{right:.1}V{high:.1}H{left:.1}z")?;
        }
        writeln!(canvas.out, r#""/>"#)?;
        bound_below = bound;
    }
    Ok(())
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
