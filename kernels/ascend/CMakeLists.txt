# The device library. PLATFORM names a file that supplies Ascend C, ACL and SHMEM as the target
# `platform`: CANN's by default, or the twin's.
cmake_minimum_required(VERSION 3.18)
set(PLATFORM "${CMAKE_CURRENT_SOURCE_DIR}/cann.cmake" CACHE FILEPATH "What to build against")
set(CATLASS_HOME_PATH "$ENV{CATLASS_HOME_PATH}" CACHE PATH "CATLASS: the folder above include/")
project(shmem_ops_ascend LANGUAGES CXX)

if(NOT EXISTS "${CATLASS_HOME_PATH}/include/catlass/catlass.hpp")
  message(FATAL_ERROR "CATLASS_HOME_PATH is '${CATLASS_HOME_PATH}', but must be a CATLASS checkout, "
                      "or the catlass folder of the ascend-catlass-dsl wheel")
endif()

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

add_library(shmem_ops_ascend SHARED device/kernel.cpp host/library.cpp)
target_include_directories(shmem_ops_ascend PRIVATE include device ../../catlass-glue)
target_include_directories(shmem_ops_ascend SYSTEM PRIVATE "${CATLASS_HOME_PATH}/include")
target_compile_definitions(shmem_ops_ascend PRIVATE CATLASS_ARCH=2201 MULTI_INSTANCE)
# The scalar unit reads structures a word at a time.
target_compile_options(shmem_ops_ascend PRIVATE -fno-strict-aliasing)
include("${PLATFORM}")
target_link_libraries(shmem_ops_ascend PRIVATE platform)
install(TARGETS shmem_ops_ascend LIBRARY DESTINATION lib)
