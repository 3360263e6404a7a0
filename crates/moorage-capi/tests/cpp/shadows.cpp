// The C++ types of the range allocator and of shadow pools.
// Runs on: sim cuda

#include <moorage.hpp>

#include "expect.h"

static_assert(!std::is_copy_constructible_v<moorage::range_allocator>);
static_assert(!std::is_copy_constructible_v<moorage::shadow_pool>);
static_assert(!std::is_copy_constructible_v<moorage::shadow_guard>);

static void ranges() {
    moorage::range_allocator space(100);
    const uint64_t low = space.alloc(10), high = space.alloc(10, 32);
    EXPECT(low == 0 && high == 32 && space.room(low) == 32 && space.allocated() == 20);
    const auto grown = space.realloc(low, 33);
    EXPECT(grown.moved && grown.offset == 42 && space.size(grown.offset) == 33);
    space.free(low);
    space.join(high, grown.offset);
    space.resize(high, 20);
    space.split_off(high, 5);
    space.free(high + 5, 10);
    space.alloc_at(0, 32);
    EXPECT(space.size(high + 15) == 5 && space.holes().size() == 2);
    EXPECT(throws<std::bad_alloc>([&] { static_cast<void>(space.alloc(99)); }, "99"));
    EXPECT(throws<moorage::error>([&] { space.set_limit(8); }, "in use"));

    moorage::range_allocator spans(500, 500), moved = std::move(space);
    spans.add_span(0, 10);
    spans.add_span(20, 10);
    spans.remove_span(0);
    spans.cut_out(20);
    spans.move_main(700);
    EXPECT(spans.holes().empty() && spans.limit() == 700 && !space && moved.limit() == 100);
}

struct alignas(64) node {
    node *next;
    int value;
};

static void shadows(moorage::shadow_pool objects, const moorage_stream *on) {
    const auto [head, head_twin] = objects.alloc<node>(on);
    const auto tail = objects.alloc<node>(on, 3);
    EXPECT(reinterpret_cast<uintptr_t>(tail.object) % 64 == 0 && objects.size(tail.object) == 3 * 64);
    head_twin->next = tail.object;
    tail.twin[2].value = 7;
    objects.upload_changed(on);
    {
        moorage::shadow_guard moved = objects.use_on(on), launching = std::move(moved);
        EXPECT(throws<moorage::error>([&] { moved.end(); }, "null"));
    }
    *objects.edit(head) = {};
    objects.download_all(on);
    EXPECT(objects.twin(objects.twin(head)->next)[2].value == 7);

    objects.to_host(head)->value = 1;
    objects.upload(head, on);
    objects.edit(head)->value = 2;
    objects.download(head, on);
    EXPECT(objects.twin(head)->value == 1);

    // An empty object is null, which must not stand for all of them.
    const auto none = objects.alloc<node>(on, 0);
    objects.edit(head)->value = 3;
    objects.download(none.object, on);
    EXPECT(!none.object && !objects.twin(none.object) && objects.twin(head)->value == 3);

    void *const small = objects.alloc<char>(on).object;
    EXPECT(throws<moorage::error>([&] { objects.twin(static_cast<node *>(small)); }, "smaller"));
    objects.free(small, on);
    EXPECT(throws<moorage::error>([&] { objects.to_host(small); }, "no live object"));
    EXPECT(throws<std::bad_alloc>([&] { static_cast<void>(objects.alloc<node>(on, SIZE_MAX / 8)); }));
    EXPECT(objects.count() == 2);
}

// The simulator runs no work until someone waits.
static void fences(const moorage::pool &memory, const moorage::stream &on) {
    moorage::shadow_pool objects = moorage::shadow_pool::pageable(memory);
    int *const object = objects.alloc<int>(on).object;
    const moorage::fence launched = objects.use_on(on).finish();
    objects.wait();
    EXPECT(launched.poll());

    auto [transfer, its_end] = moorage::ticket::create();
    objects.hold_until(its_end);
    transfer.reset();
    EXPECT(throws<moorage::error>([&] { objects.free(object, on); }, "ticket"));
    objects.reset();
    EXPECT(memory.stats().quarantined > 0);
}

int main() {
    ranges();
    const moorage::device gpu = moorage::device::best();
    const moorage::pool objects(moorage::source(gpu, MOORAGE_KIND_DEVICE));
    const moorage::pool twins(moorage::source(gpu, MOORAGE_KIND_PINNED));
    const moorage::stream stream(gpu);
    shadows(moorage::shadow_pool(objects, twins), stream);
    shadows(moorage::shadow_pool::pageable(objects), nullptr);
    EXPECT(objects.stats().live == 0 && twins.stats().live == 0);
    fences(objects, stream);
}
