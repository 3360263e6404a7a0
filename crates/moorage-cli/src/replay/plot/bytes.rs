//! The panel of live and reserved bytes, with the limits, the peak and the failures.

use std::io::Result;
use std::ops::Range;

use super::canvas::{Canvas, FAILURE, LEFT, LIVE, Scale, WIDTH};
use crate::replay::player::Played;
use crate::replay::report::Report;
use crate::replay::words::size;
use crate::trace::{Steps, Trace};

const BASELINE: &str = "#cbd5e0";
const MOORAGE: &str = "#dd6b20";
const PYTORCH: &str = "#6b46c1";
const LIMIT: &str = "#4a5568";
/// A limit or a request that is further above the curves than this would flatten them.
const MOST_HEADROOM: u64 = 3;
/// More failures than this are drawn thin, so that they do not hide the curves.
const MOST_BOLD_FAILURES: usize = 30;
/// The room that a failure's label needs.
const LABEL_WIDTH: f64 = 170.0;

/// The highest value in each column of the panel, so that no spike is lost.
struct Curve(Vec<u64>);

/// A request that failed.
struct Failure {
    after: usize,
    live: u64,
    requested: u64,
}

impl Curve {
    /// `values` has one for each of the operations.
    fn of(ops: usize, values: impl Iterator<Item = u64>) -> Self {
        let mut columns = vec![0; ops.min(WIDTH as usize)];
        let count = columns.len();
        for (index, value) in (0..ops).zip(values) {
            let column = &mut columns[index * count / ops];
            *column = value.max(*column);
        }
        Self(columns)
    }

    fn highest(&self) -> u64 {
        self.0.iter().copied().max().unwrap_or(0)
    }

    fn path(&self, scale: &Scale) -> String {
        let step = |(column, &bytes): (usize, &u64)| {
            let right = LEFT + WIDTH * (column + 1) as f64 / self.0.len() as f64;
            format!("V{:.1}H{right:.1}", scale.y(bytes))
        };
        let start = scale.y(self.0.first().copied().unwrap_or(0));
        format!("M{LEFT} {start:.1}") + &self.0.iter().enumerate().map(step).collect::<String>()
    }

