// Kernels that are written once, as objects to call. nvcc and HIP compile them for a GPU. With any other
// compiler the CPU stands in, and reaches device memory through a double, which checks each address.

#ifndef KERNELS_HPP
#define KERNELS_HPP

#include <moorage/stream.hpp>

#include "../c/expect.h"

#if defined(__CUDACC__) || defined(__HIP__)

#ifdef __HIP__
#include <hip/hip_runtime.h>
using raw_stream = hipStream_t;
inline bool has_launched() { return hipGetLastError() == hipSuccess; }
#else
using raw_stream = cudaStream_t;
inline bool has_launched() { return cudaGetLastError() == cudaSuccess; }
#endif

#define DEVICE_CODE __device__

template <class T> __device__ T load(const T *address) { return *address; }
template <class T> __device__ void store(T *address, T value) { *address = value; }

template <class Kernel> __global__ void run_kernel(Kernel kernel) { kernel(); }

// Runs it on one thread.
template <class Kernel> void launch(const moorage::stream &stream, Kernel kernel) {
    run_kernel<<<1, 1, 0, stream.raw<raw_stream>()>>>(kernel);
    EXPECT(has_launched());
}

#else

#include "scenes.hpp"

#define DEVICE_CODE

template <class T> T load(const T *address) { return peek(address); }

template <class T> void store(T *address, T value) {
    gpu_memcpy_async(address, &value, sizeof value, nullptr);
    gpu_stream_synchronize(nullptr);
}

template <class Kernel> void launch(const moorage::stream &stream, Kernel kernel) {
    stream.synchronize();
    kernel();
}

#endif

#endif
