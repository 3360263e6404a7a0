//! The `tracing` events of a pool that grows, runs out and gives back. A warm request has none.

use moorage::{ByteSize, Device, Kind, Pool};

fn main() -> moorage::Result<()> {
    tracing_subscriber::fmt().with_max_level(tracing::Level::DEBUG).init();
    let pool = Pool::builder(Device::host().source(Kind::Host)?).limit(ByteSize::mib(8)).build()?;
    for _ in 0..1000 {
        drop(pool.alloc(1 << 20)?);
    }
    let held = pool.alloc(6 << 20)?;
    assert!(pool.alloc(6 << 20).is_err());
    drop(held);
    pool.trim().map(drop)
}
