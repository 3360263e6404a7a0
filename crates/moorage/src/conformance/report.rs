//! Running checks, and keeping their outcomes.

use std::fmt;
use std::sync::Arc;

use super::probe::{Stop, Verdict};
use super::{domain, queue, source};
use crate::backend::host::Host;
use crate::device::{Device, Transport};
use crate::error::{Error, Result};
use crate::memory::{Kind, Source};
use crate::stream::Stream;

/// How one check ended.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Outcome {
    /// It held.
    Passed,
    /// It did not hold, for this reason.
    Failed(String),
    /// It does not apply, for this reason.
    Skipped(String),
}

/// One check of one thing.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Check {
    /// What was checked.
    pub subject: String,
    /// What should hold.
    pub name: &'static str,
    /// Whether it did.
    pub outcome: Outcome,
}

/// The outcomes of the checks that were run so far.
#[derive(Clone, Debug, Default)]
pub struct Report(Vec<Check>);

impl Report {
    /// A report of no checks.
    pub fn new() -> Self {
        Self::default()
    }

    /// Checks a source. `stream` must reach its memory.
    pub fn check_source(&mut self, subject: &str, source: &Arc<dyn Source>, stream: &Stream) {
        for (name, check) in source::CHECKS {
            self.note(subject, name, check(source, stream));
        }
    }

    /// Checks a queue, of which `new_stream` makes as many as needed, on `source`'s memory.
    pub fn check_queue(
        &mut self,
        subject: &str,
        source: &Arc<dyn Source>,
        new_stream: impl Fn() -> Result<Stream>,
    ) {
        for (name, check) in queue::CHECKS {
            let streams = new_stream().and_then(|first| Ok([first, new_stream()?]));
            self.note(
                subject,
                name,
                streams.map_err(Stop::from).and_then(|two| check(source, two)),
            );
        }
    }

    /// Checks a domain on `source`'s memory, which `stream` must reach.
    pub fn check_domain(
        &mut self,
        subject: &str,
        transport: &Transport,
        source: &Arc<dyn Source>,
        stream: &Stream,
    ) {
        for (name, check) in domain::CHECKS {
            self.note(subject, name, check(transport, source, stream));
        }
    }

    /// Checks each source of a device, and its queue.
    pub fn check_device(&mut self, device: &Device) {
        let name = device.name();
        let checked = device.stream().and_then(|stream| {
            for (label, source) in sources(device) {
                let subject = format!("{name} {label}");
                match source {
                    Ok(source) => self.check_source(&subject, &source, &stream),
                    Err(Error::Unsupported(why)) => {
                        self.note(&subject, "opens", Err(Stop::Skip(why)))
                    }
                    Err(cause) => self.note(&subject, "opens", Err(cause.into())),
                }
            }
            let native = device.source(device.native_kind())?;
            self.check_queue(&format!("{name} streams"), &native, || device.stream());
            Ok(())
        });
        self.note(name, "opens", checked.map_err(Stop::from));
    }

    /// Checks a transport's own source, and its domain on the host's memory and on `device`'s.
    pub fn check_transport(&mut self, transport: &Transport, device: &Device) {
        let name = transport.domain.name();
        if let Some(source) = &transport.source {
            self.check_source(&format!("{name} memory"), source, &Host::stream());
        }
        let required_source = transport.source.clone().filter(|_| transport.is_exclusive);
        let mut places = vec![(Device::host(), required_source)];
        places.extend((device.native_kind() != Kind::Host).then(|| (device.clone(), None)));
        for (place, source) in places {
            let subject = format!("{name} domain on {}", place.name());
            let source = source.map_or_else(|| place.source(place.native_kind()), Ok);
            match source.and_then(|source| Ok((source, place.stream()?))) {
                Ok((source, stream)) if transport.domain.supports(source.memory_type()) => {
                    self.check_domain(&subject, transport, &source, &stream);
                }
                Ok((source, _)) => {
                    let why = format!("it does not register {} memory", source.memory_type());
                    self.note(&subject, "registers", Err(Stop::Skip(why)));
                }
                Err(cause) => self.note(&subject, "opens", Err(cause.into())),
            }
        }
    }

    fn note(&mut self, subject: &str, name: &'static str, verdict: Verdict) {
        let outcome = match verdict {
            Ok(()) => Outcome::Passed,
            Err(Stop::Fail(reason)) => Outcome::Failed(reason),
            Err(Stop::Skip(reason)) => Outcome::Skipped(reason),
        };
        self.0.push(Check { subject: subject.into(), name, outcome });
    }

    /// Every check, in the order run.
    pub fn checks(&self) -> &[Check] {
        &self.0
    }

    /// How many held.
    pub fn passed(&self) -> usize {
        self.0.iter().filter(|check| check.outcome == Outcome::Passed).count()
    }

    /// How many did not hold.
    pub fn failed(&self) -> usize {
        self.0.iter().filter(|check| matches!(check.outcome, Outcome::Failed(_))).count()
    }

    /// How many did not apply.
    pub fn skipped(&self) -> usize {
        self.0.len() - self.passed() - self.failed()
    }
}

fn sources(device: &Device) -> Vec<(String, Result<Arc<dyn Source>>)> {
    let kinds: &[Kind] = match device.native_kind() {
        Kind::Host => &[Kind::Host, Kind::Pinned],
        _ => &[Kind::Device, Kind::Pinned, Kind::Managed],
    };
    let plain = kinds.iter().map(|&kind| (format!("{kind} memory"), device.source(kind)));
    #[cfg(any(feature = "cuda", feature = "hip"))]
    let plain = plain.chain(device.as_gpu().into_iter().flat_map(|gpu| {
        use crate::backend::gpu::Variant::*;
        [WriteCombined, DriverPool, FineGrained, Uncached]
            .map(|it| (format!("{it:?} memory"), gpu.variant(it)))
    }));
    plain.collect()
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for Check { subject, name, outcome } in &self.0 {
            match outcome {
                Outcome::Passed => writeln!(f, "ok       {subject}: {name}"),
                Outcome::Failed(why) => writeln!(f, "FAILED   {subject}: {name}: {why}"),
                Outcome::Skipped(why) => writeln!(f, "skipped  {subject}: {name}: {why}"),
            }?;
        }
        write!(f, "{} passed, {} failed, {} skipped", self.passed(), self.failed(), self.skipped())
    }
}
