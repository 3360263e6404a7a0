// What the CPU, pinned and CUDA allocators share: which pool serves, and the blocks that PyTorch has.
//
// It is compiled against the installed PyTorch, since the allocators' interfaces change from release
// to release. Nothing here is ever destroyed, because tensors outlive static objects.
#pragma once

#include <c10/core/Stream.h>
#include <moorage.h>

#include <functional>
#include <optional>
#include <string>
#include <vector>

namespace moorage_shim {

struct Block {
    moorage_buffer *buffer;
    size_t size;
    // The rest is for CUDA tensors: the stream that allocated it, and those of record_stream.
    std::optional<c10::Stream> stream = {};
    std::vector<c10::Stream> other_streams = {};
    // The driver's id of the graph capture that allocated it, or 0.
    unsigned long long capture = 0;
    bool is_of_default_pool = false;
};

// Throws what PyTorch would for a call that failed.
void check(moorage_status status);

// The innermost pool of this thread's `use` blocks that `suits`, or null.
const moorage_pool *chosen_pool(const std::function<bool(const moorage_memory_type &)> &suits);

// A pool that lasts as long as the process.
const moorage_pool *new_pool(const std::string &device, uint32_t kind, moorage_pool_options options);

// A pool cannot grow in the child of a fork.
bool is_forked();

// Lets go of the interpreter for as long as it lives, if the thread has that and some pool has a domain
// in Python. Another thread may hold a pool's lock, and need the interpreter for that domain.
class WithoutInterpreter {
public:
    WithoutInterpreter();
    WithoutInterpreter(const WithoutInterpreter &) = delete;
    ~WithoutInterpreter() noexcept(false);

private:
    void *thread_state_;
};

void trim(const moorage_pool *pool);
moorage_status allocate(const moorage_pool *pool, size_t size, size_t alignment,
                        const moorage_stream *stream, moorage_buffer **buffer);

// Returns the block's address.
void *remember(Block block);
std::optional<Block> forget(void *address);
// Runs `work` under the table's lock, and returns whether `address` lies in a block.
bool visit(const void *address, const std::function<void(Block &)> &work);

// The body of a function that Python calls. It gives null, or a message that lasts until the next.
const char *report_failure(const std::function<void()> &work);

}  // namespace moorage_shim
