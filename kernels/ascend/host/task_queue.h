// torch_npu hands its operators to a thread that submits them to the device. A launch that joins
// that queue comes after the operators that make its inputs, and the caller waits for none of them.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <utility>

#include "shmem_ops_ascend.h"
#include "vendor.h"

static_assert(_GLIBCXX_USE_CXX11_ABI, "torch_npu takes libstdc++'s strings of C++11");

namespace shmem_ops {

// One device's launches that are still in the queue.
class TaskQueue {
 public:
  // Runs `launch` after those submitted before it. If it throws in the queue, torch_npu raises.
  void Submit(AscendStream stream, std::function<void()> launch) {
    // Each stream may have a queue of its own.
    if (last_stream_.exchange(stream.handle) != stream.handle || !stream.enqueue) AwaitSubmitted();
    if (!stream.enqueue) return launch();
    // Launches must enter the queue in the order of their numbers.
    const std::lock_guard held(submitting_);
    enqueue_ = reinterpret_cast<Enqueue>(stream.enqueue);
    const uint64_t number = ++entered_;
    Join(number, [this, number, launch = std::move(launch)] {
      launch();
      LeaveThrough(number);
    });
  }

  // Waits until every launch so far is in its stream.
  void AwaitSubmitted() {
    // Longer than an operator ahead of ours takes to compile.
    constexpr int kLimitS = 600;
    const uint64_t last = entered_;
    for (int waited_s = 0; !HasLeftWithin(std::chrono::seconds(1), last); ++waited_s) {
      if (waited_s == kLimitS) {
        throw std::runtime_error("torch_npu's task queue has held a launch for 10 minutes");
      }
      // A queue that is stopped drops its tasks without a word, but refuses new ones.
      Join(last, [] {});
    }
  }

 private:
  using Enqueue = void (*)(const std::string& name, const std::function<int()>&, bool waits);

  // If the queue refuses the task, it has dropped the launches up to `last` too.
  void Join(uint64_t last, std::function<void()> task) {
    try {
      enqueue_.load()("shmem_ops", [task = std::move(task)] { return task(), 0; }, false);
    } catch (...) {
      LeaveThrough(last);
      throw;
    }
  }

  void LeaveThrough(uint64_t number) {
    const std::lock_guard held(mutex_);
    left_through_ = std::max(left_through_, number);
    left_.notify_all();
  }

  bool HasLeftWithin(std::chrono::seconds time, uint64_t number) {
    std::unique_lock held(mutex_);
    return left_.wait_for(held, time, [&] { return left_through_ >= number; });
  }

  std::mutex submitting_, mutex_;
  std::condition_variable left_;
  std::atomic<uint64_t> entered_ = 0;
  uint64_t left_through_ = 0;
  std::atomic<Enqueue> enqueue_ = nullptr;
  std::atomic<void*> last_stream_ = nullptr;
};

}  // namespace shmem_ops
