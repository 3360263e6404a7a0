// 

#ifndef MOORAGE_STREAM_HPP
#define MOORAGE_STREAM_HPP

#include "core.hpp"

namespace moorage {

} // namespace moorage

#endif
