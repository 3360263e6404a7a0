//! From one device's history and final state to a trace.

use anyhow::Result;
use foldhash::HashSet;

use super::gaps::Layout;
use super::{Action, Device, Entry};
use crate::trace::builder::{Builder, Keys};
use crate::trace::{BlindSpot, Oom, Trace};

/// What PyTorch had reserved before a history may pass that history's live bytes by this share. More
/// than that was for work which the file does not have.
const UNEXPLAINED_DIVISOR: u64 = 10;
/// Private pools may have this share of the reserved bytes idle without spoiling a comparison.
const PRIVATE_DIVISOR: u64 = 100;

pub(super) fn pair(device: &Device) -> Result<Trace> {
    let mut builder = Builder::new("PyTorch snapshot", Keys::Addresses);
    let (ending, reserved) = (device.ending(), reserved_over_time(device));
    let begins_midway = allocate_earlier_blocks(device, &mut builder)?;
    let peak = reserved.iter().copied().max().filter(|&peak| peak > 0);
    builder.trace.recorded_steps.set(0, reserved[0]);
    for (entry, &now) in device.history.iter().zip(&reserved[1..]) {
        let Entry { action, address, size, stream, site } = *entry;
        match action {
            Action::Alloc => builder.alloc(address.into(), size, stream.into(), site)?,
            Action::Oom { free } => {
                let oom = builder.oom(size);
                // A file that has lost its segments must not seem to have reserved less than was live.
                *oom = Oom { site, free, reserved: Some(now.max(oom.live)), ..*oom };
            }
            _ if action == ending => builder.free(address.into(), None, stream.into())?,
            _ => builder.trace.recorded_steps.set(builder.trace.ops.len(), now),
        }
    }
    // Under some settings, only the blocks that are still live have frames.
    for block in &device.blocks {
        if let Some(allocation) = builder.live(block.run.start.into()) {
            allocation.site = allocation.site.or(block.site);
        }
    }
    let mut trace = builder.finish();
    let layout = Layout::at_the_end(device);
    let unexplained = reserved[0].saturating_sub(trace.peak_live);
    trace.blind_spot = if device.history.len() <= 1 || trace.allocations.len() == trace.preexisting
    {
        Some(BlindSpot::NoHistory)
    } else if begins_midway || unexplained > trace.peak_live / UNEXPLAINED_DIVISOR {
        Some(BlindSpot::PartialHistory)
    } else {
        (layout.idle_in_private() > peak.unwrap_or(0) / PRIVATE_DIVISOR)
            .then_some(BlindSpot::PrivatePools)
    };
    layout.measure(device, &mut trace.ooms);
    Ok(Trace { recorded_reserved: peak, ..trace })
}

/// A block that is freed or still live without having been allocated was there before the history, and
/// is allocated first. Returns whether such a block shows that the history lacks a part of the job.
fn allocate_earlier_blocks(device: &Device, builder: &mut Builder) -> Result<bool> {
    let (ending, mut seen, mut begins_midway) = (device.ending(), HashSet::default(), false);
    for entry in device.history.iter().filter(|it| [Action::Alloc, ending].contains(&it.action)) {
        if seen.insert(entry.address) && entry.action == ending {
            builder.alloc(entry.address.into(), entry.size, entry.stream.into(), None)?;
            begins_midway = true;
        }
    }
    for block in device.blocks.iter().filter(|block| seen.insert(block.run.start)) {
        builder.alloc(block.run.start.into(), block.requested, block.stream.into(), None)?;
        // It has frames only if PyTorch was recording then, so its entry has been lost.
        begins_midway |= block.site.is_some();
    }
    builder.trace.preexisting = builder.trace.allocations.len();
    Ok(begins_midway)
}

/// The bytes before the history, and after each entry. Only those at its end are in the file.
fn reserved_over_time(device: &Device) -> Vec<u64> {
    let sizes = device.segments.iter().map(|it| it.run.end - it.run.start);
    let mut reserved = vec![sizes.fold(0, u64::saturating_add); device.history.len() + 1];
    for (index, entry) in device.history.iter().enumerate().rev() {
        let after = reserved[index + 1];
        reserved[index] = match entry.action {
            Action::Reserve => after.saturating_sub(entry.size),
            Action::Release { .. } => after.saturating_add(entry.size),
            _ => after,
        };
    }
    reserved
}
