// 

#ifndef MOORAGE_REGION_HPP
#define MOORAGE_REGION_HPP

#include "core.hpp"

namespace moorage {

} // namespace moorage

#endif
