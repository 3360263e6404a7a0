//! A cache that is registered with UCX and shared between processes, and that shrinks and sleeps.
//!
//! ```text
//! UCX_TLS=self,sm cargo run --example elastic_cache
//! UCX_TLS=tcp UCX_NET_DEVICES=lo cargo run --example elastic_cache
//! ```
//!
//! Start at [`server`], which owns the memory. [`peer`] reads and writes its blocks over UCX, as it
//! could from another machine, and [`neighbour`] maps them with no copy. Whoever receives bytes checks
//! them all. The server fails unless the kernel agrees that shrinking and sleeping gave memory back.

mod clients;
mod link;
mod neighbour;
mod order;
mod peer;
mod resident;
mod server;

use std::process::ExitCode;
use std::time::Duration;

use link::Link;

type Result<T, E = Box<dyn std::error::Error + Send + Sync>> = std::result::Result<T, E>;

/// Reached only when something is wrong.
const PATIENCE: Duration = Duration::from_secs(30);

/// What a buffer with this tag should hold. No two tags agree in any byte.
fn contents(tag: u8, len: usize) -> Vec<u8> {
    let period: Vec<_> = (0..251).map(|at| tag.wrapping_add(at)).collect();
    let mut bytes = period.repeat(len.div_ceil(period.len()));
    bytes.truncate(len);
    bytes
}

fn verify(tag: u8, bytes: &[u8]) -> Result<()> {
    if bytes != contents(tag, bytes.len()) {
        return Err(format!("the bytes with tag {tag} are corrupt").into());
    }
    Ok(())
}

fn run() -> Result<()> {
    match std::env::args_os().nth(1) {
        Some(role) if role == "peer" => return peer::run(&Link::to_parent()?),
        Some(role) if role == "neighbour" => return neighbour::run(&Link::to_parent()?),
        Some(_) => return Err("it takes no arguments".into()),
        None => {}
    }
    let (peer, neighbour) = (Link::spawn("peer")?, Link::spawn("neighbour")?);
    server::run(&peer.0, &neighbour.0)?;
    for (link, mut child) in [peer, neighbour] {
        link.finish();
        let status = child.wait()?;
        if !status.success() {
            return Err(format!("a client ended with {status}").into());
        }
    }
    Ok(())
}

fn main() -> ExitCode {
    run().inspect_err(|cause| eprintln!("elastic_cache: {cause}")).map_or(1, |()| 0).into()
}
