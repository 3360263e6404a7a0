//! Two processes move the blocks of an attention cache over UCX, and one transfer is late.
//!
//! ```text
//! UCX_TLS=self,sm cargo run --example kv_transfer
//! UCX_TLS=tcp UCX_NET_DEVICES=lo cargo run --example kv_transfer
//! ```
//!
//! [`decode`] lends out empty blocks, and [`prefill`] writes into them. When one write does not
//! come in time, `decode` drops its loan and carries on. An ordinary allocator would hand those
//! bytes to the next request, whose data the late write would then destroy. Here the block stays
//! out of use until the write has landed.

mod decode;
mod link;
mod prefill;

use std::process::ExitCode;
use std::time::Duration;

use link::Link;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

const BLOCKS: u8 = 8;
const BLOCK_LEN: usize = 256 << 10;
/// The block that `prefill` holds back until it has sent all the others.
const LATE: u8 = 3;
/// Reached only when something is wrong.
const PATIENCE: Duration = Duration::from_secs(30);

/// What a block should hold. No two blocks agree in any byte.
fn contents(id: u8) -> Vec<u8> {
    (0..BLOCK_LEN).map(|at| ((at % 251) as u8).wrapping_add(id)).collect()
}

fn run() -> Result<()> {
    if std::env::args_os().nth(1).is_some_and(|role| role == "prefill") {
        return prefill::run(&Link::to_parent()?);
    }
    let (link, mut prefill) = Link::spawn("prefill")?;
    let decoded = decode::run(link);
    let status = prefill.wait()?;
    decoded?;
    if status.success() { Ok(()) } else { Err(format!("prefill ended with {status}").into()) }
}

fn main() -> ExitCode {
    run().inspect_err(|cause| eprintln!("kv_transfer: {cause}")).map_or(1, |()| 0).into()
}
