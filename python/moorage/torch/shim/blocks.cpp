#include "blocks.hpp"

#include <c10/util/Exception.h>
#include <pthread.h>

#include <atomic>
#include <map>
#include <mutex>
#include <utility>

// The process has these from the interpreter and from Moorage's extension.
extern "C" {
int PyGILState_Check();
void *PyEval_SaveThread();
void PyEval_RestoreThread(void *);
bool moorage_python_calls_back();
}

namespace moorage_shim {
namespace {

// One `use` block. Whichever thread ends it clears the pool, and its own thread then deletes it.
struct Choice {
    std::atomic<const moorage_pool *> pool;
    moorage_memory_type memory;
    Choice *outer;
};

thread_local Choice *innermost = nullptr;

void forget_ended_choices() {
    while (innermost && !innermost->pool) delete std::exchange(innermost, innermost->outer);
}

std::mutex &table_lock = *new std::mutex;
std::map<uintptr_t, Block> &table = *new std::map<uintptr_t, Block>;
bool has_forked = false;

void start_child() {
    table_lock.unlock();
    has_forked = true;
    innermost = nullptr;
}

// A DataLoader forks while other threads make tensors, and its workers free some.
[[maybe_unused]] const int fork_handlers =
    pthread_atfork([] { table_lock.lock(); }, [] { table_lock.unlock(); }, start_child);

}  // namespace

void check(moorage_status status) {
    TORCH_CHECK_WITH(OutOfMemoryError, status != MOORAGE_OUT_OF_MEMORY, "Moorage: ",
                     moorage_last_error());
    TORCH_CHECK(status == MOORAGE_OK, "Moorage: ", moorage_last_error());
}

const moorage_pool *chosen_pool(const std::function<bool(const moorage_memory_type &)> &suits) {
    for (const Choice *choice = innermost; choice; choice = choice->outer) {
        const moorage_pool *pool = choice->pool;
        if (pool && suits(choice->memory)) return pool;
    }
    return nullptr;
}

const moorage_pool *new_pool(const std::string &name, uint32_t kind, moorage_pool_options options) {
    options.struct_size = sizeof options;
    moorage_device *device = nullptr;
    moorage_source *source = nullptr;
    moorage_pool *pool = nullptr;
    moorage_status status = moorage_device_open(name.c_str(), &device);
    if (status == MOORAGE_OK) status = moorage_source_create(device, kind, &source);
    if (status == MOORAGE_OK) status = moorage_pool_create(source, &options, &pool);
    moorage_source_destroy(source);
    moorage_device_destroy(device);
    check(status);
    return pool;
}

bool is_forked() { return has_forked; }

WithoutInterpreter::WithoutInterpreter()
    : thread_state_(moorage_python_calls_back() && PyGILState_Check() ? PyEval_SaveThread() : nullptr) {}

// While the interpreter shuts down, this unwinds the thread.
WithoutInterpreter::~WithoutInterpreter() noexcept(false) {
    if (thread_state_) PyEval_RestoreThread(thread_state_);
}

void trim(const moorage_pool *pool) {
    WithoutInterpreter others_may_run;
    check(moorage_pool_trim(pool, nullptr));
}

moorage_status allocate(const moorage_pool *pool, size_t size, size_t alignment,
                        const moorage_stream *stream, moorage_buffer **buffer) {
    WithoutInterpreter others_may_run;
    return moorage_pool_alloc(pool, size, alignment, stream, 0, buffer);
}

void *remember(Block block) {
    void *address = moorage_buffer_address(block.buffer);
    std::lock_guard held(table_lock);
    // A forked child does not get all its parent's memory, so an old block may have this address.
    table.insert_or_assign(reinterpret_cast<uintptr_t>(address), std::move(block));
    return address;
}

std::optional<Block> forget(void *address) {
    std::lock_guard held(table_lock);
    auto node = table.extract(reinterpret_cast<uintptr_t>(address));
    return node ? std::optional(std::move(node.mapped())) : std::nullopt;
}

bool visit(const void *pointer, const std::function<void(Block &)> &work) {
    auto address = reinterpret_cast<uintptr_t>(pointer);
    std::lock_guard held(table_lock);
    auto above = table.upper_bound(address);
    if (above == table.begin()) return false;
    auto &[start, block] = *--above;
    if (address - start >= block.size) return false;
    work(block);
    return true;
}

const char *report_failure(const std::function<void()> &work) {
    thread_local std::string message;
    try {
        work();
        return nullptr;
    } catch (const c10::Error &error) {
        message = error.msg();
    } catch (const std::exception &error) {
        message = error.what();
    }
    return message.c_str();
}

extern "C" {

void *moorage_shim_begin_use(const moorage_pool *pool) {
    forget_ended_choices();
    innermost = new Choice{pool, {}, innermost};
    moorage_pool_memory_type(pool, &innermost->memory);
    return innermost;
}

void moorage_shim_end_use(void *choice) {
    static_cast<Choice *>(choice)->pool = nullptr;
    forget_ended_choices();
}

// The extension lends a tensor through this.
void moorage_shim_visit(const void *address, void (*visitor)(moorage_buffer **, void *),
                        void *context) {
    visit(address, [&](Block &block) { visitor(&block.buffer, context); });
}
}

}  // namespace moorage_shim
