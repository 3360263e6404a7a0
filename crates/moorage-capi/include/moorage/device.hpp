// 

#ifndef MOORAGE_DEVICE_HPP
#define MOORAGE_DEVICE_HPP

#include "core.hpp"

namespace moorage {

} // namespace moorage

#endif
