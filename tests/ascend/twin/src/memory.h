// The device's address space. Its addresses fault if the host or a kernel follows them directly,
// so every access goes through the model. Any other address is a tensor's, in host memory.
#pragma once

#include "heaps.h"

namespace twin {

// Where some bytes really are.
struct Backing {
  uint8_t* data;
  // If they are in this rank's heap.
  Heaps* heaps;
  uint64_t offset_bytes;
};

// Addresses are reused as soon as possible, as stale cache lines then show.
uint64_t Allocate(uint64_t size_bytes, Heaps* heaps = nullptr);
bool Free(uint64_t address);

// Faults if the bytes are the device's, but not all in one live allocation.
Backing Resolve(uint64_t address, uint64_t size_bytes);

}  // namespace twin
