#include <moorage.hpp>

BLOCK

int main() {
    const moorage::device gpu("sim");
    const moorage::pool pinned(moorage::source(gpu, MOORAGE_KIND_PINNED));
    const moorage::stream stream(gpu);
    stage(pinned, stream);
}
