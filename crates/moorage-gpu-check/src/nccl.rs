//! Pages for NCCL, looked at through the calls that NCCL makes of a buffer.

use anyhow::{Context, Result, bail, ensure};
use moorage::{ByteSize, Error, Kind, Pool};

use crate::MIB;
use crate::machine::{Machine, Skipped, expect};

const FILE: u32 = 1;
const FABRIC: u32 = 8;

pub(crate) fn pages(machine: &Machine) -> Result<String> {
    let source = match machine.gpu.source(Kind::Device)?.for_nccl() {
        Err(Error::Unsupported(why)) => bail!(Skipped(why)),
        source => source?,
    };
    let page = source.page_size().context("the source has no pages")?;
    let pool = Pool::builder(source).for_nccl().build()?;
    let (stream, mut types) = (machine.gpu.stream()?, 0);
    let mut buffers = [pool.alloc(4096)?, pool.alloc(5 * MIB)?, pool.alloc(100 * MIB)?];
    for buffer in &mut buffers {
        for mapping in machine.mappings_under(buffer)? {
            let (span, handle) = (mapping.span, machine.driver.handle_at(mapping.span.address)?);
            types = handle.types;
            ensure!(types & FILE != 0, "a page has the handle types {types:#x}");
            let numbers = buffer.address().0 | span.address.0 | span.len;
            ensure!(
                numbers.is_multiple_of(handle.recommended),
                "{span:?} or its buffer is off the granularity of {}",
                handle.recommended
            );
        }
        buffer.fill(3, &stream)?;
        expect(buffer, 3, &stream)?;
    }
    let fabric = if types & FABRIC != 0 { "with" } else { "without" };
    Ok(format!("pages of {} have file handles, {fabric} fabric handles", ByteSize(page)))
}
