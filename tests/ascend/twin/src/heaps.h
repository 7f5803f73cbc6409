// One SHMEM instance: every rank's heap in one shared file, with a record of who touched what.
#pragma once

#include <atomic>
#include <chrono>
#include <string>
#include <vector>

#include "twin.h"

namespace twin {

constexpr int kMaxBlocks = 25, kCoresPerBlock = 3, kMaxCores = kMaxBlocks * kCoresPerBlock;
constexpr uint64_t kLineBytes = 64;

// A core of some rank. Each block has an AIC, then two AIVs.
struct CoreId {
  int rank, core;

  bool operator==(CoreId other) const { return rank == other.rank && core == other.core; }
  std::string Name() const;
  // A Clock has an entry for a core's loads, one for its stores, and one for each DMA engine.
  size_t ClockIndex(pipe_t pipe) const {
    return (rank * kMaxCores + core) * 4 +
           (pipe >= PIPE_NIC ? 2 + pipe - PIPE_NIC : pipe != PIPE_MTE2);
  }
};

// How many instructions of each pipe that reaches global memory are sure to be complete.
using Clock = std::vector<uint32_t>;
void Join(Clock& clock, const uint32_t* other);

// Evenly spaced runs of bytes.
struct Footprint {
  uint64_t start_bytes, row_bytes, stride_bytes, rows;

  uint64_t End() const { return start_bytes + (rows - 1) * stride_bytes + row_bytes; }
  bool Overlaps(const Footprint& other) const;
};

struct Access {
  Footprint bytes;
  CoreId core;
  pipe_t pipe;
  uint32_t tick, step;
  bool stores;
};

// Those besides MTE.
struct Engines {
  bool roce, sdma;
};

class Heaps {
 public:
  struct Place {
    int pe;
    uint64_t offset_bytes;
  };

  Heaps(int file, int rank, int ranks, uint64_t heap_bytes, Engines engines);
  Heaps(const Heaps&) = delete;
  ~Heaps();

  uint8_t* Bytes(int pe) const;
  bool SharesServerWith(int pe) const;
  // Whether all ranks arrived in time.
  bool Barrier();

  // Faults unless `clock` orders the access after each recent one that it conflicts with.
  void Record(int pe, const Access& access, const Clock& clock);

  // A scalar cache's write-back, whose readers are then ordered after `clock`. Faults if another
  // core has written the line in the same launch, or another rank ever has.
  void WriteLine(int pe, uint64_t offset_bytes, const uint8_t* line, CoreId writer, uint64_t launch,
                 const Clock& clock);
  void ReadLine(uint64_t offset_bytes, uint8_t* line, Clock& clock);

  // A RoCE transfer. If it reads a line that a scalar unit wrote, that write's clock goes along.
  void Transfer(Place to, Place from, uint64_t size_bytes, CoreId writer, uint64_t launch);

  // It changes whenever a line of this rank's is written back, or one of a rank that it polls.
  uint32_t WakeCount() const;
  void Sleep(uint32_t wake_count, std::chrono::milliseconds at_most) const;

  // A fault stops every rank, so that none has to wait for its timeout.
  void Abort(const std::string& fault);
  void CheckAborted() const;

  const int rank, ranks;
  const uint64_t heap_bytes;
  const Engines engines;
  // This rank's vector clock at the end of its last kernel.
  Clock last_kernel_clock;

 private:
  struct Header;
  struct RankState;
  struct Line;

  // WriteLine, for the start of a line, and without waking anybody.
  void Store(Place at, const uint8_t* bytes, uint64_t size_bytes, CoreId writer, uint64_t launch,
             const Clock& clock);
  void Wake(int pe);
  RankState& StateOf(int pe) const;
  Line& LineAt(int pe, uint64_t offset_bytes) const;
  uint32_t* ClockOf(int pe, const Line& line) const;
  uint64_t RankBytes() const;

  Header* header_;
  uint32_t barriers_ = 0;
};

}  // namespace twin
