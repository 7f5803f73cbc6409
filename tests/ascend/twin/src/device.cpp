#include "device.h"

#include <algorithm>
#include <fstream>
#include <mutex>
#include <utility>

#include "acl/acl.h"
#include "core.h"
#include "streams.h"

namespace twin {
namespace {

using namespace std::chrono_literals;

// Runs kernels. Cores are coroutines, so sixty of them cost one thread, and a wait costs nothing.
class Chip {
 public:
  void Execute(KernelRun run, uint32_t blocks) {
    const std::lock_guard held(mutex_);
    const StreamClock last = std::exchange(last_kernel_, TaskClock());
    Require(Includes(TaskClock(), last),
            "nothing orders two kernels on different streams, so ranks may run them in different "
            "orders");
    run.start = std::chrono::steady_clock::now();
    run.number = ++launches_;
    for (size_t index = 0; index < blocks * kCoresPerBlock; ++index) {
      if (index == cores_.size()) cores_.push_back(std::make_unique<Core>(index));
      run.cores.push_back(cores_[index].get());
      cores_[index]->Start(run);
    }
    try {
      Schedule(run);
      for (const Core* core : run.cores) core->CheckClean();
    } catch (const Fault& fault) {
      if (run.heaps) run.heaps->Abort(fault.what());
      cores_.clear();
      throw;
    }
    for (const Core* core : run.cores) {
      if (!core->others.empty())
        Join(run.heaps->last_kernel_clock, core->ClockWith(core->issued).data());
    }
    if (!run.times_path.empty()) WriteTimes(run);
  }

 private:
  // The cycles until the last core is done, and for each AIC, those in which it multiplies.
  static void WriteTimes(const KernelRun& run) {
    uint64_t cycles = 0;
    std::string busy;
    for (const Core* core : run.cores) {
      for (int pipe = 0; pipe < PIPE_ALL; ++pipe) {
        cycles = std::max(cycles, core->timeline.Drained(pipe_t(pipe)));
      }
      if (core->IsCube()) busy += Text(busy.empty() ? "" : ", ", core->timeline.product_cycles);
    }
    std::ofstream(run.times_path, std::ios::app)
        << Text("{\"cycles\": ", cycles, ", \"cube_busy_cycles\": [", busy, "]}\n");
  }

  static void Schedule(KernelRun& run) {
    std::vector<Core*> live = run.cores;
    const auto is_done = [](const Core* core) { return core->IsDone(); };
    const auto polls = [](const Core* core) { return core->polling; };
    while (!live.empty()) {
      const uint32_t wake_count = run.heaps ? run.heaps->WakeCount() : 0;
      std::shuffle(live.begin(), live.end(), run.random);
      bool moved = false;
      for (Core* core : live) {
        for (int turns = 1 << run.random() % 8; turns > 0 && core->Advance(); --turns) moved = true;
      }
      live.erase(std::remove_if(live.begin(), live.end(), is_done), live.end());
      if (moved) continue;
      if (std::none_of(live.begin(), live.end(), polls)) {
        Fail(live[0]->Where(), ": deadlock: it waits for ", live[0]->awaited, " for ever");
      }
      run.heaps->CheckAborted();
      run.heaps->Sleep(wake_count, 20ms);
      ++run.sleeps;
    }
  }

  std::vector<std::unique_ptr<Core>> cores_;
  uint64_t launches_ = 0;
  std::mutex mutex_;
  StreamClock last_kernel_;
};

}  // namespace

const char* Setting(const char* name, const char* fallback) {
  const char* value = getenv(name);
  return value ? value : fallback;
}

int Blocks() { return std::clamp(atoi(Setting("TWIN_BLOCKS", "3")), 1, kMaxBlocks); }

const char* SocName() { return Setting("TWIN_SOC", "Ascend910B4"); }

int32_t CardOf(int32_t device) { return atoi(Setting("TWIN_CARD", Text(device).c_str())); }

std::string Server() {
  if (const char* pod = Setting("TWIN_POD", nullptr)) return Text("pod ", pod);
  int32_t device = 0;
  Require(aclrtGetDevice(&device) == ACL_SUCCESS, "the thread has no current device");
  // A2 cards are linked in sets of eight.
  const bool is_a2 = std::string(SocName()).rfind("Ascend910B", 0) == 0;
  return Text(Setting("TWIN_SERVER", Setting("SHMEM_OPS_HOST", "")), "/",
              is_a2 ? CardOf(device) / 8 : 0);
}

bool IsSynchronous() { return !Setting("TWIN_QUEUES", nullptr); }

void Launch(uint32_t blocks, void* stream, std::function<void()> kernel, Races races) {
  static std::atomic<uint32_t> launches;
  // Never destroyed, as a stream may be using it when the process exits.
  static Chip& chip = *new Chip;
  KernelRun run{};
  run.kernel = std::move(kernel);
  run.tracks_races = races == Races::kTracked;
  run.random.seed(atoi(Setting("TWIN_SEED", "0")) * 1'000'003 + launches++);
  run.mute_step = atoi(Setting("TWIN_MUTE_STEP", "-1"));
  run.reaches_host = !Setting("TWIN_NO_HOST", nullptr);
  run.clock_speed = atoi(Setting("TWIN_CLOCK_SPEED", "1"));
  run.op_timeout = std::chrono::milliseconds(op_timeout_ms);
  run.times_path = Setting("TWIN_TIMES", "");
  std::istringstream places(Setting("TWIN_SKIP", ""));
  for (std::string place; getline(places, place, ',');) run.skipped.push_back(place);
  const bool is_shared = Setting("HCCL_OP_EXPANSION_MODE", "") == std::string("AIV");
  Submit(stream, [=, available = Blocks()] {
    // Each block may wait for any other, so all must be resident at once.
    Require(blocks >= 1 && int(blocks) <= available, "deadlock: a launch of ", blocks,
            " blocks on a device with ", available);
    Require(!is_shared || int(blocks) < available,
            "deadlock: a launch needs every block, but in AIV mode HCCL may hold vector cores");
    chip.Execute(run, blocks);
  });
}

}  // namespace twin
