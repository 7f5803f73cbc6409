#include "streams.h"

#include <algorithm>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <optional>
#include <thread>
#include <utility>

#include "fault.h"
#include "twin.h"

namespace twin {
namespace {

constexpr std::chrono::milliseconds kDelay(10);

struct Queued {
  Task task;
  StreamClock after;
  std::chrono::steady_clock::time_point due;
};

struct Stream {
  std::deque<Queued> queue;
  // What its next task comes after.
  StreamClock clock;
  std::optional<std::vector<Task>> capture;
};

struct Runtime {
  std::mutex mutex;
  std::condition_variable changed;
  std::map<void*, Stream> streams;
  // The tasks that have ended, those that the host waits for, and those that it has seen end.
  StreamClock ended, awaited, seen;
  std::optional<std::string> fault;
};

// Never destroyed, as its threads may be running when the process exits.
Runtime& runtime = *new Runtime;
thread_local StreamClock task_clock;

void Join(StreamClock& clock, const StreamClock& other) {
  for (const auto& [handle, count] : other) clock[handle] = std::max(clock[handle], count);
}

void Work(void* handle) {
  std::unique_lock held(runtime.mutex);
  std::deque<Queued>& queue = runtime.streams[handle].queue;
  while (true) {
    runtime.changed.wait(held, [&] { return !queue.empty(); });
    Queued next = std::move(queue.front());
    queue.pop_front();
    const uint64_t number = runtime.ended[handle] + 1;
    runtime.changed.wait_until(held, next.due, [&] { return runtime.awaited[handle] >= number; });
    runtime.changed.wait(held, [&] { return Includes(runtime.ended, next.after); });
    held.unlock();
    task_clock = std::move(next.after);
    task_clock[handle] = number;
    std::optional<std::string> failure;
    try {
      std::exchange(next.task, nullptr)();
    } catch (const std::exception& error) {
      failure = error.what();
    }
    held.lock();
    runtime.ended[handle] = number;
    if (!runtime.fault) runtime.fault = failure;
    runtime.changed.notify_all();
  }
}

// The caller holds the mutex.
Stream& StreamOf(void* handle) {
  const auto [entry, is_new] = runtime.streams.try_emplace(handle);
  if (is_new) std::thread(Work, handle).detach();
  Join(entry->second.clock, runtime.seen);
  return entry->second;
}

Stream& Uncaptured(void* handle) {
  Stream& stream = StreamOf(handle);
  Require(!stream.capture, "this call would break the capture of a graph");
  return stream;
}

void AwaitEnd(std::unique_lock<std::mutex>& held, const StreamClock clock) {
  Join(runtime.awaited, clock);
  runtime.changed.notify_all();
  runtime.changed.wait(held, [&] { return Includes(runtime.ended, clock); });
  Join(runtime.seen, clock);
}

}  // namespace

bool Includes(const StreamClock& clock, const StreamClock& other) {
  return std::all_of(other.begin(), other.end(), [&](const auto& entry) {
    const auto own = clock.find(entry.first);
    return (own == clock.end() ? 0 : own->second) >= entry.second;
  });
}

void Submit(void* handle, Task task) {
  std::unique_lock held(runtime.mutex);
  Stream& stream = StreamOf(handle);
  if (stream.capture) return stream.capture->push_back(std::move(task));
  stream.queue.push_back(
      {std::move(task), stream.clock, std::chrono::steady_clock::now() + kDelay});
  ++stream.clock[handle];
  if (IsSynchronous()) return AwaitEnd(held, stream.clock);
  if (stream.queue.size() == 1) runtime.changed.notify_all();
}

const StreamClock& TaskClock() { return task_clock; }

StreamClock Record(void* handle) {
  const std::lock_guard held(runtime.mutex);
  return Uncaptured(handle).clock;
}

StreamClock RecordAll() {
  const std::lock_guard held(runtime.mutex);
  StreamClock all;
  for (const auto& entry : runtime.streams) Join(all, Uncaptured(entry.first).clock);
  return all;
}

void StreamWait(void* handle, const StreamClock& clock) {
  const std::lock_guard held(runtime.mutex);
  Join(Uncaptured(handle).clock, clock);
}

void HostWait(const StreamClock& clock) {
  std::unique_lock held(runtime.mutex);
  AwaitEnd(held, clock);
  if (runtime.fault) throw Fault(*std::exchange(runtime.fault, std::nullopt));
}

bool HasEnded(const StreamClock& clock) {
  const std::lock_guard held(runtime.mutex);
  if (!Includes(runtime.ended, clock)) return false;
  Join(runtime.seen, clock);
  return true;
}

bool IsCapturing(void* handle) {
  const std::lock_guard held(runtime.mutex);
  return StreamOf(handle).capture.has_value();
}

bool IsAnyCapturing() {
  const std::lock_guard held(runtime.mutex);
  return std::any_of(runtime.streams.begin(), runtime.streams.end(),
                     [](const auto& entry) { return entry.second.capture.has_value(); });
}

void BeginCapture(void* handle) {
  const std::lock_guard held(runtime.mutex);
  Uncaptured(handle).capture.emplace();
}

std::vector<Task> EndCapture(void* handle) {
  const std::lock_guard held(runtime.mutex);
  Require(StreamOf(handle).capture.has_value(), "the stream is not being captured");
  return *std::exchange(StreamOf(handle).capture, std::nullopt);
}

}  // namespace twin
