//! The CPU builds a linked list in device memory, and an OpenCL kernel walks it.
//!
//! ```text
//! cargo run --example shadow_kernel
//! ```
//!
//! Each node is an object of a [`ShadowPool`]. The CPU edits the node's twin on the host, whose
//! links are device addresses, so one layout serves both sides. It needs a device with shared
//! virtual memory, such as PoCL's.

mod kernel;

use std::process::ExitCode;

use bytemuck::{Pod, Zeroable};
use kernel::Argument::{Pointer, Scalar};
use kernel::Kernel;
use moorage::backend::opencl::OpenCl;
use moorage::typed::{Shadow, ShadowPool};
use moorage::{Address, Kind, Pool, Stream};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// Enough to fill several slabs.
const NODES: u64 = 5000;
const WEIGHT: u64 = 3;

const SOURCE: &str = "
    struct node { global struct node *next; ulong value, total; };

    kernel void accumulate(global void *head, ulong weight) {
        ulong total = 0;
        for (global struct node *node = head; node; node = node->next)
            node->total = total += weight * node->value;
    }";

#[derive(Clone, Copy)]
#[repr(C)]
struct Node {
    /// A device address, or 0.
    next: usize,
    value: u64,
    /// The weighted sum of the values up to here. Only the kernel writes it.
    total: u64,
}

// SAFETY: it is three integers of one size, so it has no padding, and any bits are valid.
unsafe impl Zeroable for Node {}
// SAFETY: as above.
unsafe impl Pod for Node {}

fn run() -> Result<()> {
    let device = OpenCl::open(0)?;
    let (stream, kernel) = (device.stream()?, Kernel::build(&device, SOURCE, "accumulate")?);
    let downloads = device.stream()?;
    let pool = |kind| Pool::builder(device.source(kind)?).build();
    let mut objects = ShadowPool::new(pool(Kind::Device)?, pool(Kind::Pinned)?)?;
    println!("on {}", device.name());

    let (mut nodes, mut next) = (Vec::new(), 0);
    for value in 1..=NODES {
        let node = objects.alloc::<Node>(&stream)?;
        *objects.get_mut(node)? = Node { next, value, total: 0 };
        next = node.address().0;
        nodes.push(node);
    }
    nodes.reverse();
    accumulate(&mut objects, &nodes, &kernel, &stream, &downloads)?;

    // Take out every tenth node. Only the nodes before them change, and only those are uploaded.
    for ten in nodes.chunks_exact(10) {
        objects.get_mut(ten[8])?.next = objects.get(ten[9])?.next;
        objects.free(ten[9], &stream)?;
    }
    let rest: Vec<_> = nodes.chunks(10).flat_map(|ten| ten.iter().copied().take(9)).collect();
    accumulate(&mut objects, &rest, &kernel, &stream, &downloads)
}

/// Runs the kernel over the list that starts at `nodes[0]`, and checks what it wrote.
fn accumulate(
    objects: &mut ShadowPool,
    nodes: &[Shadow<Node>],
    kernel: &Kernel,
    stream: &Stream,
    downloads: &Stream,
) -> Result<()> {
    let uploaded = objects.upload_changed(stream)?;
    // OpenCL wants to be told where a kernel may follow pointers.
    let addresses: Vec<_> = nodes.iter().map(|node| node.address()).collect();
    let arguments = [Pointer(addresses[0]), Scalar(&WEIGHT.to_ne_bytes())];
    let guard = objects.use_on(stream)?;
    // SAFETY: the list ends and holds only live objects, which the guard gives to this stream.
    unsafe { kernel.launch(stream, 1, &arguments, &addresses) }?;
    // Another stream waits for this kernel. After a plain drop it would also wait for whatever
    // `stream` was given in the meantime.
    guard.finish()?;
    objects.download_all(downloads)?;

    // The CPU follows the same pointers, through the twins. Reading one waits for its download.
    let (mut at, mut visited, mut total) = (addresses[0], 0, 0);
    while at.0 != 0 {
        let node = objects.get(objects.find_as::<Node>(at)?)?;
        total += WEIGHT * node.value;
        if node.total != total {
            return Err(format!("the node at {at} has {}, and not {total}", node.total).into());
        }
        (at, visited) = (Address(node.next), visited + 1);
    }
    if visited != nodes.len() {
        return Err(format!("the list has {visited} nodes, and not {}", nodes.len()).into());
    }
    println!("uploaded {uploaded} nodes; the kernel walked {visited}, and their total is {total}");
    Ok(())
}

fn main() -> ExitCode {
    run().inspect_err(|cause| eprintln!("shadow_kernel: {cause}")).map_or(1, |()| 0).into()
}
