//! A pooled buffer as `bytes::Bytes`, whose parts go their own ways without a copy.

use moorage::{Device, Kind, Pool};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let pool = Pool::builder(Device::host().source(Kind::Host)?).build()?;
    let mut buffer = pool.alloc(12)?;
    buffer.as_mut_slice()?.copy_from_slice(b"head|payload");
    let address = buffer.address();

    let mut message = buffer.into_bytes()?;
    let payload = message.split_off(5);
    assert_eq!((&payload[..], payload.as_ptr().addr()), (&b"payload"[..], address.0 + 5));
    drop(message);
    assert!(pool.stats().live > 0);
    drop(payload);
    assert_eq!(pool.stats().live, 0);
    println!("the buffer went back to its pool with its last part");
    Ok(())
}
