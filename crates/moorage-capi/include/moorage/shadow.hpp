// 

#ifndef MOORAGE_SHADOW_HPP
#define MOORAGE_SHADOW_HPP

#include "core.hpp"

namespace moorage {

} // namespace moorage

#endif