    fn fill(&self, canvas: &mut Canvas, scale: &Scale, colour: &str) -> Result<()> {
        let (path, floor) = (self.path(scale), scale.y(0));
        writeln!(canvas.out, r#"<path d="{path}V{floor}H{LEFT}z" fill="{colour}"/>"#)
    }
}

/// What PyTorch had reserved at each operation, or the most if that changed just before it.
fn recorded(steps: &Steps) -> impl Iterator<Item = u64> {
    let (mut changes, mut now) = (steps.changes().iter().peekable(), 0);
    (0..).map(move |ops| {
        let mut most = None;
        while let Some(&(_, bytes)) = changes.next_if(|&&(before, _)| before <= ops) {
            (now, most) = (bytes, most.max(Some(bytes)));
        }
        most.unwrap_or(now)
    })
}

pub(super) fn draw(
    canvas: &mut Canvas,
    panel: &Range<f64>,
    trace: &Trace,
    played: &Played,
    report: &Report,
) -> Result<()> {
    let on_baseline = |values: &mut dyn Iterator<Item = u64>| {
        Curve::of(canvas.ops, trace.on_baseline(values).take(played.ops))
    };
    let (baseline, live) =
        (on_baseline(&mut std::iter::repeat(0)), on_baseline(&mut trace.live_bytes()));
    let ours = on_baseline(&mut played.history.reserved_bytes(trace));
    let theirs = Curve::of(canvas.ops, recorded(&trace.recorded_steps));
    let (failures, limits) = (failures(trace, played, report), limits(trace, report));

    let curves = ours.highest().max(theirs.highest());
    let marks = failures.iter().map(|it| it.live.saturating_add(it.requested));
    let marks = marks.chain(limits.iter().map(|&(_, bytes)| bytes));
    let is_near = |&bytes: &u64| curves == 0 || bytes / MOST_HEADROOM <= curves;
    let met = report.limit_bytes.filter(|_| report.stop.is_some());
    let most = marks.filter(is_near).chain(met).fold(curves, u64::max);
    let name = if report.comparison.comparable {
        "PyTorch reserved"
    } else {
        "PyTorch reserved (not comparable)"
    };
    let legend = [
        (baseline.highest() > 0).then_some((BASELINE, "baseline")),
        Some((LIVE, "live")),
        Some((MOORAGE, "Moorage reserved")),
        (theirs.highest() > 0).then_some((PYTORCH, name)),
        (!failures.is_empty()).then_some((FAILURE, "out of memory")),
    ];
    let legend: Vec<_> = legend.into_iter().flatten().collect();
    // The margin leaves room for labels.
    let scale = canvas.frame(panel, "Bytes", &legend, most.saturating_add(most / 8))?;

    live.fill(canvas, &scale, LIVE)?;
    if baseline.highest() > 0 {
        baseline.fill(canvas, &scale, BASELINE)?;
    }
    // The wider line is behind, so that both show where they agree.
    if theirs.highest() > 0 {
        canvas.line(&theirs.path(&scale), PYTORCH, r#"stroke-width="3.5""#)?;
    }
    canvas.line(&ours.path(&scale), MOORAGE, r#"stroke-width="1.75""#)?;
    draw_limits(canvas, &scale, &limits)?;
    draw_failures(canvas, &scale, &failures)?;
    draw_peak(canvas, &scale, trace, report)
}

fn failures(trace: &Trace, played: &Played, report: &Report) -> Vec<Failure> {
    let recorded = report.ooms.iter().filter(|oom| oom.after_operations <= played.ops);
    let recorded = recorded.map(|it| (it.after_operations, it.live_bytes, it.requested_bytes));
    let stop = report.stop.iter().map(|it| {
        let live = it.live_bytes.saturating_add(trace.baseline.after(played.ops));
        (it.after_operations, live, it.requested_bytes)
    });
    recorded
        .chain(stop)
        .map(|(after, live, requested)| Failure { after, live, requested })
        .collect()
}

/// Each with its label. A pool's limit is drawn on top of the baseline, as its reserved bytes are.
fn limits(trace: &Trace, report: &Report) -> Vec<(String, u64)> {
    let baseline = trace.baseline.after(report.peak_after_operations);
    let of_job = report.ooms.last().and_then(|oom| oom.memory_bytes);
    let all = [
        ("limit", report.limit_bytes, baseline),
        ("smallest limit", report.smallest_limit_bytes, baseline),
        ("the job's memory", of_job, 0),
    ];
    let labelled = |(name, bytes, below): (&str, Option<u64>, u64)| {
        let place = if below > 0 { ", above the baseline" } else { "" };
        Some((format!("{name} {}{place}", size(bytes?)), bytes?.saturating_add(below)))
    };
    all.into_iter().filter_map(labelled).collect()
}

fn draw_limits(canvas: &mut Canvas, scale: &Scale, limits: &[(String, u64)]) -> Result<()> {
    // Side by side, since limits are often close together.
    let mut x = LEFT + 4.0;
    for (label, bytes) in limits {
        let y = scale.y(*bytes);
        if scale.has(*bytes) {
            canvas.line(&format!("M{LEFT} {y:.1}h{WIDTH}"), LIMIT, r#"stroke-dasharray="6 4""#)?;
        }
        let (label, y) = if scale.has(*bytes) {
            (label.clone(), y - 5.0)
        } else {
            (format!("↑ {label}"), y + 13.0)
        };
        canvas.label((x, y), "start", LIMIT, &label)?;
        x += 6.5 * label.len() as f64 + 20.0;
    }
    Ok(())
}

/// Each is a bar from the live bytes up by the request. A column gets one, and labels go from the last
/// backwards where there is room.
fn draw_failures(canvas: &mut Canvas, scale: &Scale, failures: &[Failure]) -> Result<()> {
    let is_crowded = failures.len() > MOST_BOLD_FAILURES;
    let style = if is_crowded { r#"opacity=".6""# } else { r#"stroke-width="5""# };
    let (mut drawn_at, mut labels) = (f64::INFINITY, Vec::<(f64, &Failure)>::new());
    for failure in failures.iter().rev() {
        let x = canvas.x(failure.after);
        if drawn_at - x >= 1.0 {
            let low = scale.y(failure.live);
            let high = scale.y(failure.live.saturating_add(failure.requested)).min(low - 6.0);
            canvas.line(&format!("M{x:.1} {low:.1}V{high:.1}"), FAILURE, style)?;
            drawn_at = x;
        }
        if labels.last().is_none_or(|(last, _)| !is_crowded && last - x >= 2.0 * LABEL_WIDTH) {
            labels.push((x, failure));
        }
    }
    let (floor, top) = (scale.y(0), scale.y(u64::MAX));
    labels.into_iter().try_for_each(|(x, failure)| {
        canvas.line(&format!("M{x:.1} {floor}V{top}"), FAILURE, r#"stroke-dasharray="2 2""#)?;
        let (x, anchor) =
            if x < LEFT + LABEL_WIDTH { (x + 7.0, "start") } else { (x - 7.0, "end") };
        let label = format!("no room for {}", size(failure.requested));
        canvas.label((x, top + 13.0), anchor, FAILURE, &label)
    })
}

fn draw_peak(canvas: &mut Canvas, scale: &Scale, trace: &Trace, report: &Report) -> Result<()> {
    let after = report.peak_after_operations;
    if after == 0 {
        return Ok(());
    }
    let bytes = report.peak_live_bytes.saturating_add(trace.baseline.after(after));
    let (x, y) = (canvas.x(after - 1).midpoint(canvas.x(after)), scale.y(bytes));
    writeln!(
        canvas.out,
        r##"<circle cx="{x:.1}" cy="{y:.1}" r="4" fill="#1a202c" stroke="#fff"/>"##
    )?;
    let (x, anchor) = if x < LEFT + WIDTH / 2.0 { (x + 8.0, "start") } else { (x - 8.0, "end") };
    let label = format!("peak live {}", size(bytes));
    canvas.label((x, (y + 17.0).min(scale.y(0) - 4.0)), anchor, "#1a202c", &label)
}
