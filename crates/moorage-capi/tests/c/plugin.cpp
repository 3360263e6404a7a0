// A shared library with hidden symbols, whose default allocators must be those of its program.

#include <moorage.hpp>

[[gnu::visibility("default")]] int *allocate_in_plugin(size_t count) {
    return moorage::pinned_allocator<int>().allocate(count);
}
