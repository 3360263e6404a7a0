//! The shapes, the text and the axes of a plot.

use std::io::{Result, Write};
use std::ops::Range;

use crate::replay::words::size;

pub(super) const LEFT: f64 = 90.0;
pub(super) const WIDTH: f64 = 840.0;
pub(super) const LIVE: &str = "#90c2ee";
pub(super) const FAILURE: &str = "#c53030";

pub(super) struct Canvas<'a> {
    pub(super) out: &'a mut dyn Write,
    /// The operations that its width stands for.
    pub(super) ops: usize,
}

/// A panel's vertical axis.
pub(super) struct Scale {
    panel: Range<f64>,
    top: u64,
}

impl Scale {
    /// What is above the panel is at its top.
    pub(super) fn y(&self, bytes: u64) -> f64 {
        let share = bytes.min(self.top) as f64 / self.top as f64;
        self.panel.end - (self.panel.end - self.panel.start) * share
    }

    pub(super) fn has(&self, bytes: u64) -> bool {
        bytes <= self.top
    }
}

impl Canvas<'_> {
    pub(super) fn x(&self, ops: usize) -> f64 {
        LEFT + WIDTH * ops as f64 / self.ops as f64
    }

    /// All text goes through here, so that no name from a file can become markup.
    pub(super) fn text(&mut self, (x, y): (f64, f64), style: &str, text: &str) -> Result<()> {
        let text = text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
        writeln!(self.out, r#"<text x="{x:.0}" y="{y:.0}" {style}>{text}</text>"#)
    }

    /// Text with a white rim, which can be read over lines.
    pub(super) fn label(
        &mut self,
        at: (f64, f64),
        anchor: &str,
        colour: &str,
        text: &str,
    ) -> Result<()> {
        let rim = r##"stroke="#fff" stroke-width="3" paint-order="stroke""##;
        self.text(at, &format!(r#"text-anchor="{anchor}" fill="{colour}" {rim}"#), text)
    }

    pub(super) fn rectangle(
        &mut self,
        (x, y): (f64, f64),
        (width, height): (f64, f64),
        colour: &str,
    ) -> Result<()> {
        writeln!(
            self.out,
            r#"<rect x="{x:.0}" y="{y:.0}" width="{width:.1}" height="{height}" fill="{colour}"/>"#
        )
    }

    pub(super) fn line(&mut self, path: &str, colour: &str, style: &str) -> Result<()> {
        writeln!(self.out, r#"<path d="{path}" fill="none" stroke="{colour}" {style}/>"#)
    }

    /// Draws a panel's title, its legend of colours and names, and a grid that reaches `most`.
    pub(super) fn frame(
        &mut self,
        panel: &Range<f64>,
        title: &str,
        legend: &[(&str, &str)],
        most: u64,
    ) -> Result<Scale> {
        self.text((LEFT, panel.start - 14.0), r#"font-weight="bold""#, title)?;
        let mut x = LEFT + WIDTH + 12.0;
        for (colour, name) in legend.iter().rev() {
            x -= 30.0 + 6.5 * name.len() as f64;
            self.rectangle((x, panel.start - 24.0), (11.0, 11.0), colour)?;
            self.text((x + 16.0, panel.start - 14.0), "", name)?;
        }
        let step = (most / 8).max(1).next_power_of_two();
        let top = most.max(1).checked_next_multiple_of(step).unwrap_or(most);
        let scale = Scale { panel: panel.clone(), top };
        for bytes in (0..=top).step_by(step as usize) {
            let y = scale.y(bytes);
            self.line(&format!("M{LEFT} {y:.1}h{WIDTH}"), "#e2e8f0", "")?;
            self.text((LEFT - 8.0, y + 4.0), r#"text-anchor="end""#, &size(bytes).to_string())?;
        }
        Ok(scale)
    }

    pub(super) fn time_axis(&mut self, y: f64) -> Result<()> {
        let decade = 10usize.pow((self.ops / 2).max(1).ilog10());
        let step = [1, 2, 5].map(|times| times * decade).into_iter().find(|it| self.ops / it <= 8);
        let centred = r#"text-anchor="middle""#;
        for ops in (0..=self.ops).step_by(step.unwrap_or(decade)) {
            self.text((self.x(ops), y + 18.0), centred, &ops.to_string())?;
        }
        self.text((LEFT + WIDTH / 2.0, y + 36.0), centred, "operations")
    }
}
