//! cudarc's safe API runs on the double, and shares memory and streams with Moorage.

use cudarc::driver::{CudaContext, DevicePtr, LaunchConfig, PushKernelArg};
use cudarc::nvrtc::Ptx;
use moorage::interop::CudarcStream;
use moorage::{Address, Device, Error, Kind, Pool};
use moorage_doubles::ADD_U32_PTX;
use moorage_doubles::Double::Cuda;

use crate::child::on;
use crate::streams::wrap;

#[test]
fn slices_move_between_streams_and_the_host() {
    on(&[Cuda], &[], |rig| {
        let context = CudaContext::new(1).unwrap();
        assert_eq!(Some(context.cu_ctx() as usize), rig.other.raw_context());
        let (first, second) = (context.default_stream(), context.new_stream().unwrap());
        let words: Vec<u32> = (0..100_000).collect();
        let slice = first.clone_htod(&words).unwrap();
        let mut copy = second.alloc_zeros::<u32>(words.len()).unwrap();
        second.memcpy_dtod(&slice, &mut copy).unwrap();
        assert!(first.clone_dtoh(&copy).unwrap() == words);

        // SAFETY: it is written before it is read.
        let mut pinned = unsafe { context.alloc_pinned::<u32>(words.len()) }.unwrap();
        second.memcpy_dtoh(&copy, &mut pinned).unwrap();
        assert!(pinned.as_slice().unwrap() == words);

        let address = Address(slice.device_ptr(&first).0 as usize);
        let found = rig.gpu.inspector().inspect(address).unwrap().unwrap();
        assert_eq!((found.span.memory.kind, found.span.memory.device), (Kind::Device, 1));
        drop((slice, copy, pinned));
        context.synchronize().unwrap();
        context.check_err().unwrap();
    });
}

#[test]
fn a_kernel_runs_on_moorages_memory() {
    on(&[Cuda], &[], |rig| {
        let context = CudaContext::new(0).unwrap();
        let module = context.load_module(Ptx::from_src(ADD_U32_PTX)).unwrap();
        assert!(module.load_function("absent").is_err());
        let (kernel, stream) =
            (module.load_function("add_u32").unwrap(), context.new_stream().unwrap());
        let wrapped = wrap(&rig.gpu, stream.cu_stream() as usize).unwrap();

        let chunk = rig.chunk(Kind::Device, 8000);
        let data = chunk.span().address;
        rig.fill(wrapped.raw(), chunk.span(), 1);
        let mut launch = stream.launch_builder(&kernel);
        launch.arg(&data.0).arg(&0x0202_0202u32).arg(&1500u32);
        // SAFETY: the arguments are the kernel's, and the chunk holds that many words.
        unsafe { launch.launch(LaunchConfig::for_num_elems(1500)) }.unwrap();
        wrapped.synchronize().unwrap();
        assert_eq!((rig.value(data, 6000), rig.value(data.offset(6000), 2000)), (3, 1));
    });
}

#[test]
fn the_adapter_refuses_memory_that_cuda_did_not_pin() {
    on(&[Cuda], &[], |rig| {
        let stream = CudarcStream::new(CudaContext::new(0).unwrap().default_stream()).unwrap();
        let pools = [Device::host().source(Kind::Pinned), rig.gpu.source(Kind::Pinned)]
            .map(|source| Pool::builder(source.unwrap()).build().unwrap());
        let [mut locked, mut pinned] = pools.each_ref().map(|pool| pool.alloc(64).unwrap());
        assert!(matches!(stream.use_buffer(&mut locked), Err(Error::Unsupported(_))));
        drop(stream.use_buffer(&mut pinned).unwrap());
        pinned.wait().unwrap();
    });
}

#[test]
fn the_adapter_refuses_the_default_stream_of_another_context() {
    on(&[Cuda], &[], |_| {
        // The double has only primary contexts, so the second GPU's stands in for another.
        let second = CudaContext::new(1).unwrap();
        // SAFETY: the context is live, and the result is never dropped, which would destroy it.
        let other =
            unsafe { CudaContext::from_raw_context(0, second.cu_device(), second.cu_ctx()) };
        let other = std::mem::ManuallyDrop::new(other.unwrap());
        let refusal = CudarcStream::new(other.default_stream()).unwrap_err();
        assert!(refusal.to_string().contains("primary context"), "{refusal}");
    });
}
