// The AIC's block matmul, and the only file that includes CATLASS.
//
//   GM --MTE2--> L1 (two stages) --MTE1--> L0A, L0B (two stages) --M--> L0C --FIX--> GM
//
// Each arrow is a pipe of its own. An event whose id is the stage's number hands the stage
// forward when it is full, and another hands it back when it is free. L0C has room for one tile
// only, so M and FIX hand it over a fractal at a time, by the hardware's unit flags.
#pragma once

#include <type_traits>

#include "kernel_operator.h"
#include "shmem_ops_ascend.h"

// Not tile_copy.hpp, which also pulls in the vector casts.
#include "catlass/arch/resource.hpp"
#include "catlass/gemm/tile/copy_gm_to_l1.hpp"
#include "catlass/gemm/tile/copy_l0c_to_gm.hpp"
#include "catlass/gemm/tile/copy_l1_to_l0a.hpp"
#include "catlass/gemm/tile/copy_l1_to_l0b.hpp"
#include "catlass/gemm/tile/tile_mmad.hpp"

namespace shmem_ops {

using Arch = Catlass::Arch::AtlasA2;

// A core's on-chip buffers. Making one also resets the mask and atomic modes.
using OnChip = Catlass::Arch::Resource<Arch>;

__forceinline__ __aicore__ uint32_t Smaller(uint32_t a, uint32_t b) { return a < b ? a : b; }

// A matrix in global memory. AscendOperand describes its layouts. For a peer's memory, `address`
// is that of the same place in our own heap.
struct Matrix {
  uint64_t address, stride_elems;
  uint32_t elem, elem_bytes, rank;
  bool column_major, is_fractal;

  // In a fractal layout, the inner index must be at the start of a 32-byte block.
  __forceinline__ __aicore__ __gm__ uint8_t* At(uint64_t row, uint64_t col) const {
    const uint64_t outer = column_major ? col : row, inner = column_major ? row : col;
    const uint64_t offset_bytes =
        is_fractal ? (inner * elem_bytes * stride_elems + outer * Catlass::BYTE_PER_C0)
                   : (outer * stride_elems + inner) * elem_bytes;
    return reinterpret_cast<__gm__ uint8_t*>(address + offset_bytes);
  }
};

// Multiplies tiles of up to kRows x kCols, of any depth: 16-bit floats into fp32 sums, or int8 into
// int32 sums. The depth is cut into slices, each of which fills a stage of L1.
template <uint32_t kRows, uint32_t kCols>
class BlockMatmul {
 public:
  __aicore__ explicit BlockMatmul(OnChip& chip) : chip_(chip) {
    for (int32_t stage = 0; stage < kStages; ++stage) {
      AscendC::SetFlag<Event::MTE1_MTE2>(stage);
      AscendC::SetFlag<Event::M_MTE1>(stage);
    }
  }

  // Events outlive a kernel, so none may be left set.
  __aicore__ ~BlockMatmul() {
    for (int32_t stage = 0; stage < kStages; ++stage) {
      AscendC::WaitFlag<Event::MTE1_MTE2>(stage);
      AscendC::WaitFlag<Event::M_MTE1>(stage);
    }
  }

  // Starts `dst = a @ b`, for a row-major `a` and `dst`, and a depth of at least 1.
  //
  // The scalar unit stalls once MTE1's short queue is full. So each slice's loads are issued before
  // the products of the slice before, even if that is of the tile before.
  __aicore__ void Multiply(const Matrix& dst, const Matrix& a, const Matrix& b, uint32_t rows,
                           uint32_t cols, uint32_t depth) {
    const uint32_t most = kL1DepthBytes / a.elem_bytes;
    for (uint32_t done = 0; done < depth; done += most) {
      const uint32_t part = Smaller(depth - done, most);
      const Slice slice{dst,
                        a.elem,
                        rows,
                        cols,
                        part,
                        l1_stage_ ^= 1,
                        b.column_major,
                        done == 0,
                        done + part == depth};
      a.elem == ASCEND_ELEM_I8 ? Load<int8_t>(slice, a, b, done) : Load<half>(slice, a, b, done);
      Flush();
      loaded_ = slice;
    }
  }

  // Issues the rest of the tiles so far. They are in memory once PIPE_FIX has drained.
  __aicore__ void Flush() {
    if (loaded_.depth == 0) return;
    if (loaded_.elem == ASCEND_ELEM_F16) {
      Accumulate<half>();
    } else if (loaded_.elem == ASCEND_ELEM_BF16) {
      Accumulate<bfloat16_t>();
    } else {
      Accumulate<int8_t>();
    }
    if (loaded_.is_last) Store();
    loaded_.depth = 0;
  }

