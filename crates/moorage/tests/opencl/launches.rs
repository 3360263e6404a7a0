//! Real kernels on Moorage's memory and streams.

use std::slice;

use moorage::Kind;
use moorage::stream::Queue;

use crate::kernel::Argument::{Pointer, Scalar};
use crate::kernel::Kernel;
use crate::support::*;

#[test]
#[ignore = "needs PoCL"]
fn a_kernel_runs_after_a_fill_and_the_cpu_reads_its_result_in_place() {
    const SOURCE: &str = "
        kernel void ramp(global uint *out, global const uchar *in, uint step) {
            size_t i = get_global_id(0);
            out[i] = in[i] + step * i;
        }";
    let (device, stream) = (device(), device().stream().unwrap());
    let kernel = Kernel::build(&device, SOURCE, "ramp").unwrap();
    let (input, output) = (chunk(Kind::Device, 4096), chunk(Kind::Managed, 4096));
    let (from, to) = (input.span().address, output.span().address);
    // SAFETY: 1000 items stay inside both chunks, which outlive the wait. After it nothing else
    // uses the managed one.
    let result = unsafe {
        queue(&stream).fill(input.span(), 7).unwrap();
        let arguments = [Pointer(to.offset(4)), Pointer(from), Scalar(&3u32.to_ne_bytes())];
        kernel.launch(&stream, 1000, &arguments, &[]).unwrap();
        drop(kernel);
        stream.synchronize().unwrap();
        slice::from_raw_parts(to.as_ptr::<u32>(), 1002)
    };
    let ramp = (0..1000).map(|index| 7 + 3 * index);
    assert_eq!(result, [0].into_iter().chain(ramp).chain([0]).collect::<Vec<_>>());
}

#[test]
#[ignore = "needs PoCL"]
fn a_kernel_follows_pointers_between_allocations() {
    const SOURCE: &str = "
        struct node { global struct node *next; ulong value; };
        kernel void total(global void *list) {
            global struct node *head = list;
            for (global struct node *at = head->next; at; at = at->next)
                head->value += at->value;
        }";
    let (device, stream) = (device(), device().stream().unwrap());
    let chunks = [Kind::Device, Kind::Managed, Kind::Device, Kind::Pinned].map(|k| chunk(k, 4096));
    let nodes = chunks.each_ref().map(|chunk| chunk.span().part(48, 16).unwrap());
    let addresses = nodes.map(|node| node.address);
    for (index, node) in nodes.into_iter().enumerate() {
        let next = addresses.get(index + 1).map_or(0, |next| next.0);
        upload(&stream, node, bytemuck::bytes_of(&[next, 10usize.pow(index as u32)]));
    }
    let kernel = Kernel::build(&device, SOURCE, "total").unwrap();
    // SAFETY: the list ends, and its nodes outlive the download, which waits for the kernel.
    unsafe { kernel.launch(&stream, 1, &[Pointer(addresses[0])], &addresses[1..]) }.unwrap();
    assert_eq!(download(&stream, nodes[0])[8..], 1111u64.to_ne_bytes());
}

#[test]
#[ignore = "needs PoCL"]
fn a_kernel_that_does_not_build_gives_the_compilers_words() {
    let error = Kernel::build(&device(), "kernel void k() { no_such_name = 1; }", "k").unwrap_err();
    assert_says(error, "no_such_name");
}
