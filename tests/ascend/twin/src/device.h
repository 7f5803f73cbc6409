// The process's one device, which runs one kernel at a time.
//
// Settings, read from the environment whenever they are needed:
//   TWIN_BLOCKS       how many blocks the device has (3)
//   TWIN_SOC          its name (Ascend910B4)
//   TWIN_SERVER       the server that it is really in (SHMEM_OPS_HOST)
//   TWIN_CARD         its number in that server (the index that the process selects)
//   TWIN_POD          the number of its super pod, which joins servers into one (none)
//   TWIN_SEED         seeds the order in which cores and pipes move (0)
//   TWIN_SKIP         `file:line,...` of synchronisation calls to leave out
//   TWIN_QUEUES       if set, calls return before they have run, as on an NPU
//   TWIN_NO_HOST      if set, a kernel cannot reach host memory, as on an NPU
//   TWIN_MUTE_STEP    from this step of a lane on, its signals and RoCE transfers are lost
//   TWIN_MUTE_SDMA    if set, SDMA transfers are lost
//   TWIN_CLOCK_SPEED  how many of a kernel's seconds pass in a real one (1)
//   TWIN_MAX_OP_S     the highest limit on a kernel's duration that the runtime grants (any)
//   TWIN_TIMES        a file to which each launch appends its modelled cycles, as a line of JSON
#pragma once

#include <atomic>
#include <cstdint>
#include <string>

namespace twin {

constexpr uint64_t kFlagBase = 0xF1A65;

// The runtime stops a kernel that has run for this long. It starts as torch_npu sets it.
inline std::atomic<uint32_t> op_timeout_ms = 547'000;

const char* Setting(const char* name, const char* fallback);
int Blocks();
const char* SocName();
int32_t CardOf(int32_t device);
// Devices with the same one can address each other's memory.
std::string Server();

}  // namespace twin
