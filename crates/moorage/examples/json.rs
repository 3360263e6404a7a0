//! A descriptor, a list and a pool's statistics as JSON.

use moorage::backend::sim::Sim;
use moorage::pool::Stats;
use moorage::{Access, Descriptor, Kind, ListDescriptor, Pool};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let gpu = Sim::new();
    let builder = Pool::builder(gpu.source(Kind::Device)?);
    // SAFETY: there is no peer.
    let pool = unsafe { builder.expose(gpu.domain().domain(), Access::REMOTE_READ) }.build()?;
    let buffer = pool.alloc(4096)?;

    let descriptor = buffer.describe(Access::REMOTE_READ)?;
    let json = serde_json::to_string(&descriptor)?;
    assert_eq!(serde_json::from_str::<Descriptor>(&json)?, descriptor);
    assert!(serde_json::from_str::<Descriptor>(&json.replace(",0,", ",1,")).is_err());

    let list = ListDescriptor::from_descriptors(Access::REMOTE_READ, [&descriptor])?;
    let json = serde_json::to_string(&list)?;
    assert_eq!(serde_json::from_str::<ListDescriptor>(&json)?, list);
    assert!(serde_json::from_str::<Descriptor>(&json).is_err());

    let json = serde_json::to_string_pretty(&pool.stats())?;
    assert_eq!(serde_json::from_str::<Stats>(&json)?.live, 4096);
    println!("{json}");
    Ok(())
}
