// The part of Ascend C that the kernel and CATLASS's tile headers use, as the twin models it.
#pragma once

#include <cstdint>
#include <type_traits>

#include "twin.h"

// test_kernel_qualifiers.py gives these a meaning.
#ifndef __aicore__
#define __aicore__
#define __gm__
#define __ubuf__
#define __global__
#endif
#define __forceinline__ inline
#define __schedmode__(mode)
#define ASCEND_IS_AIC (twin::OnCube())
#define ASCEND_IS_AIV (!twin::OnCube())

// Only instructions compute with these.
struct half {
  uint16_t bits;
};
struct bfloat16_t {
  uint16_t bits;
};

#include "twin_tensors.h"
// After the tensors, which it needs.
#include "twin_cube.h"

namespace AscendC {

using twin::Site;

inline int64_t GetBlockIdx() {
  return twin::OnCube() ? twin::Block() : 2 * twin::Block() + twin::SubBlock();
}
inline int64_t GetSubBlockIdx() { return twin::SubBlock(); }
inline int64_t GetSystemCycle() { return twin::Cycles(); }
inline void PrintTimeStamp(uint32_t id) { twin::MarkStep(id - 0x10000); }
inline void SetSyncBaseAddr(uint64_t address, Site site = Site::Here()) {
  twin::SetFlagBase(address, site);
}

#define TWIN_EVENT(from, to) from##_##to = PIPE_##from * PIPE_ALL + PIPE_##to
enum class HardEvent {
  TWIN_EVENT(MTE2, MTE1),
  TWIN_EVENT(MTE1, MTE2),
  TWIN_EVENT(MTE1, M),
  TWIN_EVENT(M, MTE1),
  TWIN_EVENT(M, FIX),
  TWIN_EVENT(FIX, M),
  TWIN_EVENT(MTE2, MTE3),
  TWIN_EVENT(MTE3, MTE2),
  TWIN_EVENT(MTE2, V),
  TWIN_EVENT(V, MTE2),
  TWIN_EVENT(V, MTE3),
  TWIN_EVENT(MTE3, V),
  TWIN_EVENT(MTE3, S),
};

template <HardEvent kEvent>
void SetFlag(int32_t id, Site site = Site::Here()) {
  twin::SetEvent(pipe_t(int(kEvent) / PIPE_ALL), pipe_t(int(kEvent) % PIPE_ALL), id, site);
}
template <HardEvent kEvent>
void WaitFlag(int32_t id, Site site = Site::Here()) {
  twin::WaitEvent(pipe_t(int(kEvent) / PIPE_ALL), pipe_t(int(kEvent) % PIPE_ALL), id, site);
}
template <pipe_t kPipe>
void PipeBarrier(Site site = Site::Here()) {
  static_assert(kPipe != PIPE_S && kPipe != PIPE_ALL, "not modelled");
  twin::Barrier(kPipe, site);
}
template <uint8_t kMode, pipe_t kPipe>
void CrossCoreSetFlag(uint16_t id, Site site = Site::Here()) {
  static_assert(kPipe != PIPE_S && kPipe != PIPE_ALL, "the hardware has no such flag");
  twin::SetCrossFlag(kMode, kPipe, id, site);
}
inline void CrossCoreWaitFlag(uint16_t id, Site site = Site::Here()) {
  twin::WaitCrossFlag(id, site);
}

enum class CacheLine { SINGLE_CACHE_LINE, ENTIRE_DATA_CACHE };
enum class DcciDst { CACHELINE_OUT };
template <class T, CacheLine kLines, DcciDst>
void DataCacheCleanAndInvalid(const GlobalTensor<T>& gm, Site site = Site::Here()) {
  twin::FlushCache(gm.address, kLines == CacheLine::ENTIRE_DATA_CACHE, site);
}

struct DataCopyExtParams {
  DataCopyExtParams(uint16_t count, uint32_t length, uint32_t src_gap, uint32_t dst_gap, uint32_t)
      : blockCount(count), blockLen(length), srcStride(src_gap), dstStride(dst_gap) {}
  uint16_t blockCount;
  uint32_t blockLen, srcStride, dstStride;
};
template <class T>
struct DataCopyPadExtParams {};

template <class T>
void DataCopyPad(const LocalTensor<T>& dst, const GlobalTensor<T>& src, const DataCopyExtParams& p,
                 const DataCopyPadExtParams<T>&) {
  twin::CopyRows(dst.at, {src.address}, {p.blockCount, p.blockLen, p.srcStride, p.dstStride},
                 false);
}
template <class T>
void DataCopyPad(const GlobalTensor<T>& dst, const LocalTensor<T>& src,
                 const DataCopyExtParams& p) {
  twin::CopyRows(src.at, {dst.address}, {p.blockCount, p.blockLen, p.dstStride, p.srcStride}, true);
}

enum class RoundMode { CAST_NONE, CAST_RINT };
template <class To, class From>
void Cast(const LocalTensor<To>& dst, const LocalTensor<From>& src, RoundMode mode,
          uint32_t count) {
  static_assert(sizeof(From) > 1 || std::is_same_v<To, half>, "int8 and int4 become only fp16");
  static_assert(sizeof(From) == 1 || (std::is_same_v<To, float> != std::is_same_v<From, float> &&
                                      !std::is_integral_v<To> && !std::is_unsigned_v<From>),
                "otherwise only casts to fp32, and from it to 16 bits, are modelled");
  if (std::is_same_v<From, int4b_t> && count % 2) twin::OutOfRange("Cast: an odd count of int4");
  if ((mode == RoundMode::CAST_NONE) != (sizeof(To) > sizeof(From))) {
    twin::OutOfRange("Cast: the rounding mode");
  }
  twin::Compute("Cast", twin::Math::kCopy, dst.Vector(), src.Vector(), src.Vector(), 0, count);
}

using Floats = const LocalTensor<float>&;
inline void Add(Floats dst, Floats a, Floats b, int32_t count) {
  twin::Compute("Add", twin::Math::kAdd, dst.Vector(), a.Vector(), b.Vector(), 0, count);
}
inline void Max(Floats dst, Floats a, Floats b, int32_t count) {
  twin::Compute("Max", twin::Math::kMax, dst.Vector(), a.Vector(), b.Vector(), 0, count);
}
inline void Min(Floats dst, Floats a, Floats b, int32_t count) {
  twin::Compute("Min", twin::Math::kMin, dst.Vector(), a.Vector(), b.Vector(), 0, count);
}
inline void Div(Floats dst, Floats a, Floats b, int32_t count) {
  twin::Compute("Div", twin::Math::kDivide, dst.Vector(), a.Vector(), b.Vector(), 0, count);
}
inline void Mul(Floats dst, Floats a, Floats b, int32_t count) {
  twin::Compute("Mul", twin::Math::kMultiply, dst.Vector(), a.Vector(), b.Vector(), 0, count);
}
inline void Sqrt(Floats dst, Floats a, int32_t count) {
  twin::Compute("Sqrt", twin::Math::kSqrt, dst.Vector(), a.Vector(), a.Vector(), 0, count);
}
inline void Muls(Floats dst, Floats a, float factor, int32_t count) {
  twin::Compute("Muls", twin::Math::kScale, dst.Vector(), a.Vector(), a.Vector(), factor, count);
}
inline void Adds(Floats dst, Floats a, float term, int32_t count) {
  twin::Compute("Adds", twin::Math::kShift, dst.Vector(), a.Vector(), a.Vector(), term, count);
}
inline void Exp(Floats dst, Floats a, int32_t count) {
  twin::Compute("Exp", twin::Math::kExp, dst.Vector(), a.Vector(), a.Vector(), 0, count);
}
// The hardware has these for 16-bit integers alone.
using Words = const LocalTensor<uint16_t>&;
inline void And(Words dst, Words a, Words b, int32_t count) {
  twin::Compute("And", twin::Math::kAnd, dst.Vector(), a.Vector(), b.Vector(), 0, count);
}
inline void Or(Words dst, Words a, Words b, int32_t count) {
  twin::Compute("Or", twin::Math::kOr, dst.Vector(), a.Vector(), b.Vector(), 0, count);
}
inline void Not(Words dst, Words a, int32_t count) {
  twin::Compute("Not", twin::Math::kNot, dst.Vector(), a.Vector(), a.Vector(), 0, count);
}
template <class T>
void Duplicate(const LocalTensor<T>& dst, std::common_type_t<T> value, int32_t count) {
  const twin::Vector all = dst.Vector();
  twin::Compute("Duplicate", twin::Math::kFill, all, all, all, value, count);
}

struct BinaryRepeatParams {
  BinaryRepeatParams(uint8_t dst, uint8_t a, uint8_t b, uint8_t next_dst, uint8_t next_a,
                     uint8_t next_b)
      : blocks{dst, a, b}, repeats{next_dst, next_a, next_b} {}
  twin::Strided Of(int operand, Floats tensor) const {
    return {tensor.at, blocks[operand], repeats[operand]};
  }
  uint8_t blocks[3], repeats[3];
};
inline void Mul(Floats dst, Floats a, Floats b, uint64_t mask, uint8_t repeats,
                const BinaryRepeatParams& p) {
  twin::ComputeRepeats(twin::Math::kMultiply, p.Of(0, dst), p.Of(1, a), p.Of(2, b), mask, repeats);
}
inline void Add(Floats dst, Floats a, Floats b, uint64_t mask, uint8_t repeats,
                const BinaryRepeatParams& p) {
  twin::ComputeRepeats(twin::Math::kAdd, p.Of(0, dst), p.Of(1, a), p.Of(2, b), mask, repeats);
}

struct GatherMaskParams {
  GatherMaskParams(uint8_t block, uint16_t repeats, uint16_t next, uint8_t)
      : src0BlockStride(block), repeatTimes(repeats), src0RepeatStride(next) {}
  uint8_t src0BlockStride;
  uint16_t repeatTimes, src0RepeatStride;
};
inline void GatherMask(Floats dst, Floats src, uint8_t pattern, bool counts, uint32_t,
                       const GatherMaskParams& p, uint64_t& kept) {
  if (counts || p.src0RepeatStride > 255) twin::OutOfRange("GatherMask: a mode or a stride");
  twin::KeepAlternate(dst.at, {src.at, p.src0BlockStride, uint8_t(p.src0RepeatStride)}, pattern,
                      p.repeatTimes);
  kept = p.repeatTimes * 32;
}

struct BrcbRepeatParams {
  uint8_t dstBlkStride, dstRepStride;
};
inline void Brcb(Floats dst, Floats src, uint8_t repeats, const BrcbRepeatParams& p) {
  twin::SpreadToBlocks({dst.at, p.dstBlkStride, p.dstRepStride}, src.at, repeats);
}

}  // namespace AscendC