 private:
  using Event = AscendC::HardEvent;
  using RowMajor = Catlass::layout::RowMajor;
  using ColumnMajor = Catlass::layout::ColumnMajor;
  using zN = Catlass::layout::zN;
  using nZ = Catlass::layout::nZ;
  template <class T, class Layout>
  using InGm = Catlass::Gemm::GemmType<T, Layout>;
  template <class T, class Layout>
  using InL1 = typename Catlass::Gemm::helper::L1BTypeSelector<InGm<T, Layout>>::L1BType;
  template <class T>
  using Sum = std::conditional_t<std::is_integral_v<T>, int32_t, float>;

  struct Slice {
    Matrix dst;
    uint32_t elem, rows, cols, depth;
    int32_t stage;
    bool b_is_column_major, is_first, is_last;
  };

  static constexpr int32_t kStages = 2;
  static constexpr uint32_t kL1DepthBytes = 512, kL0DepthBytes = 128;
  static constexpr uint32_t kL1ABytes = kRows * kL1DepthBytes;
  static constexpr uint32_t kL1Bytes = kL1ABytes + kL1DepthBytes * kCols;
  static constexpr uint32_t kL0ABytes = kRows * kL0DepthBytes, kL0BBytes = kL0DepthBytes * kCols;
  static_assert(kStages * kL1Bytes <= Arch::L1_SIZE);
  static_assert(kStages * kL0ABytes <= Arch::L0A_SIZE && kStages * kL0BBytes <= Arch::L0B_SIZE);
  static_assert(kRows * kCols * sizeof(float) <= Arch::L0C_SIZE);

  // An int8 Mmad may be a fractal wider than its Fixpipe, which would leave unit flags set. So
  // int8 uses events, as in CATLASS's own kernels.
  template <class T>
  static constexpr bool kUsesUnitFlags = !std::is_integral_v<T>;
  // An instruction waits for each fractal's flag. The second kind then flips it.
  static constexpr uint8_t kKeepsUnitFlag = 2, kFlipsUnitFlag = 3;

  // Copies the slice that starts at index `done` into L1. Only the size of T matters.
  template <class T>
  __aicore__ void Load(const Slice& slice, const Matrix& a, const Matrix& b, uint32_t done) {
    constexpr uint32_t kDepth = kL1DepthBytes / sizeof(T);
    const uint32_t depth = slice.depth, cols = slice.cols, stride = b.stride_elems;
    const auto b_in_l1 = L1B<T>(slice.stage);
    AscendC::WaitFlag<Event::MTE1_MTE2>(slice.stage);
    Copy<kRows, kDepth>(L1A<T>(slice.stage), a.At(0, done),
                        RowMajor(slice.rows, depth, a.stride_elems));
    if (b.is_fractal && b.column_major) {
      const nZ whole = nZ::MakeLayout<T>(depth, stride);
      Copy<kDepth, kCols>(b_in_l1, b.At(done, 0),
                          whole.GetTileLayout(Catlass::MakeCoord(depth, cols)));
    } else if (b.is_fractal) {
      const zN whole = zN::MakeLayout<T>(stride, cols);
      Copy<kDepth, kCols>(b_in_l1, b.At(done, 0),
                          whole.GetTileLayout(Catlass::MakeCoord(depth, cols)));
    } else if (b.column_major) {
      Copy<kDepth, kCols>(b_in_l1, b.At(done, 0), ColumnMajor(depth, cols, b.stride_elems));
    } else {
      Copy<kDepth, kCols>(b_in_l1, b.At(done, 0), RowMajor(depth, cols, b.stride_elems));
    }
    AscendC::SetFlag<Event::MTE2_MTE1>(slice.stage);
  }

  // Copies a matrix into the corner of an L1 tile of kHeight x kWidth.
  template <uint32_t kHeight, uint32_t kWidth, class T, class Layout>
  __forceinline__ __aicore__ static void Copy(const AscendC::LocalTensor<T>& dst,
                                              __gm__ uint8_t* data, const Layout& layout) {
    AscendC::GlobalTensor<T> src;
    src.SetGlobalBuffer(reinterpret_cast<__gm__ T*>(data));
    const auto tile = InL1<T, Layout>::Layout::template MakeLayout<T>(kHeight, kWidth);
    Catlass::Gemm::Tile::CopyGmToL1<Arch, InGm<T, Layout>>()(dst, src, tile, layout);
  }

  // Adds the loaded slice's product to L0C.
  template <class T>
  __aicore__ void Accumulate() {
    if (!kUsesUnitFlags<T> && loaded_.is_first) {
      AscendC::SetFlag<Event::FIX_M>(0);
      AscendC::WaitFlag<Event::FIX_M>(0);
    }
    AscendC::WaitFlag<Event::MTE2_MTE1>(loaded_.stage);
    for (uint32_t at = 0; at < loaded_.depth; at += kL0DepthBytes / sizeof(T)) {
      loaded_.b_is_column_major ? MultiplyInL0<T, ColumnMajor>(at) : MultiplyInL0<T, RowMajor>(at);
    }
    AscendC::SetFlag<Event::MTE1_MTE2>(loaded_.stage);
  }

