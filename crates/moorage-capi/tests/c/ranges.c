/* The range allocator: Open MPI's arguments, empty blocks, reshaping, holes and spans.
 * Runs on: sim */

#include <limits.h>

#include "expect.h"

static uint64_t size_at(moorage_range *range, uint64_t offset) {
    uint64_t size;
    OK(moorage_range_size(range, offset, &size));
    return size;
}

static void the_size_comes_before_the_index(void) {
    moorage_range *range;
    unsigned first, second, third, index = 99;
    int inplace = -1;
    OK(moorage_range_create(100, &range));
    OK(moorage_range_alloc_index(range, 4, &first));
    OK(moorage_range_alloc_index(range, 4, &second));
    OK(moorage_range_alloc_index(range, 4, &third));
    EXPECT(first == 0 && second == 4 && third == 8);

    /* Both numbers are also indices, so the wrong order would resize another block. */
    OK(moorage_range_realloc_index(range, 8, second, &index, &inplace));
    EXPECT(index == 12 && inplace == 0);
    EXPECT(size_at(range, index) == 8 && size_at(range, second) == 4 && size_at(range, third) == 4);
    OK(moorage_range_release(range, second));
    OK(moorage_range_realloc_index(range, 8, first, &index, &inplace));
    EXPECT(index == first && inplace == 1 && size_at(range, first) == 8);

    FAILS(moorage_range_realloc_index(range, 8, 1, &index, &inplace), MOORAGE_INVALID, "offset 1");
    FAILS(moorage_range_realloc_index(range, 99, first, &index, &inplace), MOORAGE_OUT_OF_MEMORY, "99");
    FAILS(moorage_range_realloc_index(range, 9, first, &index, NULL), MOORAGE_INVALID, "inplace");
    EXPECT(index == first && inplace == 1 && moorage_range_allocated(range) == 20);
    moorage_range_destroy(range);
}

static void an_index_is_never_cut_short(void) {
    moorage_range *range;
    unsigned low, high, index = 7;
    int inplace = -1;
    OK(moorage_range_create(UINT64_MAX, &range));
    OK(moorage_range_alloc_index(range, 1, &low));
    OK(moorage_range_alloc_index(range, UINT_MAX, &high));
    FAILS(moorage_range_alloc_index(range, 1, &index), MOORAGE_INVALID, "unsigned");
    FAILS(moorage_range_realloc_index(range, 2, low, &index, &inplace), MOORAGE_INVALID, "unsigned");
    EXPECT(index == 7 && inplace == -1 && moorage_range_allocated(range) == 1 + (uint64_t)UINT_MAX);
    moorage_range_destroy(range);
}

static void empty_blocks(void) {
    moorage_range *range;
    uint64_t empty, full, real, grown;
    bool moved;
    OK(moorage_range_create(100, &range));
    OK(moorage_range_alloc(range, 0, 32, &empty));
    OK(moorage_range_alloc(range, 96, 0, &full));
    EXPECT(empty == 96 && full == 0 && size_at(range, empty) == 0);
    FAILS(moorage_range_alloc(range, 0, 24, &empty), MOORAGE_INVALID, "24");

    /* A real block at the same offset outlasts the free of the empty one. */
    OK(moorage_range_alloc(range, 4, 0, &real));
    FAILS(moorage_range_resize(range, empty, 2), MOORAGE_INVALID, "empty");
    OK(moorage_range_release(range, empty));
    EXPECT(real == empty && size_at(range, real) == 4);
    OK(moorage_range_release_part(range, real, 0));
    EXPECT(moorage_range_allocated(range) == 100);

    OK(moorage_range_realloc(range, real, 0, 0, &empty, &moved));
    EXPECT(moved && empty == 100 && size_at(range, real) == 4);
    OK(moorage_range_release(range, real));
    OK(moorage_range_realloc(range, empty, 3, 0, &grown, &moved));
    EXPECT(moved && grown == 96);
    OK(moorage_range_release_part(range, empty, 0));
    FAILS(moorage_range_release(range, empty), MOORAGE_INVALID, "offset 100");
    moorage_range_destroy(range);
}

static void reshaping(void) {
    moorage_range *range;
    uint64_t block, room;
    FAILS(moorage_range_create_over(9, 8, &range), MOORAGE_INVALID, "above the limit");
    OK(moorage_range_create_over(1000, 2000, &range));
    OK(moorage_range_alloc(range, 10, 0, &block));
    OK(moorage_range_alloc_at(range, 1050, 10));
    FAILS(moorage_range_alloc_at(range, 1055, 1), MOORAGE_INVALID, "not free");
    FAILS(moorage_range_alloc_at(range, 1045, 10), MOORAGE_INVALID, "in use");
    OK(moorage_range_room(range, block, &room));
    EXPECT(block == 1000 && room == 50 && moorage_range_limit(range) == 2000);
    FAILS(moorage_range_resize(range, block, 51), MOORAGE_INVALID, "in use");
    OK(moorage_range_resize(range, block, 50));
    OK(moorage_range_join(range, block, 1050));
    EXPECT(size_at(range, block) == 60);
    OK(moorage_range_split_off(range, block, 15));
    EXPECT(size_at(range, block) == 15 && size_at(range, 1015) == 45);
    FAILS(moorage_range_join(range, 1015, block), MOORAGE_INVALID, "no block");
    moorage_range_destroy(range);
}

static void holes_and_spans(void) {
    moorage_range *range;
    moorage_hole holes[3] = {{0, 0}, {0, 0}, {7, 7}};
    uint64_t block;
    size_t count;
    OK(moorage_range_create(10, &range));
    OK(moorage_range_add_span(range, 100, 50));
    FAILS(moorage_range_add_span(range, 5, 50), MOORAGE_INVALID, "in use");
    OK(moorage_range_alloc(range, 20, 0, &block));
    OK(moorage_range_holes(range, holes, 3, &count));
    EXPECT(block == 100 && count == 2 && holes[2].offset == 7);
    EXPECT(holes[0].offset == 120 && holes[0].size == 30 && holes[1].offset == 0 && holes[1].size == 10);
    FAILS(moorage_range_holes(range, NULL, 1, &count), MOORAGE_INVALID, "holes is null");

    FAILS(moorage_range_remove_span(range, 130), MOORAGE_INVALID, "in use");
    OK(moorage_range_cut_out(range, 130));
    OK(moorage_range_release(range, block));
    FAILS(moorage_range_alloc(range, 21, 0, &block), MOORAGE_OUT_OF_MEMORY, "21");
    OK(moorage_range_remove_span(range, 100));
    OK(moorage_range_holes(range, NULL, 0, &count));
    EXPECT(count == 1);

    OK(moorage_range_move_main(range, 500));
    OK(moorage_range_set_limit(range, 600));
    OK(moorage_range_alloc(range, 11, 0, &block));
    EXPECT(block == 500);
    OK(moorage_range_alloc(range, 10, 0, &block));
    EXPECT(block == 0 && moorage_range_limit(NULL) == 0 && moorage_range_allocated(NULL) == 0);
    moorage_range_destroy(range);
}

int main(void) {
    the_size_comes_before_the_index();
    an_index_is_never_cut_short();
    empty_blocks();
    reshaping();
    holes_and_spans();
    return 0;
}
