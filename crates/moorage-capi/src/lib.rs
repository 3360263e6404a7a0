//! libmoorage: exports the C API. The rules that hold for all of it are at the top of `include/moorage.h`.

extern crate moorage_capi_impl;
