//! How much a pool may reserve before it should give back idle memory in exchange for new.
//!
//! Such an exchange is a *trade*. It keeps the footprint near the live bytes, at the price of driver
//! calls.

use super::Backing;

/// The reserved bytes may pass the live ones by this share without a trade, or by this many bytes.
/// Segments and registered pages get more, since each trade also costs registrations.
const SLACK_DIVISOR: usize = 256;
const SLACK_DIVISOR_OF_REGISTERED_PAGES: usize = 128;
const LEAST_SLACK_OF_PAGES: usize = 2 << 20;
const LEAST_SLACK_OF_SEGMENTS: usize = 8 << 20;
/// A pool that trades more often than this has sizes which never repeat. Each further trade buys it
/// some slack, up to a bound, so that a small pool soon stops calling its driver.
const FREE_TRADES: usize = 64;
const SLACK_PER_TRADE: usize = 512 << 10;
const MOST_BOUGHT_SLACK: usize = 256 << 20;

/// Its figures are those since the last trim.
pub(in crate::pool) struct Watermark {
    peak_reserved: usize,
    /// The most bytes in use that growth has seen.
    peak_in_use: usize,
    trades: usize,
    least_slack: usize,
    slack_divisor: usize,
}

impl Watermark {
    pub(in crate::pool) fn of(backing: &Backing) -> Self {
        let (least_slack, slack_divisor) = match backing {
            Backing::Pages(pages) if pages.paging.registrar.is_some() => {
                (LEAST_SLACK_OF_PAGES, SLACK_DIVISOR_OF_REGISTERED_PAGES)
            }
            Backing::Pages(_) => (LEAST_SLACK_OF_PAGES, SLACK_DIVISOR),
            Backing::Segments(_) => (LEAST_SLACK_OF_SEGMENTS, SLACK_DIVISOR),
        };
        Self { peak_reserved: 0, peak_in_use: 0, trades: 0, least_slack, slack_divisor }
    }

    /// The bytes to give back before growing from `reserved` by `more`, to have `in_use` in use.
    pub(in crate::pool) fn excess(&mut self, reserved: usize, more: usize, in_use: usize) -> usize {
        self.peak_reserved = self.peak_reserved.max(reserved);
        self.peak_in_use = self.peak_in_use.max(in_use);
        let bought = self.trades.saturating_sub(FREE_TRADES).saturating_mul(SLACK_PER_TRADE);
        let slack = (self.peak_in_use / self.slack_divisor).max(self.least_slack)
            + bought.min(MOST_BOUGHT_SLACK);
        let allowed = self.peak_reserved.max(self.peak_in_use.saturating_add(slack));
        reserved.saturating_add(more).saturating_sub(allowed)
    }

    pub(in crate::pool) fn note_trade(&mut self) {
        self.trades += 1;
    }
}
