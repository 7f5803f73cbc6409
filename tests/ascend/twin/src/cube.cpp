// The cube core's instructions. Its buffers hold fractals: 16 lines of one block each, or for
// sums, 16 x 16 elements.

#include <algorithm>

#include "core.h"
#include "kernel_operator.h"
#include "numbers.h"

namespace twin {
namespace {

constexpr uint64_t kSide = 16, kFractalElems = kSide * kSide;
constexpr uint64_t kFractalBytes = kSide * kBlockBytes;
constexpr uint64_t kSumFractalBytes = kFractalElems * sizeof(float);

uint64_t Fractals(uint64_t count) { return (count + kSide - 1) / kSide; }
uint64_t Blocks(uint64_t count, Type type) {
  return (count * SizeOf(type) + kBlockBytes - 1) / kBlockBytes;
}

uint64_t LoadCycles(Space space, uint64_t fractals) {
  return fractals * kFractalBytes /
         (space == Space::kL0A ? timing::kL0ABytesPerCycle : timing::kL0BBytesPerCycle);
}

// Lets every other cube get as far as a wait, a load or its end, and counts those that go on.
uint64_t WorkingCubes(Core& core) {
  KernelRun& run = *core.run;
  if (run.times_path.empty()) return 1;
  const auto count = [&](bool or_running) {
    return uint64_t(std::count_if(run.cores.begin(), run.cores.end(), [&](const Core* own) {
      return own->IsCube() && !own->returned && (or_running || own->IsWaiting());
    }));
  };
  if (run.working_cubes == 0) {
    core.Await("the other cubes", [&] { return run.working_cubes || count(false) == count(true); });
  }
  if (run.working_cubes == 0) run.working_cubes = count(true);
  return run.working_cubes;
}

uint64_t GlobalLoadCycles(Core& core, Global src, Footprint bytes) {
  const uint64_t from_l2 = timing::CopyCycles(bytes.row_bytes, bytes.stride_bytes, bytes.rows);
  if (Resolve(src.address, 1).heaps || !core.run->loaded.insert(src.address).second) return from_l2;
  const uint64_t size_bytes = bytes.rows * bytes.row_bytes;
  return std::max(from_l2, timing::FirstLoadCycles(size_bytes, WorkingCubes(core)));
}

// An Mmad with one of these waits until L0C is empty. With the second, it then marks its result as
// full. A Fixpipe with the second waits until L0C is full, and marks it as empty.
constexpr uint8_t kKeepsUnitFlag = 2, kFlipsUnitFlag = 3;

// A unit flag orders the two pipes' accesses to L0C, but does not show that a store has arrived.
void ForgetL0CAccesses(Core& core) {
  auto& history = core.buffers[int(Space::kL0C)].history;
  std::fill_n(history.begin(), core.full_l0c_bytes / kBlockBytes, Buffer::History{});
}

// A's fractals are row-major and go by rows, B's are column-major and go by rows, and C's are
// row-major and go by columns.
template <class Sum>
void Accumulate(uint8_t* sums, const uint8_t* left, const uint8_t* right, Type type,
                const AscendC::MmadParams& p) {
  const uint64_t down = Fractals(p.m), across = Fractals(p.n), deep = Blocks(p.k, type);
  constexpr uint64_t kLineElems = kBlockBytes / (std::is_integral_v<Sum> ? 1 : 2);
  const auto factor = [&](const uint8_t* bytes, uint64_t fractal, uint64_t line,
                          uint64_t k) -> Sum {
    const uint64_t index = (fractal * kSide + line % kSide) * kLineElems + k % kLineElems;
    return type == Type::kI8 ? Get<int8_t>(bytes, index) : Widen(type, bytes, index);
  };
  std::vector<Sum> rows(down * kSide * p.k), strip(p.k * kSide);
  for (uint64_t row = 0; row < down * kSide; ++row) {
    for (uint64_t k = 0; k < p.k; ++k) {
      rows[row * p.k + k] = factor(left, row / kSide * deep + k / kLineElems, row, k);
    }
  }
  for (uint64_t column = 0; column < across; ++column) {
    for (uint64_t at = 0; at < strip.size(); ++at) {
      const uint64_t k = at / kSide;
      strip[at] = factor(right, k / kLineElems * across + column, at, k);
    }
    for (uint64_t row = 0; row < down * kSide; ++row) {
      uint8_t* stored = sums + (column * down * kSide + row) * kSide * sizeof(Sum);
      Sum sum[kSide] = {};
      if (!p.cmatrixInitVal) memcpy(sum, stored, sizeof(sum));
      for (uint64_t k = 0; k < p.k; ++k) {
#pragma GCC unroll 16
        for (uint64_t col = 0; col < kSide; ++col) {
          sum[col] += rows[row * p.k + k] * strip[k * kSide + col];
        }
      }
      memcpy(stored, sum, sizeof(sum));
    }
  }
}

}  // namespace

// Each row is cut into blocks, the last padded with zeros.
void CopyToFractals(Local dst, Global src, Type type, const AscendC::Nd2NzParams& p) {
  Instruction copy(PIPE_MTE2, "DataCopy");
  copy.Limit("ndNum", p.ndNum, 1, 1);
  copy.Limit("nValue", p.nValue, 1, 16384);
  copy.Limit("dValue", p.dValue, 1, 65535);
  copy.Limit("dstNzC0Stride", p.dstNzC0Stride, 1, 16384);
  // The strides between rows do not matter if there is only one.
  copy.Limit("srcDValue", p.srcDValue, p.nValue > 1, 65535);
  copy.Limit("dstNzNStride", p.dstNzNStride, p.nValue > 1, 1);
  uint8_t* tile = nullptr;
  for (uint64_t block = Blocks(p.dValue, type); block-- > 0;) {
    const Local column = dst + block * p.dstNzC0Stride * kBlockBytes;
    tile = copy.Write(column, Space::kL1, p.nValue * kBlockBytes);
  }
  const uint64_t row_bytes = p.dValue * SizeOf(type), stride_bytes = p.srcDValue * SizeOf(type);
  const uint8_t* rows = copy.Touch(src, {0, row_bytes, stride_bytes, p.nValue}, false);
  copy.Queue(
      [=] {
        for (uint64_t row = 0; row < p.nValue; ++row) {
          for (uint64_t at = 0; at < row_bytes; at += kBlockBytes) {
            uint8_t* block = tile + at * p.dstNzC0Stride + row * kBlockBytes;
            memset(block, 0, kBlockBytes);
            memcpy(block, rows + row * stride_bytes + at, std::min(kBlockBytes, row_bytes - at));
          }
        }
      },
      GlobalLoadCycles(copy.core, src, {0, row_bytes, stride_bytes, p.nValue}));
}

void CopyBlocks(Local dst, Global src, const AscendC::DataCopyParams& p) {
  Instruction copy(PIPE_MTE2, "DataCopy");
  copy.Limit("blockCount", p.blockCount, 1, 4095);
  copy.Limit("blockLen", p.blockLen, 1, 65535);
  const uint64_t run_bytes = p.blockLen * kBlockBytes;
  const uint64_t from_bytes = run_bytes + p.srcStride * kBlockBytes;
  const uint64_t to_bytes = run_bytes + p.dstStride * kBlockBytes;
  uint8_t* to = nullptr;
  for (uint64_t run = p.blockCount; run-- > 0;)
    to = copy.Write(dst + run * to_bytes, Space::kL1, run_bytes);
  const uint8_t* from = copy.Touch(src, {0, run_bytes, from_bytes, p.blockCount}, false);
  copy.Queue(
      [=] {
        for (uint64_t run = 0; run < p.blockCount; ++run)
          memcpy(to + run * to_bytes, from + run * from_bytes, run_bytes);
      },
      GlobalLoadCycles(copy.core, src, {0, run_bytes, from_bytes, p.blockCount}));
}

void LoadFractals(Local dst, Local src, const AscendC::LoadData2DParams& p) {
  Instruction load(PIPE_MTE1, "LoadData");
  load.Limit("repeatTimes", p.repeatTimes, 1, 255);
  load.Limit("addrMode", p.addrMode, 0, 0);
  const Space space = dst.space == Space::kL0B ? Space::kL0B : Space::kL0A;
  const uint64_t from_bytes = p.srcStride * kFractalBytes,
                 to_bytes = (p.dstGap + 1) * kFractalBytes;
  uint8_t *from = nullptr, *to = nullptr;
  for (uint64_t index = p.repeatTimes; index-- > 0;) {
    const Local source = src + p.startIndex * kFractalBytes + index * from_bytes;
    from = load.Read(source, Space::kL1, kFractalBytes);
    to = load.Write(dst + index * to_bytes, space, kFractalBytes, kFractalBytes);
  }
  load.Queue(
      [=] {
        for (uint64_t index = 0; index < p.repeatTimes; ++index) {
          for (uint64_t at = 0; at < kFractalElems; ++at) {
            const uint64_t mirror = p.ifTranspose ? at % kSide * kSide + at / kSide : at;
            Put(to + index * to_bytes, at, Get<uint16_t>(from + index * from_bytes, mirror));
          }
        }
      },
      LoadCycles(space, p.repeatTimes));
}

// Each repeat takes two adjacent fractals as a square of bytes, and cuts its transpose in two.
void TransposeBytes(Local dst, Local src, const AscendC::LoadData2dTransposeParams& p) {
  Instruction load(PIPE_MTE1, "LoadDataWithTranspose");
  load.Limit("repeatTimes", p.repeatTimes, 1, 255);
  load.Limit("addrMode", p.addrMode, 0, 0);
  const Space space = dst.space == Space::kL0B ? Space::kL0B : Space::kL0A;
  std::vector<std::pair<const uint8_t*, uint8_t*>> halves;
  for (uint64_t index = 0; index < p.repeatTimes; ++index) {
    const Local square = src + (p.startIndex + index * p.srcStride) * 2 * kFractalBytes;
    const uint8_t* from = load.Read(square, Space::kL1, 2 * kFractalBytes);
    for (uint64_t half = 0; half < 2; ++half) {
      const Local to = dst + (index * (p.dstGap + 1) + half * (p.dstFracGap + 1)) * kFractalBytes;
      halves.emplace_back(from + half * kSide, load.Write(to, space, kFractalBytes, kFractalBytes));
    }
  }
  load.Queue(
      [=] {
        for (const auto& [from, to] : halves) {
          for (uint64_t at = 0; at < kFractalBytes; ++at) {
            to[at] = from[at % kBlockBytes * kBlockBytes + at / kBlockBytes];
          }
        }
      },
      LoadCycles(space, 2 * p.repeatTimes));
}

void MultiplyFractals(Local c, Local a, Local b, Type type, const AscendC::MmadParams& p) {
  Instruction mmad(PIPE_M, "Mmad");
  // A single row selects a mode that reads A in another layout.
  mmad.Limit("m", p.m, 2, 4095);
  mmad.Limit("n", p.n, 1, 4095);
  mmad.Limit("k", p.k, 1, 4095);
  Core& core = mmad.core;
  if (p.unitFlag != 0) {
    mmad.Limit("unitFlag", p.unitFlag, kKeepsUnitFlag, kFlipsUnitFlag);
    mmad.Limit("with a unit flag, its address in L0C", c.offset_bytes, 0, 0);
    Require(core.full_l0c_bytes == 0,
            "deadlock: Mmad waits for a unit flag that no Fixpipe clears");
    mmad.Follow(PIPE_FIX);
  } else {
    Require(core.known[PIPE_M][PIPE_FIX] >= core.unit_fixpipe,
            "race: an Mmad without a unit flag follows a Fixpipe with one");
  }
  const uint64_t down = Fractals(p.m), across = Fractals(p.n), deep = Blocks(p.k, type);
  const uint8_t* left = mmad.Read(a, Space::kL0A, down * deep * kFractalBytes, kFractalBytes);
  const uint8_t* right = mmad.Read(b, Space::kL0B, deep * across * kFractalBytes, kFractalBytes);
  uint8_t* sums = mmad.Write(c, Space::kL0C, down * across * kSumFractalBytes, kSumFractalBytes);
  const uint64_t start = mmad.Queue(
      [=] {
        if (type == Type::kI8) return Accumulate<int32_t>(sums, left, right, type, p);
        Accumulate<float>(sums, left, right, type, p);
      },
      down * across * deep + timing::kMmadCycles);
  Timeline& timeline = core.timeline;
  timeline.product_cycles += down * across * deep;
  if (p.unitFlag != 0) timeline.Delay(PIPE_M, timeline.emptying_ends + timing::kMmadCycles);
  if (p.unitFlag == kFlipsUnitFlag) {
    core.full_l0c_bytes = down * across * kSumFractalBytes;
    timeline.filling_starts = start;
    timeline.filling_ends = timeline.ready[PIPE_M];
  }
  // The next Mmad cannot catch up with one this long.
  if ((p.m / kSide) * (p.n / kSide) >= 10) core.known[PIPE_M][PIPE_M] = core.issued[PIPE_M];
}

void StoreFractals(Global dst, Local src, Type type, const AscendC::FixpipeParamsV220& p) {
  Instruction store(PIPE_FIX, "Fixpipe");
  const QuantMode_t cast = SizeOf(type) == 4 ? NoQuant : type == Type::kF16 ? F322F16 : F322BF16;
  store.Limit("mSize", p.mSize, 1, 8192);
  store.Limit("nSize", p.nSize, 1, 4095);
  store.Limit("dstStride", p.dstStride, p.nSize, UINT32_MAX);
  store.Limit("quantPre", p.quantPre, cast, cast);
  Core& core = store.core;
  Timeline& timeline = core.timeline;
  if (p.unitFlag != 0) {
    store.Limit("unitFlag", p.unitFlag, kFlipsUnitFlag, kFlipsUnitFlag);
    const uint64_t size_bytes = Fractals(p.mSize) * Fractals(p.nSize) * kSumFractalBytes;
    Require(core.full_l0c_bytes > 0, "deadlock: Fixpipe waits for a unit flag that no Mmad sets");
    Require(core.full_l0c_bytes == size_bytes, "Fixpipe clears the unit flags of ", size_bytes,
            " bytes, but Mmad set those of ", core.full_l0c_bytes);
    store.Follow(PIPE_M);
    // The Mmad has started, so all that it waited for is complete.
    Join(core.known[PIPE_FIX], core.known[PIPE_M]);
    ForgetL0CAccesses(core);
    timeline.Delay(PIPE_FIX, timeline.filling_starts + timing::kMmadCycles);
  }
  constexpr uint64_t kRowBytes = kSide * sizeof(float);
  const uint8_t* sums = nullptr;
  for (uint64_t column = Fractals(p.nSize); column-- > 0;) {
    const Local at = src + column * p.srcStride * kRowBytes;
    sums = store.Read(at, Space::kL0C, p.mSize * kRowBytes, kRowBytes);
  }
  const Footprint bytes{0, p.nSize * SizeOf(type), p.dstStride * SizeOf(type), p.mSize};
  uint8_t* result = store.Touch(dst, bytes, true);
  // A stage is reused too soon to leave L2.
  const bool is_stage = Resolve(dst.address, 1).heaps;
  const uint64_t bytes_per_cycle =
      is_stage ? timing::kFixpipeBytesPerCycle : timing::kMemoryBytesPerCycle;
  store.Queue(
      [=] {
        for (uint64_t row = 0; row < p.mSize; ++row) {
          for (uint64_t col = 0; col < p.nSize; ++col) {
            const uint64_t from = (col / kSide * p.srcStride + row) * kSide + col % kSide;
            if (type == Type::kI32) {
              Put(result, row * p.dstStride + col, Get<int32_t>(sums, from));
            } else {
              Narrow(type, result, row * p.dstStride + col, Get<float>(sums, from));
            }
          }
        }
      },
      bytes.rows * bytes.row_bytes / bytes_per_cycle);
  if (p.unitFlag == 0) return;
  ForgetL0CAccesses(core);
  core.full_l0c_bytes = 0;
  core.unit_fixpipe = core.issued[PIPE_FIX];
  timeline.Delay(PIPE_FIX, timeline.filling_ends + timing::kMmadCycles);
  timeline.emptying_ends = timeline.ready[PIPE_FIX];
}

}  // namespace twin
