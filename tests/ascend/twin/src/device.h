// The process's one device. All its streams share a queue, which a thread of its own works through.
//
// Settings, read from the environment whenever they are needed:
//   TWIN_BLOCKS     how many blocks the device has (3)
//   TWIN_SOC        its name (Ascend910B4)
//   TWIN_SERVER     the server that it is really in (SHMEM_OPS_HOST)
//   TWIN_POD        the number of its super pod, which joins servers into one (none)
//   TWIN_SEED       seeds the order in which cores and pipes move (0)
//   TWIN_SKIP       `file:line,...` of synchronisation calls to leave out
//   TWIN_QUEUES     if set, calls return before they have run, as on an NPU
//   TWIN_MUTE_STEP  from this step of a lane on, its signals and RoCE transfers are lost
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

namespace twin {

constexpr uint64_t kFlagBase = 0xF1A65;

using Task = std::function<void()>;

const char* Setting(const char* name, const char* fallback);
int Blocks();
// Devices with the same one can address each other's memory.
std::string Server();

// Queues a task, or during a capture, adds it to the graph.
void Submit(Task task);
// Waits for the queue to empty. Throws the first fault since the last time.
void Synchronize();

bool IsCapturing();
void BeginCapture();
std::vector<Task> EndCapture();

}  // namespace twin
