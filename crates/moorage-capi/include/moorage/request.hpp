// Whole requests: loans and peers, frozen buffers, parts, batches, and memory of other processes.

#ifndef MOORAGE_REQUEST_HPP
#define MOORAGE_REQUEST_HPP

#include "batch.hpp"
#include "frozen.hpp"
#include "loan.hpp"
#include "parts.hpp"
#include "share.hpp"

#endif
