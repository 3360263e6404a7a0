BLOCK

#include <moorage.hpp>

int main() {
    const moorage::device gpu("cuda:0");
    const auto current = gpu.make_current();
    scratch(cuda::stream_ref(cudaStream_t{}));
}
