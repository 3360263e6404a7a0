// 

#ifndef MOORAGE_RANGE_HPP
#define MOORAGE_RANGE_HPP

#include "core.hpp"

namespace moorage {

} // namespace moorage

#endif
