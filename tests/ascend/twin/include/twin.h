// The twin's primitives, into which kernel_operator.h and shmem.h translate the vendor's calls.
#pragma once

#include <cstdint>
#include <functional>

// PIPE_NIC and PIPE_SDMA are our own: the network card and the SDMA engine, as one core's transfers
// see them. PIPE_ALL is last, and so is also the number of pipes.
enum pipe_t {
  PIPE_S,
  PIPE_V,
  PIPE_M,
  PIPE_MTE1,
  PIPE_MTE2,
  PIPE_MTE3,
  PIPE_FIX,
  PIPE_NIC,
  PIPE_SDMA,
  PIPE_ALL
};

namespace twin {

enum class Space { kUb, kL1, kL0A, kL0B, kL0C, kUnmodelled };
enum class Type { kF16, kBf16, kF32, kI4, kI8, kU16, kI32 };

// An address in one of the current core's buffers.
struct Local {
  Space space = Space::kUnmodelled;
  uint64_t offset_bytes = 0;

  Local operator+(uint64_t bytes) const { return {space, offset_bytes + bytes}; }
};

// An address in global memory, or with a `pe`, the same place in that rank's heap.
struct Global {
  static constexpr int kHere = -1;
  uint64_t address;
  int pe = kHere;
  bool by_roce = false;
};

// Where a synchronisation call is written, so that TWIN_SKIP can take it out.
struct Site {
  const char* file;
  int line;

  static Site Here(const char* file = __builtin_FILE(), int line = __builtin_LINE()) {
    return {file, line};
  }
};

// Races in the heaps can be tracked only among kernels that signal through whole cache lines.
enum class Races { kTracked, kUntracked };
void Launch(uint32_t blocks, void* stream, std::function<void()> kernel,
            Races races = Races::kTracked);
// Where the host can reach the bytes at a device address.
[[gnu::visibility("default")]] void* HostAddress(uint64_t address, uint64_t size_bytes);
// Whether the host waits for each launch and copy, so that it can use CPU tensors as device memory.
bool IsSynchronous();

bool OnCube();
int64_t Block();
int64_t SubBlock();
int64_t Cycles();
void MarkStep(uint32_t step);
void SetFlagBase(uint64_t address, Site site);

void SetEvent(pipe_t from, pipe_t to, int32_t id, Site site);
void WaitEvent(pipe_t from, pipe_t to, int32_t id, Site site);
void Barrier(pipe_t pipe, Site site);
void SetCrossFlag(int mode, pipe_t pipe, uint16_t id, Site site);
void WaitCrossFlag(uint16_t id, Site site);

uint64_t ScalarLoad(uint64_t address, uint64_t size_bytes);
void ScalarStore(uint64_t address, uint64_t size_bytes, uint64_t value);
void FlushCache(uint64_t address, bool whole, Site site);
void SetSignal(Global signal, uint32_t value, Site site);
void AddToSignal(Global signal, uint32_t value, Site site);

// DataCopyPad's shape. Gaps count bytes in global memory, and 32-byte blocks in UB.
struct Rows {
  uint32_t count, row_bytes, gm_gap_bytes, ub_gap_blocks;
};
void CopyRows(Local ub, Global gm, Rows rows, bool to_gm);

// The UB scratch space and the event that SHMEM's RoCE and SDMA calls use.
struct Doorbell {
  Local scratch;
  uint32_t event;
};
// One of the two ends names the peer.
void PostRoce(Global dst, Global src, uint64_t size_bytes, Doorbell doorbell);
void QuietRoce(int pe, Doorbell doorbell, Site site);
void PostSdma(Global dst, Global src, uint64_t size_bytes, Doorbell doorbell);
void QuietSdma(Doorbell doorbell, Site site);

struct Vector {
  Local at;
  Type type;
};
enum class Math {
  kCopy,
  kAdd,
  kMax,
  kMin,
  kDivide,
  kMultiply,
  kSqrt,
  kScale,
  kFill,
  kShift,
  kExp,
  kAnd,
  kOr,
  kNot
};
void Compute(const char* name, Math math, Vector dst, Vector left, Vector right, double scalar,
             int64_t count);

// An operand of an instruction that repeats: the distances between its blocks and its repeats.
struct Strided {
  Local at;
  uint8_t block_stride_blocks, repeat_stride_blocks;
};
// Either kAdd or kMultiply.
void ComputeRepeats(Math math, Strided dst, Strided left, Strided right, uint64_t elems,
                    uint8_t repeats);
// Keeps every other element, by one of GatherMask's fixed patterns.
void KeepAlternate(Local dst, Strided src, uint8_t pattern, uint16_t repeats);
void SpreadToBlocks(Strided dst, Local src, uint8_t repeats);

[[noreturn]] void OutOfRange(const char* what);

}  // namespace twin
