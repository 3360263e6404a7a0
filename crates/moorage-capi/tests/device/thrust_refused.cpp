// Must not compile: Thrust would take the plain pointers for the host's, and fill them with the CPU.

#include <moorage/allocator.hpp>
#include <thrust/device_vector.h>

int main() { thrust::device_vector<int, moorage::device_allocator<int>> numbers(10); }
