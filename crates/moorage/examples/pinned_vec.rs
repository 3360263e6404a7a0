//! A `Vec` in pinned memory, through allocator-api2.

use allocator_api2::vec::Vec;
use moorage::interop::PoolAllocator;
use moorage::{Device, Kind, Pool};

fn main() -> moorage::Result<()> {
    let pinned = PoolAllocator::new(Pool::builder(Device::best()?.source(Kind::Pinned)?))?;
    for batch in 1..=100 {
        let mut tokens = Vec::new_in(pinned.clone());
        tokens.extend(0..batch * 100u64);
        assert_eq!(tokens.iter().sum::<u64>(), batch * 50 * (batch * 100 - 1));
    }
    let stats = pinned.stats();
    assert_eq!(stats.live, 0);
    println!("{} allocations took {} driver calls", stats.allocations, stats.driver_calls);
    Ok(())
}
