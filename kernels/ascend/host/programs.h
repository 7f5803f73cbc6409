// A group's plans in device memory. Neither adding nor discarding one waits for the device, as
// calls whose routing varies do both every time.
#pragma once

#include <algorithm>
#include <list>
#include <vector>

#include "launch.h"
#include "stream_order.h"

struct AscendProgram {
  shmem_ops::DeviceMemory memory;
  uint64_t capacity_bytes = 0;
  shmem_ops::ProgramMap map{};
  bool in_graph = false;
  // Once it is discarded: the launches that may still read it.
  shmem_ops::StreamEvent readers;
  std::list<AscendProgram>::iterator self;
};

namespace shmem_ops {

class Programs {
 public:
  AscendProgram& Upload(const AscendPlan& plan, uint32_t lanes, uint32_t ranks) {
    std::vector<char> image;
    const auto append = [&](const auto* array, uint64_t count) {
      const uint64_t offset = image.size(), size_bytes = count * sizeof(*array);
      image.resize(AlignUp(offset + size_bytes, kLineBytes));
      std::copy_n(reinterpret_cast<const char*>(array), size_bytes, image.data() + offset);
      return offset;
    };
    const ProgramMap offsets{append(plan.lane_starts, lanes + 1), append(plan.owner_lanes, ranks),
                             append(plan.steps, plan.lane_starts[lanes]),
                             append(plan.regions, plan.region_count)};

    const RelaxedCapture relaxed;
    AscendProgram& program = Allocate(image.size());
    void* data = program.memory.get();
    CHECK_ACL(
        aclrtMemcpy(data, image.size(), image.data(), image.size(), ACL_MEMCPY_HOST_TO_DEVICE));
    const auto base = reinterpret_cast<uint64_t>(data);
    program.map = {base + offsets.lane_starts, base + offsets.owner_lanes, base + offsets.steps,
                   base + offsets.regions};
    return program;
  }

  // A program that a graph may replay is kept, and so is any that is discarded during a capture.
  void Discard(AscendProgram& program, StreamOrder& order) {
    order.queue.AwaitSubmitted();
    if (program.in_graph) return;
    const RelaxedCapture relaxed;
    if (!program.readers) program.readers = MakeEvent(ACL_EVENT_CAPTURE_STREAM_PROGRESS);
    if (order.Record(program.readers.get()))
      discarded_.splice(discarded_.end(), live_, program.self);
  }

 private:
  // Takes over the first discarded program that is unread and about that size, and frees those
  // before it.
  AscendProgram& Allocate(uint64_t size_bytes) {
    for (; !discarded_.empty() && HasEnded(discarded_.front().readers); discarded_.pop_front()) {
      const uint64_t capacity_bytes = discarded_.front().capacity_bytes;
      if (size_bytes > capacity_bytes || 4 * size_bytes < capacity_bytes) continue;
      live_.splice(live_.end(), discarded_, discarded_.begin());
      return live_.back();
    }
    // With room for the next routing's plan to be larger.
    const uint64_t capacity_bytes = size_bytes + size_bytes / 4;
    void* data = nullptr;
    CHECK_ACL(aclrtMalloc(&data, capacity_bytes, ACL_MEM_MALLOC_HUGE_FIRST));
    AscendProgram& program = live_.emplace_back();
    program.memory.reset(data);
    program.capacity_bytes = capacity_bytes;
    program.self = std::prev(live_.end());
    return program;
  }

  std::list<AscendProgram> live_, discarded_;
};

}  // namespace shmem_ops
