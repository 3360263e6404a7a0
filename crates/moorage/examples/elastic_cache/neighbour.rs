//! The process that maps the server's memory. It needs no transport, and copies nothing.

use moorage::Kind;
use moorage::backend::host::Host;
use moorage::share::Import;

use crate::link::Link;
use crate::order::{DONE, Order};
use crate::{Result, verify};

pub(crate) fn run(link: &Link) -> Result<()> {
    let (host, mut imports) = (Host::source(Kind::Host)?, Vec::new());
    while let Some(message) = link.receive_without_ucx()? {
        match Order::parse(&message)? {
            Order::Use(tag, loan) => {
                // SAFETY: the server's pool made the descriptor, and no stream copies the bytes.
                let import = unsafe { Import::open(&loan, &host) }?;
                verify_in_place(tag, &import)?;
                imports.push((tag, import));
            }
            // The server may have shrunk meanwhile, which must not have touched these.
            Order::UnmapAll => {
                imports.drain(..).try_for_each(|(tag, import)| verify_in_place(tag, &import))?;
            }
            Order::Unpack(_) | Order::Forget(_) => return Err("the neighbour has no keys".into()),
        }
        link.send(DONE)?;
    }
    Ok(())
}

fn verify_in_place(tag: u8, import: &Import) -> Result<()> {
    let span = import.span();
    // SAFETY: the import keeps the bytes mapped and on loan. The server lends them only for reading, so
    // nobody writes them.
    verify(tag, unsafe { std::slice::from_raw_parts(span.address.as_ptr(), span.len) })
}
