#include "device.h"

#include <algorithm>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <utility>

#include "core.h"

namespace twin {
namespace {

using namespace std::chrono_literals;

// Runs kernels. Cores are coroutines, so sixty of them cost one thread, and a wait costs nothing.
class Chip {
 public:
  void Execute(KernelRun run, uint32_t blocks, int available) {
    // Each block may wait for any other, so all must be resident at once.
    Require(blocks >= 1 && int(blocks) <= available, "deadlock: a launch of ", blocks,
            " blocks on a device with ", available);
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
  }

 private:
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
};

struct Device {
  Device() { std::thread(&Device::Work, this).detach(); }

  void Work() {
    std::unique_lock held(mutex);
    while (true) {
      changed.wait(held, [&] { return !queue.empty(); });
      const Task& task = queue.front();
      held.unlock();
      std::optional<std::string> failure;
      try {
        task();
      } catch (const Fault& error) {
        failure = error.what();
      }
      held.lock();
      queue.pop_front();
      if (!fault) fault = failure;
      changed.notify_all();
    }
  }

  std::mutex mutex;
  std::condition_variable changed;
  // The task that is running stays at the front.
  std::deque<Task> queue;
  std::optional<std::string> fault;
  std::optional<std::vector<Task>> capture;
  Chip chip;
};

// Never destroyed, as its thread may be running when the process exits.
Device& TheDevice() {
  static Device& device = *new Device;
  return device;
}

}  // namespace

const char* Setting(const char* name, const char* fallback) {
  const char* value = getenv(name);
  return value ? value : fallback;
}

int Blocks() { return std::clamp(atoi(Setting("TWIN_BLOCKS", "3")), 1, kMaxBlocks); }

std::string Server() {
  const char* pod = Setting("TWIN_POD", nullptr);
  return pod ? Text("pod ", pod) : Setting("TWIN_SERVER", Setting("SHMEM_OPS_HOST", ""));
}

bool IsSynchronous() { return !Setting("TWIN_QUEUES", nullptr); }

void Launch(uint32_t blocks, void*, std::function<void()> kernel) {
  static std::atomic<uint32_t> launches;
  KernelRun run{};
  run.kernel = std::move(kernel);
  run.random.seed(atoi(Setting("TWIN_SEED", "0")) * 1'000'003 + launches++);
  run.mute_step = atoi(Setting("TWIN_MUTE_STEP", "-1"));
  std::istringstream places(Setting("TWIN_SKIP", ""));
  for (std::string place; getline(places, place, ',');) run.skipped.push_back(place);
  Submit([=, available = Blocks()] { TheDevice().chip.Execute(run, blocks, available); });
}

void Submit(Task task) {
  Device& device = TheDevice();
  std::unique_lock held(device.mutex);
  if (device.capture) return device.capture->push_back(std::move(task));
  device.queue.push_back(std::move(task));
  device.changed.notify_all();
  if (IsSynchronous()) device.changed.wait(held, [&] { return device.queue.empty(); });
}

void Synchronize() {
  Device& device = TheDevice();
  std::unique_lock held(device.mutex);
  Require(!device.capture, "a stream cannot be synchronised while it is captured");
  device.changed.wait(held, [&] { return device.queue.empty(); });
  if (device.fault) throw Fault(*std::exchange(device.fault, std::nullopt));
}

bool IsCapturing() {
  const std::lock_guard held(TheDevice().mutex);
  return TheDevice().capture.has_value();
}

void BeginCapture() {
  const std::lock_guard held(TheDevice().mutex);
  TheDevice().capture.emplace();
}

std::vector<Task> EndCapture() {
  const std::lock_guard held(TheDevice().mutex);
  return std::exchange(TheDevice().capture, std::nullopt).value();
}

}  // namespace twin
