// 

#ifndef MOORAGE_POOL_HPP
#define MOORAGE_POOL_HPP

#include "core.hpp"

namespace moorage {

} // namespace moorage

#endif
