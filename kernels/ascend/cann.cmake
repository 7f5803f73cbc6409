# Atlas A2 and A3, with bisheng as CMAKE_CXX_COMPILER.
execute_process(COMMAND "${CMAKE_CXX_COMPILER}" -v OUTPUT_VARIABLE banner ERROR_VARIABLE banner)
string(REGEX MATCH "[0-9][0-9][0-9][0-9]-[0-9][0-9]-[0-9][0-9]" compiler_date "${banner}")
if(compiler_date STRLESS "2026-03-27")
  message(FATAL_ERROR "The NPU kernel needs a bisheng dated 2026-03-27 or later (CANN 9), but "
                      "`${CMAKE_CXX_COMPILER} -v` gives the date '${compiler_date}'")
endif()

set(cann "$ENV{ASCEND_HOME_PATH}")
find_path(shmem_include shmem.h REQUIRED NO_DEFAULT_PATH
          PATHS "$ENV{SHMEM_HOME_PATH}/shmem/include" "$ENV{SHMEM_HOME_PATH}/include")
get_filename_component(shmem "${shmem_include}" DIRECTORY)
set(basic_api "${cann}/${CMAKE_SYSTEM_PROCESSOR}-linux/tikcpp/tikcfw")

add_library(platform INTERFACE)
target_include_directories(platform SYSTEM INTERFACE
  "${cann}/include" "${basic_api}" "${basic_api}/impl" "${basic_api}/interface"
  "${shmem}/include" "${shmem}/src" "${shmem}/src/device")
target_link_directories(platform INTERFACE "${cann}/lib64" "${shmem}/lib")
target_link_libraries(platform INTERFACE shmem ascendcl runtime stdc++ m dl pthread)
# The launcher that bisheng generates logs through it, in the releases that have it.
find_library(unified_dlog unified_dlog NO_DEFAULT_PATH PATHS "${cann}/lib64")
if(unified_dlog)
  target_link_libraries(platform INTERFACE "${unified_dlog}")
endif()
# A missing symbol should fail the build, and not the first call.
target_link_options(platform INTERFACE --cce-fatobj-link -Wl,--no-undefined)

# The kernel states its ratio of cores, sets the base address of the cross-core flags, and flushes
# the scalar cache, all by itself.
set(kernel_options -xasc --npu-arch=dav-2201 --cce-auto-infer-kernel-type=false
                   --cce-auto-set-ffts=false -mllvm -cce-aicore-dcci-insert-for-scalar=false)
set_source_files_properties(device/kernel.cpp PROPERTIES COMPILE_OPTIONS "${kernel_options}")
