# The twin, as the device library's PLATFORM. ACL_INCLUDE holds the vendor's acl/acl.h.
set(twin "${CMAKE_CURRENT_LIST_DIR}")
file(GLOB sources CONFIGURE_DEPENDS "${twin}/src/*.cpp")
add_library(platform OBJECT ${sources})
target_include_directories(platform PUBLIC "${twin}/include")
target_include_directories(platform SYSTEM PUBLIC "${ACL_INCLUDE}")
target_compile_definitions(platform PUBLIC SHMEM_OPS_TWIN)
target_compile_options(platform PUBLIC -O2 -Wall -Wextra -Werror -Wno-attributes -fvisibility=hidden)
find_package(Threads REQUIRED)
target_link_libraries(platform PUBLIC Threads::Threads)
# A process that has the real ACL loaded must still reach the twin's.
target_link_options(shmem_ops_ascend PRIVATE -Wl,-Bsymbolic -Wl,--no-undefined)
set_target_properties(shmem_ops_ascend PROPERTIES OUTPUT_NAME shmem_ops_twin)

add_executable(twin-misuse "${twin}/misuse.cpp")
target_link_libraries(twin-misuse PRIVATE platform)
install(TARGETS twin-misuse RUNTIME DESTINATION bin)
