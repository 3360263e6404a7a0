# Defines moorage::moorage, the shared library, and moorage::static.
if(TARGET moorage::moorage)
  return()
endif()
get_filename_component(_moorage_prefix "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)

add_library(moorage::moorage SHARED IMPORTED)
set_target_properties(moorage::moorage PROPERTIES
  IMPORTED_LOCATION "${_moorage_prefix}/lib/libmoorage.so"
  INTERFACE_INCLUDE_DIRECTORIES "${_moorage_prefix}/include")

add_library(moorage::static STATIC IMPORTED)
set_target_properties(moorage::static PROPERTIES
  IMPORTED_LOCATION "${_moorage_prefix}/lib/libmoorage.a"
  INTERFACE_INCLUDE_DIRECTORIES "${_moorage_prefix}/include"
  INTERFACE_LINK_LIBRARIES "pthread;dl;m")

unset(_moorage_prefix)
