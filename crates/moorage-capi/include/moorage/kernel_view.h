// Where a symmetric heap is mapped, as a plain struct for C, C++, CUDA and HIP.
//
//     moorage_kernel_view view;
//     moorage_heap_kernel_view(heap, &view);
//     send<<<1, 1>>>(view, inbox);
//
//     __global__ void send(moorage_kernel_view view, int *inbox) {
//         int *next = (int *)moorage_kernel_view_ptr(&view, inbox, (view.rank + 1) % view.ranks);
//         if (next) *next = view.rank;
//     }

#ifndef MOORAGE_KERNEL_VIEW_H
#define MOORAGE_KERNEL_VIEW_H

#include "../moorage.h"

#if defined(__CUDACC__) || defined(__HIP__)
#define MOORAGE_KERNEL_VIEW_INLINE static inline __attribute__((host)) __attribute__((device))
#else
#define MOORAGE_KERNEL_VIEW_INLINE static inline
#endif

// One segment of a heap, or one range that was made symmetric.
struct moorage_kernel_view_segment {
    // This rank's part.
    uintptr_t start;
    size_t size;
    // No other ranks than these are mapped.
    uint32_t first_rank;
    uint32_t rank_count;
    // Whether their parts lie side by side. If not, the view's `parts` has them from `first_part` on.
    uint32_t is_strided;
    uint32_t first_part;
};

// moorage_heap_kernel_view fills it. Copy it freely, and use it until the heap is destroyed.
struct moorage_kernel_view {
    uint32_t rank;
    uint32_t ranks;
    uint64_t segment_count;
    struct moorage_kernel_view_segment segments[16];
    // A part that is not mapped has 0.
    uintptr_t parts[128];
};

// shmem_ptr: where loads and stores reach `rank`'s copy of this rank's `address`. It is null if that
// rank is not mapped or does not exist, or if the address lies in no segment that the view knows.
MOORAGE_KERNEL_VIEW_INLINE void *moorage_kernel_view_ptr(const struct moorage_kernel_view *view,
                                                         const void *address, size_t rank) {
#ifdef __cplusplus
    const uintptr_t own = reinterpret_cast<uintptr_t>(address);
#else
    const uintptr_t own = (uintptr_t)address;
#endif
    uintptr_t found = 0;
    for (uint64_t number = 0; number < view->segment_count; number++) {
        const struct moorage_kernel_view_segment *segment = &view->segments[number];
        const size_t offset = own - segment->start, index = rank - segment->first_rank;
        if (offset >= segment->size) continue;
        if (index >= segment->rank_count) break;
        const uintptr_t part = segment->is_strided
                                   ? segment->start + (rank - view->rank) * segment->size
                                   : view->parts[segment->first_part + index];
        if (part) found = part + offset;
        break;
    }
#ifdef __cplusplus
    return reinterpret_cast<void *>(found);
#else
    return (void *)found;
#endif
}

#endif
