// torch_npu hands its operators to a thread that submits them to the device. A launch that joins
// that queue comes after the operators that make its inputs, and the caller waits for none of them.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <functional>
#include <memory>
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
    using Enqueue = void (*)(const std::string& name, const std::function<int()>&, bool waits);
    // torch_npu destroys a task long after it has run, or drops it unrun after an error.
    const auto task = [launch = std::move(launch), place = std::make_shared<Place>(*this)] {
      launch();
      place->Leave();
      return 0;
    };
    reinterpret_cast<Enqueue>(stream.enqueue)("shmem_ops", task, false);
  }

  // Waits until every launch so far is in its stream.
  void AwaitSubmitted() {
    // Longer than an operator ahead of ours takes to compile.
    constexpr std::chrono::minutes kLimit(10);
    std::unique_lock held(mutex_);
    if (!left_.wait_for(held, kLimit, [&] { return queued_ == 0; })) {
      throw std::runtime_error("torch_npu's task queue has held a launch for 10 minutes");
    }
  }

 private:
  class Place {
   public:
    explicit Place(TaskQueue& queue) : queue_(queue) {
      const std::lock_guard held(queue_.mutex_);
      ++queue_.queued_;
    }
    Place(const Place&) = delete;
    ~Place() { Leave(); }

    void Leave() {
      const std::lock_guard held(queue_.mutex_);
      if (!std::exchange(has_left_, true)) --queue_.queued_;
      queue_.left_.notify_all();
    }

   private:
    TaskQueue& queue_;
    bool has_left_ = false;
  };

  std::mutex mutex_;
  std::condition_variable left_;
  uint64_t queued_ = 0;
  std::atomic<void*> last_stream_ = nullptr;
};

}  // namespace shmem_ops
