// 

#ifndef MOORAGE_REQUEST_HPP
#define MOORAGE_REQUEST_HPP

#include "core.hpp"

namespace moorage {

} // namespace moorage

#endif
