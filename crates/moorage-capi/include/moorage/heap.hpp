// 

#ifndef MOORAGE_HEAP_HPP
#define MOORAGE_HEAP_HPP

#include "core.hpp"

namespace moorage {

} // namespace moorage

#endif
