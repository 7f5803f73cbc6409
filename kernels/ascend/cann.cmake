# Atlas A2 and A3, for a bisheng dated 2026-03-27 or later as CMAKE_CXX_COMPILER.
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
target_link_libraries(platform INTERFACE shmem ascendcl runtime)
target_link_options(platform INTERFACE --cce-fatobj-link)
# The kernel sets the base address of the cross-core flags itself.
set_source_files_properties(device/kernel.cpp PROPERTIES COMPILE_OPTIONS
  "-xasc;--npu-arch=dav-2201;--cce-auto-infer-kernel-type=false;--cce-auto-set-ffts=false")