  // Multiplies as much of the loaded slice as a stage of L0 holds, starting with index `at`.
  template <class T, class LayoutB>
  __forceinline__ __aicore__ void MultiplyInL0(uint32_t at) {
    namespace tile = Catlass::Gemm::Tile;
    using A = InL1<T, RowMajor>;
    using B = InL1<T, LayoutB>;
    const auto a_in_l1 = A::Layout::template MakeLayout<T>(kRows, kL1DepthBytes / sizeof(T));
    const auto b_in_l1 = B::Layout::template MakeLayout<T>(kL1DepthBytes / sizeof(T), kCols);
    const auto a = chip_.l0ABuf.template GetBufferByByte<T>(l0_stage_ * kL0ABytes);
    const auto b = chip_.l0BBuf.template GetBufferByByte<T>(l0_stage_ * kL0BBytes);
    // Whole fractals, also because a single row would select another layout of `a`. A row-major
    // `b` is transposed in squares, which for int8 are two fractals wide.
    const uint32_t rows = Padded(loaded_.rows);
    const uint32_t cols = RoundUp<Catlass::BYTE_PER_C0 / sizeof(T)>(loaded_.cols);
    const uint32_t depth = Smaller(loaded_.depth - at, kL0DepthBytes / sizeof(T));
    const bool starts = loaded_.is_first && at == 0;
    const bool ends = loaded_.is_last && at + depth == loaded_.depth;
    const uint8_t unit_flag = !kUsesUnitFlags<T> ? 0 : ends ? kFlipsUnitFlag : kKeepsUnitFlag;

    AscendC::WaitFlag<Event::M_MTE1>(l0_stage_);
    tile::CopyL1ToL0A<Arch, A>()(
        a, L1A<T>(loaded_.stage)[a_in_l1.GetOffset(Catlass::MatrixCoord(0U, at))],
        Catlass::layout::zZ::MakeLayout<T>(rows, depth), a_in_l1);
    tile::CopyL1ToL0B<Arch, B>()(
        b, L1B<T>(loaded_.stage)[b_in_l1.GetOffset(Catlass::MatrixCoord(at, 0U))],
        nZ::MakeLayout<T>(depth, cols), b_in_l1);
    AscendC::SetFlag<Event::MTE1_M>(l0_stage_);
    AscendC::WaitFlag<Event::MTE1_M>(l0_stage_);
    tile::TileMmad<Arch, A, B, void>()(L0C<T>(), a, b, rows, cols, depth, starts, unit_flag);
    AscendC::SetFlag<Event::M_MTE1>(l0_stage_);
    l0_stage_ ^= 1;
  }

  __aicore__ void Store() {
    if (loaded_.dst.elem == ASCEND_ELEM_F16) {
      StoreAs<half>();
    } else if (loaded_.dst.elem == ASCEND_ELEM_BF16) {
      StoreAs<bfloat16_t>();
    } else if (loaded_.dst.elem == ASCEND_ELEM_F32) {
      StoreAs<float>();
    } else {
      AscendC::SetFlag<Event::M_FIX>(0);
      AscendC::WaitFlag<Event::M_FIX>(0);
      StoreAs<int32_t>();
    }
  }

  // Rounds the sums to T. The product of int8 factors stays int32_t.
  template <class T>
  __forceinline__ __aicore__ void StoreAs() {
    const uint32_t rows = loaded_.rows, cols = loaded_.cols;
    AscendC::GlobalTensor<T> dst;
    dst.SetGlobalBuffer(reinterpret_cast<__gm__ T*>(loaded_.dst.address));
    Catlass::Gemm::Tile::CopyL0CToGm<Arch, Sum<T>, InGm<T, RowMajor>>()(
        dst, L0C<T>(), RowMajor(rows, cols, loaded_.dst.stride_elems),
        zN::MakeLayoutInL0C({Padded(rows), Padded(cols)}), kUsesUnitFlags<T> ? kFlipsUnitFlag : 0);
  }

  template <class T>
  __forceinline__ __aicore__ AscendC::LocalTensor<T> L1A(int32_t stage) const {
    return chip_.l1Buf.template GetBufferByByte<T>(stage * kL1Bytes);
  }

  template <class T>
  __forceinline__ __aicore__ AscendC::LocalTensor<T> L1B(int32_t stage) const {
    return chip_.l1Buf.template GetBufferByByte<T>(stage * kL1Bytes + kL1ABytes);
  }

  template <class T>
  __forceinline__ __aicore__ AscendC::LocalTensor<Sum<T>> L0C() const {
    return chip_.l0CBuf.template GetBufferByByte<Sum<T>>(0);
  }

  __forceinline__ __aicore__ static uint32_t Padded(uint32_t count) {
    return RoundUp<Catlass::C0_NUM_PER_FRACTAL>(count);
  }

  OnChip& chip_;
  // The slice whose loads have been issued, but not its products. If there is none, its depth is 0.
  Slice loaded_{};
  int32_t l1_stage_ = 0, l0_stage_ = 0;
};

}  // namespace shmem_ops
