// Moorage for C++17. The parts that need more are not included here: moorage/pmr.hpp,
// moorage/cuda_mr.hpp and moorage/thrust.hpp.

#ifndef MOORAGE_HPP
#define MOORAGE_HPP

#include "moorage/allocator.hpp"
#include "moorage/array.hpp"
#include "moorage/buffer.hpp"
#include "moorage/device.hpp"
#include "moorage/heap.hpp"
#include "moorage/pool.hpp"
#include "moorage/range.hpp"
#include "moorage/region.hpp"
#include "moorage/request.hpp"
#include "moorage/shadow.hpp"
#include "moorage/stream.hpp"

#endif
