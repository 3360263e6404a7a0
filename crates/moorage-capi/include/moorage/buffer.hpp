// 

#ifndef MOORAGE_BUFFER_HPP
#define MOORAGE_BUFFER_HPP

#include "core.hpp"

namespace moorage {

} // namespace moorage

#endif
