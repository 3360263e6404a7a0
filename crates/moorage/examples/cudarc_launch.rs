//! An array from a pool in cudarc's copies and in a kernel launch. It needs an NVIDIA GPU.

use cudarc::driver::{CudaContext, LaunchConfig, PushKernelArg};
use cudarc::nvrtc::Ptx;
use moorage::backend::cuda::Cuda;
use moorage::interop::CudarcStream;
use moorage::typed::Array;
use moorage::{Kind, Pool};

const LEN: u32 = 100_000;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    // Without a driver this is an error, where cudarc would panic.
    Cuda::open(0)?;
    let context = CudaContext::new(0)?;
    let module = context.load_module(Ptx::from_src(include_str!("add_u32.ptx")))?;
    let (add, stream) = (module.load_function("add_u32")?, context.new_stream()?);

    let shared = CudarcStream::new(stream.clone())?;
    let pool = Pool::builder(shared.gpu().source(Kind::Device)?).build()?;
    let mut array = Array::<u32>::zeroed(&pool, LEN as usize, shared.stream())?;

    let mut elements = shared.use_array(&mut array)?;
    stream.memcpy_htod(&Vec::from_iter(0..LEN), &mut elements)?;
    let mut launch = stream.launch_builder(&add);
    launch.arg(&mut elements).arg(&7u32).arg(&LEN);
    // SAFETY: these are the kernel's arguments, and the array has that many elements.
    unsafe { launch.launch(LaunchConfig::for_num_elems(LEN)) }?;
    // The stream is cudarc's, so this records an event at once, as `finish` would.
    drop(elements);

    let expected = Vec::from_iter(7..LEN + 7);
    assert!(array.to_vec(&shared.gpu().stream()?)? == expected);
    assert!(context.new_stream()?.clone_dtoh(&shared.read_array(&array)?)? == expected);
    println!("the kernel added 7 to {LEN} elements on {}", shared.gpu().name());
    Ok(())
}
