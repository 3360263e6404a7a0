//! Recording what a pool does.

use std::fs;
use std::path::{Path, PathBuf};

use moorage::backend::sim::{Call, Sim};
use moorage::pool::Growth;
use moorage::{ByteSize, Result};

use crate::support::*;

const HEADER: &str = "op,id,size,stream\n";

fn scratch(name: &str) -> PathBuf {
    let folder = format!("{}/{name}-{}", env!("CARGO_TARGET_TMPDIR"), std::process::id());
    fs::create_dir_all(&folder).unwrap();
    folder.into()
}

fn rows(path: &Path) -> Vec<String> {
    let text = fs::read_to_string(path).unwrap();
    text.strip_prefix(HEADER).unwrap().lines().map(String::from).collect()
}

#[test]
fn each_allocation_and_free_is_a_row_with_its_stream() -> Result<()> {
    let (sim, folder) = (Sim::new(), scratch("rows"));
    let path = folder.join("run.csv");
    let pool = on_device(&sim, Growth::Pages).trace(&path).build()?;
    let (first, second) = (sim.stream()?, sim.stream()?);
    pool.warm_up(ByteSize(MIB))?;
    drop((pool.alloc(0)?, pool.alloc(100)?));
    let kept = pool.alloc(100)?;
    pool.alloc_on(3 * MIB, &first)?.fill(0, &second)?;
    pool.flush_trace()?;
    let so_far =
        ["alloc,0,100,0", "free,0,100,0", "alloc,1,100,0", "alloc,2,3145728,1", "free,2,3145728,2"];
    assert_eq!(rows(&path), so_far);
    drop((kept, pool));
    assert_eq!(rows(&path)[so_far.len()..], ["free,1,100,0"]);
    fs::remove_dir_all(folder).unwrap();
    Ok(())
}

#[test]
fn a_file_that_cannot_be_written_is_named() {
    let folder = scratch("unwritable");
    let path = folder.join("absent/run.csv");
    assert_fails(on_host(Growth::Pages).trace(path).build(), "absent/run.csv");
    fs::remove_dir_all(folder).unwrap();
}

#[test]
fn the_variable_gives_each_pool_a_file() {
    let pattern =
        format!("{}/variable-{}/run.csv", env!("CARGO_TARGET_TMPDIR"), std::process::id());
    let two_pools = || {
        let pattern = PathBuf::from(std::env::var_os("MOORAGE_TRACE").unwrap());
        fs::create_dir_all(pattern.parent().unwrap()).unwrap();
        [1, 2].into_iter().try_for_each(|len| {
            let pool = on_host(Growth::Pages).build()?;
            pool.alloc(len).map(drop)
        })
    };
    if crate::process::alone_with(&[("MOORAGE_TRACE", &pattern)], two_pools) {
        let folder = scratch("variable");
        assert_eq!(rows(&folder.join("run.csv")), ["alloc,0,1,0", "free,0,1,0"]);
        assert_eq!(rows(&folder.join("run.1.csv")), ["alloc,0,2,0", "free,0,2,0"]);
        fs::remove_dir_all(folder).unwrap();
    }
}

#[test]
fn a_block_that_is_refused_its_key_does_not_stay_live_in_the_trace() -> Result<()> {
    let (sim, folder) = (Sim::new(), scratch("keyless"));
    let (path, card) = (folder.join("run.csv"), sim.domain());
    let pool = on_device(&sim, Growth::Pages).require(card.domain()).trace(&path).build()?;
    let _failure = sim.fail_nth_of(Call::Register, 0);
    assert_fails(pool.alloc(MIB), "refused");
    drop(pool);
    assert_eq!(rows(&path), ["alloc,0,1048576,0", "free,0,1048576,0"]);
    fs::remove_dir_all(folder).unwrap();
    Ok(())
}
