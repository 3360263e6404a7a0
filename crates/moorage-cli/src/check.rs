//! `moorage check`.

use std::fmt;

use anyhow::{Result, ensure};
use moorage::conformance::{self, Outcome};
use serde::Serialize;

use crate::output::Output;
use crate::place::Place;

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    place: Place,
}

#[derive(Serialize)]
struct Report<'a> {
    device: &'a str,
    passed: usize,
    failed: usize,
    skipped: usize,
    checks: Vec<Check<'a>>,
    #[serde(skip)]
    whole: &'a conformance::Report,
}

#[derive(Serialize)]
struct Check<'a> {
    subject: &'a str,
    name: &'a str,
    outcome: &'a str,
    reason: Option<&'a str>,
}

pub(crate) fn run(args: &Args, output: Output) -> Result<()> {
    let device = args.place.device()?;
    let transports = args.place.transports(&device)?;
    let mut whole = conformance::Report::new();
    whole.check_device(&device);
    transports.iter().for_each(|transport| whole.check_transport(transport, &device));
    let checks = whole.checks().iter().map(|check| {
        let (outcome, reason) = match &check.outcome {
            Outcome::Passed => ("passed", None),
            Outcome::Failed(reason) => ("failed", Some(reason.as_str())),
            Outcome::Skipped(reason) => ("skipped", Some(reason.as_str())),
            _ => ("skipped", None),
        };
        Check { subject: &check.subject, name: check.name, outcome, reason }
    });
    let (passed, failed, skipped) = (whole.passed(), whole.failed(), whole.skipped());
    let checks = checks.collect();
    output.print(&Report {
        device: device.name(),
        passed,
        failed,
        skipped,
        checks,
        whole: &whole,
    })?;
    ensure!(failed == 0, "{failed} of the checks failed");
    Ok(())
}

impl fmt::Display for Report<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.whole.fmt(f)
    }
}
