// The AIC's block matmul, and the only file that includes CATLASS.
//
//   GM --MTE2--> L1 (two stages) --MTE1--> L0A, L0B (two stages) --M--> L0C --FIX--> GM
//
// Each arrow is a pipe of its own. An event whose id is the stage's number hands the stage
// forward when it is full, and another hands it back when it is free.
#pragma once

#include <type_traits>

#include "kernel_operator.h"

// Not tile_copy.hpp, which also pulls in the vector casts.
#include "catlass/arch/resource.hpp"
#include "catlass/gemm/tile/copy_gm_to_l1.hpp"
#include "catlass/gemm/tile/copy_l0c_to_gm.hpp"
#include "catlass/gemm/tile/copy_l1_to_l0a.hpp"
#include "catlass/gemm/tile/copy_l1_to_l0b.hpp"
#include "catlass/gemm/tile/tile_mmad.hpp"

namespace shmem_ops {

using Arch = Catlass::Arch::AtlasA2;
using Catlass::layout::ColumnMajor;
using Catlass::layout::RowMajor;

// A core's on-chip buffers. Making one also resets the mask and atomic modes.
using OnChip = Catlass::Arch::Resource<Arch>;

__aicore__ inline uint32_t Smaller(uint32_t a, uint32_t b) { return a < b ? a : b; }

// A matrix in global memory, with the distance between its rows, or its columns if column-major.
struct Factor {
  __gm__ uint8_t* data;
  uint64_t stride_elems;
};

// Multiplies tiles of up to kRows x kCols, of any depth: 16-bit floats into fp32 sums, or int8 into
// int32 sums.
template <uint32_t kRows, uint32_t kCols>
class BlockMatmul {
 public:
  __aicore__ explicit BlockMatmul(OnChip& chip) : chip_(chip) {
    for (int32_t stage = 0; stage < kStages; ++stage) {
      AscendC::SetFlag<Event::MTE1_MTE2>(stage);
      AscendC::SetFlag<Event::M_MTE1>(stage);
    }
    AscendC::SetFlag<Event::FIX_M>(0);
  }

  // Events outlive a kernel, so none may be left set.
  __aicore__ ~BlockMatmul() {
    for (int32_t stage = 0; stage < kStages; ++stage) {
      AscendC::WaitFlag<Event::MTE1_MTE2>(stage);
      AscendC::WaitFlag<Event::M_MTE1>(stage);
    }
    AscendC::WaitFlag<Event::FIX_M>(0);
  }

  // Starts `a @ b`, for a row-major `a` and a depth of at least 1. `Store` must follow.
  template <class T, class LayoutB>
  __aicore__ void Multiply(Factor a, Factor b, uint32_t rows, uint32_t cols, uint32_t depth) {
    constexpr uint32_t kL1Depth = kL1DepthBytes / sizeof(T), kL0Depth = kL0DepthBytes / sizeof(T);
    rows_ = rows;
    cols_ = cols;
    AscendC::WaitFlag<Event::FIX_M>(0);
    // The scalar unit runs ahead of the pipes, so one stage loads while the other is multiplied.
    for (uint32_t done = 0; done < depth; done += kL1Depth) {
      const uint32_t part = Smaller(depth - done, kL1Depth);
      AscendC::WaitFlag<Event::MTE1_MTE2>(l1_stage_);
      Fetch<T, kRows, kL1Depth>(L1A<T>(), a, RowMajor(rows, part, a.stride_elems), {0U, done});
      Fetch<T, kL1Depth, kCols>(L1B<T>(), b, LayoutB(part, cols, b.stride_elems), {done, 0U});
      AscendC::SetFlag<Event::MTE2_MTE1>(l1_stage_);
      AscendC::WaitFlag<Event::MTE2_MTE1>(l1_stage_);
      for (uint32_t at = 0; at < part; at += kL0Depth) {
        Accumulate<T, LayoutB>(at, Smaller(part - at, kL0Depth), done + at == 0);
      }
      AscendC::SetFlag<Event::MTE1_MTE2>(l1_stage_);
      l1_stage_ ^= 1;
    }
  }

  // Rounds the product to `T`, into row-major memory. It is there once PIPE_FIX has drained.
  // The product of int8 factors stays int32_t.
  template <class T>
  __aicore__ void Store(__gm__ uint8_t* data, uint64_t stride_elems) {
    AscendC::GlobalTensor<T> dst;
    dst.SetGlobalBuffer(reinterpret_cast<__gm__ T*>(data));
    const auto sums = Catlass::layout::zN::MakeLayoutInL0C({Padded(rows_), Padded(cols_)});
    AscendC::SetFlag<Event::M_FIX>(0);
    AscendC::WaitFlag<Event::M_FIX>(0);
    Catlass::Gemm::Tile::CopyL0CToGm<Arch, Sum<T>, InGm<T, RowMajor>>()(
        dst, L0C<T>(), RowMajor(rows_, cols_, stride_elems), sums);
    AscendC::SetFlag<Event::FIX_M>(0);
  }

