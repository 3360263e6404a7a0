cmake_minimum_required(VERSION 3.16)
project(moorage_users C CXX)
find_package(moorage 0.1 REQUIRED)
add_compile_options(-Wall -Wextra -Wpedantic -Werror)

add_library(plugin SHARED plugin.cpp)
target_compile_features(plugin PRIVATE cxx_std_17)
set_target_properties(plugin PROPERTIES CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)
target_link_libraries(plugin moorage::moorage)

add_executable(containers containers.cpp)
target_compile_features(containers PRIVATE cxx_std_17)
target_compile_options(containers PRIVATE -Wshadow -Wconversion -Wold-style-cast)
# Warnings in an imported target's headers are otherwise hidden.
set_target_properties(containers PROPERTIES NO_SYSTEM_FROM_IMPORTED ON)
target_link_libraries(containers moorage::moorage plugin)

add_executable(pools_static pools.c)
target_link_libraries(pools_static moorage::static)
