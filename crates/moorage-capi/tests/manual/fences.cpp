#include <moorage.hpp>

static void launch(float *, void *) {}

int main() {
    const moorage::device gpu("sim");
    const moorage::pool pool(moorage::source(gpu, MOORAGE_KIND_DEVICE));
    const moorage::stream stream(gpu);
BLOCK
}
