#include "memory.h"

#include <sys/mman.h>

#include <map>
#include <mutex>

#include "fault.h"

namespace twin {
namespace {

constexpr uint64_t kSpaceBytes = uint64_t{1} << 38, kGuardBytes = 2 << 20;

struct Allocation {
  uint64_t size_bytes;
  Heaps* heaps;
  std::vector<uint8_t> bytes;
};

std::mutex mutex;
auto& allocations = *new std::map<uint64_t, Allocation>;

uint64_t SpaceStart() {
  static void* const start =
      mmap(nullptr, kSpaceBytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  Require(start != MAP_FAILED, "cannot reserve the device's address space");
  return reinterpret_cast<uint64_t>(start);
}

}  // namespace

uint64_t Allocate(uint64_t size_bytes, Heaps* heaps) {
  const std::lock_guard held(mutex);
  const auto guarded = [](uint64_t bytes) { return (bytes / kGuardBytes + 2) * kGuardBytes; };
  uint64_t address = SpaceStart() + kGuardBytes;
  for (const auto& [start, taken] : allocations) {
    if (address + guarded(size_bytes) <= start) break;
    address = start + guarded(taken.size_bytes);
  }
  Require(address + size_bytes < SpaceStart() + kSpaceBytes, "the device is out of memory");
  const uint64_t own_bytes = heaps ? 0 : size_bytes;
  allocations[address] = {size_bytes, heaps, std::vector<uint8_t>(own_bytes, 0xFF)};
  return address;
}

bool Free(uint64_t address) {
  const std::lock_guard held(mutex);
  return allocations.erase(address) == 1;
}

void* HostAddress(uint64_t address, uint64_t size_bytes) {
  return Resolve(address, size_bytes).data;
}

Backing Resolve(uint64_t address, uint64_t size_bytes) {
  if (address - SpaceStart() >= kSpaceBytes) {
    return {reinterpret_cast<uint8_t*>(address), nullptr, 0};
  }
  std::unique_lock held(mutex);
  const auto after = allocations.upper_bound(address);
  const auto found = after == allocations.begin() ? allocations.end() : std::prev(after);
  // A fault stops a core without unwinding it, so no lock may be held then.
  held.unlock();
  Require(found != allocations.end(), "an address outside any device allocation");
  auto& [start, allocation] = *found;
  const uint64_t offset_bytes = address - start;
  Require(offset_bytes + size_bytes <= allocation.size_bytes, "an address outside ",
          allocation.heaps ? "the symmetric heap" : "any device allocation");
  Heaps* heaps = allocation.heaps;
  uint8_t* data = heaps ? heaps->Bytes(heaps->rank) : allocation.bytes.data();
  return {data + offset_bytes, heaps, offset_bytes};
}

}  // namespace twin