 private:
  using Event = AscendC::HardEvent;
  template <class T, class Layout>
  using InGm = Catlass::Gemm::GemmType<T, Layout>;
  template <class T, class Layout>
  using InL1 = typename Catlass::Gemm::helper::L1BTypeSelector<InGm<T, Layout>>::L1BType;
  template <class T>
  using Sum = std::conditional_t<std::is_integral_v<T>, int32_t, float>;

  static constexpr int32_t kStages = 2;
  static constexpr uint32_t kL1DepthBytes = 512, kL0DepthBytes = 128;
  static constexpr uint32_t kL1ABytes = kRows * kL1DepthBytes;
  static constexpr uint32_t kL1Bytes = kL1ABytes + kL1DepthBytes * kCols;
  static constexpr uint32_t kL0ABytes = kRows * kL0DepthBytes, kL0BBytes = kL0DepthBytes * kCols;
  static_assert(kStages * kL1Bytes <= Arch::L1_SIZE);
  static_assert(kStages * kL0ABytes <= Arch::L0A_SIZE && kStages * kL0BBytes <= Arch::L0B_SIZE);
  static_assert(kRows * kCols * sizeof(float) <= Arch::L0C_SIZE);

  // Copies the part of `factor` that starts at `corner` into an L1 tile of kHeight x kWidth.
  template <class T, uint32_t kHeight, uint32_t kWidth, class Layout>
  __aicore__ static void Fetch(const AscendC::LocalTensor<T>& dst, Factor factor,
                               const Layout& part, Catlass::MatrixCoord corner) {
    AscendC::GlobalTensor<T> src;
    src.SetGlobalBuffer(reinterpret_cast<__gm__ T*>(factor.data));
    const auto tile = InL1<T, Layout>::Layout::template MakeLayout<T>(kHeight, kWidth);
    Catlass::Gemm::Tile::CopyGmToL1<Arch, InGm<T, Layout>>()(dst, src[part.GetOffset(corner)], tile,
                                                             part);
  }

  // Adds the product over `depth` indices of the current L1 stage, starting with index `at`.
  template <class T, class LayoutB>
  __aicore__ void Accumulate(uint32_t at, uint32_t depth, bool first) {
    namespace layout = Catlass::layout;
    namespace tile = Catlass::Gemm::Tile;
    using A = InL1<T, RowMajor>;
    using B = InL1<T, LayoutB>;
    const auto a_in_l1 = A::Layout::template MakeLayout<T>(kRows, kL1DepthBytes / sizeof(T));
    const auto b_in_l1 = B::Layout::template MakeLayout<T>(kL1DepthBytes / sizeof(T), kCols);
    const auto a = chip_.l0ABuf.template GetBufferByByte<T>(l0_stage_ * kL0ABytes);
    const auto b = chip_.l0BBuf.template GetBufferByByte<T>(l0_stage_ * kL0BBytes);
    // Whole fractals, also because a single row would select another layout of `a`. A row-major
    // `b` is transposed in squares, which for int8 are two fractals wide.
    const uint32_t rows = Padded(rows_), cols = RoundUp<Catlass::BYTE_PER_C0 / sizeof(T)>(cols_);

    AscendC::WaitFlag<Event::M_MTE1>(l0_stage_);
    tile::CopyL1ToL0A<Arch, A>()(a, L1A<T>()[a_in_l1.GetOffset(Catlass::MatrixCoord(0U, at))],
                                 layout::zZ::MakeLayout<T>(rows, depth), a_in_l1);
    tile::CopyL1ToL0B<Arch, B>()(b, L1B<T>()[b_in_l1.GetOffset(Catlass::MatrixCoord(at, 0U))],
                                 layout::nZ::MakeLayout<T>(depth, cols), b_in_l1);
    AscendC::SetFlag<Event::MTE1_M>(l0_stage_);
    AscendC::WaitFlag<Event::MTE1_M>(l0_stage_);
    tile::TileMmad<Arch, A, B, void>()(L0C<T>(), a, b, rows, cols, depth, first);
    AscendC::SetFlag<Event::M_MTE1>(l0_stage_);
    l0_stage_ ^= 1;
  }

  template <class T>
  __aicore__ AscendC::LocalTensor<T> L1A() const {
    return chip_.l1Buf.template GetBufferByByte<T>(l1_stage_ * kL1Bytes);
  }

  template <class T>
  __aicore__ AscendC::LocalTensor<T> L1B() const {
    return chip_.l1Buf.template GetBufferByByte<T>(l1_stage_ * kL1Bytes + kL1ABytes);
  }

  template <class T>
  __aicore__ AscendC::LocalTensor<Sum<T>> L0C() const {
    return chip_.l0CBuf.template GetBufferByByte<Sum<T>>(0);
  }

  __aicore__ static uint32_t Padded(uint32_t count) {
    return RoundUp<Catlass::C0_NUM_PER_FRACTAL>(count);
  }

  OnChip& chip_;
  int32_t l1_stage_ = 0, l0_stage_ = 0;
  uint32_t rows_ = 0, cols_ = 0;
};

}  // namespace shmem_ops
