// How long instructions take, in cycles of an AI core. docs/cost-model.md gives the sources.
//
// A core's time is worked out as it issues instructions, from what each waits for. It does not
// depend on the order in which the twin then runs them. Links between ranks take no time.
#pragma once

#include <cstdint>

#include "twin.h"

namespace twin::timing {

// The vendor's figures. An Mmad takes a cycle for each product of two fractals, and a few besides.
constexpr uint64_t kMmadCycles = 14;
constexpr uint64_t kL0ABytesPerCycle = 256, kL0BBytesPerCycle = 128, kFixpipeBytesPerCycle = 128;
constexpr uint64_t kVectorBytesPerCycle = 256;
// One of 24 cores' share, at 1.8 GHz, of 7 TB/s from L2 and of 1.6 TB/s to memory.
constexpr uint64_t kL2BytesPerCycle = 162, kMemoryBytesPerCycle = 37;
// The scalar unit stalls while MTE1 or M has this many instructions waiting.
constexpr uint64_t kQueueDepth = 32;

// Assumed: the scalar unit's time to issue an instruction, and to read a cached word.
constexpr uint64_t kIssueCycles = 10, kCachedLoadCycles = 2;
// Assumed: the latency of global memory, and of a flag between cores.
constexpr uint64_t kLatencyCycles = 400;

// The first load of part of a tensor comes from memory. The cubes that have work share its rate,
// which is that of an A2's twenty shares.
inline uint64_t FirstLoadCycles(uint64_t size_bytes, uint64_t cubes) {
  return size_bytes * cubes / (20 * kMemoryBytesPerCycle);
}

// Other loads are taken to hit L2. Rows that are not aligned to 512 bytes move at 70% of the rate.
inline uint64_t CopyCycles(uint64_t row_bytes, uint64_t stride_bytes, uint64_t rows) {
  const bool is_aligned = stride_bytes == row_bytes || stride_bytes % 512 == 0;
  return rows * row_bytes * 100 / (is_aligned ? 100 : 70) / kL2BytesPerCycle;
}

// From the end of a pipe's work on an instruction until its effect is complete.
constexpr uint64_t LatencyCycles(pipe_t pipe) {
  return pipe == PIPE_MTE2 || pipe == PIPE_MTE3 || pipe == PIPE_FIX ? kLatencyCycles : 0;
}

}  // namespace twin::timing
