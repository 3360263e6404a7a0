// Pools for the programs that test C++ on GPUs.

#ifndef FIXTURES_HPP
#define FIXTURES_HPP

#include <moorage/pool.hpp>

#include "../c/expect.h"

inline moorage::pool make_pool(const moorage_device *device, uint32_t kind) {
    return moorage::pool(moorage::source(device, kind));
}

// Default pools have no C++ handle to ask.
inline moorage_stats stats_of(const moorage_pool *pool) {
    moorage::detail::defaults<moorage_stats> stats;
    OK(moorage_pool_stats(pool, &stats));
    return stats;
}

#endif
