//! A KV-cache store under tokio, whose requests are cancelled at random and whose peer is killed.
//!
//! ```text
//! UCX_TLS=self,sm cargo run --example kv_store
//! UCX_TLS=tcp UCX_NET_DEVICES=lo cargo run --example kv_store
//! ```
//!
//! Start at [`store`], which has the life of one request. It computes the request's blocks behind a
//! shared prefix, offloads them to pinned memory, and lends them to a [`decoder`] in another process,
//! which writes a reply. [`remote`] is the store's side of a decoder, and outlives its death.
//!
//! Whoever receives bytes checks them all, and at the end every block must be back in its pool. The GPU
//! is the simulator, which runs its streams on threads; only [`model`] launches kernels on it.

mod channel;
mod decoder;
mod model;
mod remote;
mod store;

use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use moorage::backend::ucx::Ucx;
use tokio::io::unix::AsyncFd;
use tokio::task::JoinSet;

use self::model::Request;
use self::remote::Decoders;
use self::store::Store;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

const REQUESTS: u64 = 240;
/// Far more than the pools have blocks for, so most of them wait.
const AT_ONCE: usize = 24;

/// Opens UCX, and starts a task that serves it whenever it has work.
fn open_ucx() -> Result<Ucx> {
    let ucx = Ucx::builder().survive_tcp_resets().wakeups().open()?;
    // SAFETY: the value owns its file descriptor, which never changes.
    let wakeups = unsafe { AsyncFd::register(ucx.wakeups()?) }?;
    tokio::spawn(async move {
        while let Ok(mut ready) = wakeups.readable().await {
            ready.clear_ready();
            let Ok(()) = wakeups.get_ref().serve() else { break };
        }
    });
    Ok(ucx)
}

/// Serves a request, unless its client gives up first. Returns whether it was served.
async fn client(store: Arc<Store>, request: Request) -> Result<bool> {
    let patience = match fastrand::u8(..3) {
        0 => Duration::from_micros(1 << fastrand::u32(6..20)),
        _ => Duration::MAX,
    };
    let served = tokio::time::timeout(patience, store.serve(request)).await;
    Ok(served.ok().transpose()?.is_some())
}

async fn run() -> Result<()> {
    let ucx = open_ucx()?;
    let (decoders, listeners) = Decoders::start(&ucx).await?;
    let store = Arc::new(Store::new(&ucx, decoders)?);

    let (mut requests, mut clients, mut served) = ((0..REQUESTS).map(Request), JoinSet::new(), 0);
    loop {
        for request in requests.by_ref().take(AT_ONCE - clients.len()) {
            clients.spawn(client(Arc::clone(&store), request));
        }
        let Some(outcome) = clients.join_next().await else { break };
        served += u64::from(outcome??);
    }
    println!("{served} requests were served and verified, and {} cancelled", REQUESTS - served);

    // Without the store, the decoders answer what is left and then exit.
    let pools = Arc::into_inner(store).ok_or("a request still has the store")?.close();
    listeners.join_all().await.into_iter().collect::<Result<()>>()?;
    pools.check_all_came_back()
}

#[tokio::main(worker_threads = 2)]
async fn main() -> ExitCode {
    let outcome = match std::env::args().nth(1) {
        Some(role) => decoder::run(role == decoder::DOOMED).await,
        None => run().await,
    };
    outcome.inspect_err(|cause| eprintln!("kv_store: {cause}")).map_or(1, |()| 0).into()
}
