// Makes a device's kernels run in the order of their launches, whichever streams those are on.
//
// A group's calls share its heap. And a call occupies every core until its peers have made it too,
// so two groups' calls would deadlock if two ranks started them in different orders.
#pragma once

#include <atomic>
#include <map>
#include <mutex>
#include <optional>

#include "task_queue.h"
#include "vendor.h"

namespace shmem_ops {

class StreamOrder {
 public:
  // For the current device. Never destroyed, as ACL may be gone by the time the process exits.
  static StreamOrder& Of(int32_t device) {
    static std::mutex mutex;
    static auto& orders = *new std::map<int32_t, StreamOrder>;
    const std::lock_guard held(mutex);
    return orders[device];
  }

  // Calls `launch`, whose work on `stream` then comes after all earlier launches. A launch that is
  // captured has no place in the order until its graph is replayed.
  template <class Body>
  void Append(aclrtStream stream, Body launch) {
    const std::lock_guard held(mutex_);
    if (IsCapturing(stream)) {
      captured_stream_ = stream;
      ++captures;
      return launch(true);
    }
    if (last_stream_ && *last_stream_ != stream && !IsCapturing(*last_stream_)) {
      CHECK_ACL(aclrtRecordEvent(switch_.get(), *last_stream_));
      CHECK_ACL(aclrtStreamWaitEvent(stream, switch_.get()));
    }
    last_stream_ = stream;
    launch(false);
  }

  // Makes `event` stand for the launches so far. That cannot be done during a capture.
  bool Record(aclrtEvent event) {
    const std::optional<aclrtStream> stream = Uncaptured();
    if (stream) CHECK_ACL(aclrtRecordEvent(event, *stream));
    return stream.has_value();
  }

  // Waits for the launches so far. Nor can that.
  bool Drain() {
    const std::optional<aclrtStream> stream = Uncaptured();
    if (stream) CHECK_ACL(aclrtSynchronizeStream(*stream));
    return stream.has_value();
  }

  // The launches that have yet to be appended.
  TaskQueue queue;
  // How many launches have been captured, and how many graphs of them replayed.
  std::atomic<uint64_t> captures = 0, replays = 0;

 private:
  // The last launch's stream, unless a graph is being captured.
  std::optional<aclrtStream> Uncaptured() {
    queue.AwaitSubmitted();
    const std::lock_guard held(mutex_);
    if (captured_stream_ && IsCapturing(*captured_stream_)) return std::nullopt;
    return last_stream_ && !IsCapturing(*last_stream_) ? last_stream_ : std::nullopt;
  }

  std::mutex mutex_;
  std::optional<aclrtStream> last_stream_, captured_stream_;
  const StreamEvent switch_ = MakeEvent(ACL_EVENT_SYNC);
};

}  // namespace shmem_ops
