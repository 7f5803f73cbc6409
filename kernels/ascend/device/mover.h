// An AIV's copies and scaled sums, which pass through its unified buffer (UB) a piece at a time.
//
//   copy:    GM --MTE2--> copy buffer --MTE3--> GM
//   reduce:  GM --MTE2--> input --V--> sum --V--> result --MTE3--> GM
//
// The copy, input and result buffers each have two stages, so that the pipes overlap. An event
// whose id is the stage's number hands it forward when it is full, and back when it is free.
#pragma once

#include "block_matmul.h"
#include "launch.h"
#include "roce.h"
#include "shmem.h"

namespace shmem_ops {

// Vector instructions overlap. This makes the one that writes `result` wait for those before it.
template <class Tensor>
__forceinline__ __aicore__ const Tensor& Then(const Tensor& result) {
  AscendC::PipeBarrier<PIPE_V>();
  return result;
}

class DataMover {
 public:
  __aicore__ DataMover(OnChip& chip, uint32_t rank)
      : ub_(chip.ubBuf.GetBufferByByte<uint8_t>(0)), rank_(rank) {
    for (int32_t stage = 0; stage < kStages; ++stage) {
      AscendC::SetFlag<Event::MTE3_MTE2>(stage);
      AscendC::SetFlag<Event::V_MTE2>(stage);
      AscendC::SetFlag<Event::MTE3_V>(stage);
    }
  }

  // Events outlive a kernel, so none may be left set.
  __aicore__ ~DataMover() {
    for (int32_t stage = 0; stage < kStages; ++stage) {
      AscendC::WaitFlag<Event::MTE3_MTE2>(stage);
      AscendC::WaitFlag<Event::V_MTE2>(stage);
      AscendC::WaitFlag<Event::MTE3_V>(stage);
    }
  }

  // `regions` is the step's result, then its sources. Returns once the result is in memory, so that
  // a signal or another step may follow.
  __aicore__ void Run(const AscendStep& step, const Matrix* regions) {
    const Matrix& dst = regions[0];
    const bool copies = step.kind == ASCEND_STEP_COPY;
    const uint32_t room_elems = copies ? kCopyBytes / dst.elem_bytes : kSumElems;
    // Rows start at whole UB blocks, in every type that the piece takes.
    const uint32_t granule_elems = kBlockBytes / (copies ? dst.elem_bytes : sizeof(half));
    Piece piece;
    for (piece.col = 0; piece.col < step.cols; piece.col += piece.cols) {
      piece.cols = Smaller(step.cols - piece.col, room_elems);
      piece.pitch_elems = RoundUp(piece.cols, granule_elems);
      for (piece.row = 0; piece.row < step.rows; piece.row += piece.rows) {
        piece.rows = Smaller(step.rows - piece.row, room_elems / piece.pitch_elems);
        copies ? Copy(dst, regions[1], piece) : Reduce(step, regions, piece);
      }
    }
    AwaitStores();
  }

 private:
  // Steps with arithmetic of their own, which use the same buffers and events.
  friend class RowNorm;
  friend class TableSteps;
  friend class Unpacker;

  using Event = AscendC::HardEvent;
  using Bytes = AscendC::LocalTensor<uint8_t>;
  using Floats = AscendC::LocalTensor<float>;

  // A part of a step's block, and the distance between its rows in UB.
  struct Piece {
    uint32_t row, col, rows, cols, pitch_elems;
  };

  enum class Direction { kIn, kOut };

  static constexpr auto kNearestEven = AscendC::RoundMode::CAST_RINT;
  static constexpr int32_t kStages = 2;
  static constexpr uint32_t kBlockBytes = 32, kCopyBytes = 32 << 10;
  static constexpr uint32_t kBlockFloats = kBlockBytes / sizeof(float), kRepeatBlocks = 8;
  static constexpr uint32_t kSumElems = 5 << 10, kSumBytes = kSumElems * sizeof(float);
  // Where the buffers start.
  static constexpr uint32_t kCopy = 0;
  static constexpr uint32_t kInput = kCopy + kStages * kCopyBytes;
  static constexpr uint32_t kResult = kInput + kStages * kSumBytes;
  static constexpr uint32_t kSum = kResult + kStages * kSumBytes;
  static constexpr uint32_t kTerm = kSum + kSumBytes;
  static constexpr uint32_t kRowScales = kTerm + kSumBytes;
  static_assert(kRowScales + ASCEND_TILE_ROWS * kBlockBytes <= kDoorbellScratch);
  static_assert(ASCEND_TILE_ROWS <= 255 && ASCEND_TILE_COLS / kBlockFloats <= 255,
                "repeats and their strides have 8 bits");
  static_assert(kCopyBytes / kBlockBytes <= 4095, "a copy has at most 4095 rows");

  __aicore__ void AwaitStores() {
    AscendC::SetFlag<Event::MTE3_S>(0);
    AscendC::WaitFlag<Event::MTE3_S>(0);
  }

  __aicore__ void Copy(const Matrix& dst, const Matrix& src, const Piece& piece) {
    const int32_t stage = copy_stage_ ^= 1;
    const Bytes buffer = ub_[kCopy + stage * kCopyBytes];
    AscendC::WaitFlag<Event::MTE3_MTE2>(stage);
    Move<Direction::kIn>(buffer, src, piece);
    AscendC::SetFlag<Event::MTE2_MTE3>(stage);
    AscendC::WaitFlag<Event::MTE2_MTE3>(stage);
    Move<Direction::kOut>(buffer, dst, piece);
    AscendC::SetFlag<Event::MTE3_MTE2>(stage);
  }

  // A piece is stored only after all its parts are loaded, so the result may replace one of them.
  // Vector instructions overlap, so one that needs the one before it comes after a barrier.
  __aicore__ void Reduce(const AscendStep& step, const Matrix* regions, const Piece& piece) {
    const Floats sum = FloatsAt(kSum), term = FloatsAt(kTerm);
    const int32_t elems = piece.rows * piece.pitch_elems;
    uint32_t source = 1;
    if (step.parts == 0) {
      AscendC::PipeBarrier<PIPE_V>();
      AscendC::Duplicate(sum, 0.0F, elems);
    } else {
      Widen(sum, regions[source++], piece);
    }
    while (source <= step.parts) Combine(step.reduction, regions[source++], piece);
    if (step.scales_rows) ScaleRows(regions[source++], piece);
    if (step.scales_cols) ScaleCols(regions[source++], piece);
    if (step.divisor > 1) {
      AscendC::PipeBarrier<PIPE_V>();
      AscendC::Duplicate(term, float(int32_t(step.divisor)), elems);
      AscendC::PipeBarrier<PIPE_V>();
      AscendC::Div(sum, sum, term, elems);
    }
    if (source <= step.sources) Combine(ASCEND_REDUCTION_SUM, regions[source], piece);
    Narrow(regions[0], sum, piece);
  }

  __aicore__ void Combine(uint32_t reduction, const Matrix& src, const Piece& piece) {
    const Floats sum = FloatsAt(kSum), term = FloatsAt(kTerm);
    Widen(term, src, piece);
    AscendC::PipeBarrier<PIPE_V>();
    const int32_t elems = piece.rows * piece.pitch_elems;
    if (reduction == ASCEND_REDUCTION_MAX) {
      AscendC::Max(sum, sum, term, elems);
    } else if (reduction == ASCEND_REDUCTION_MIN) {
      AscendC::Min(sum, sum, term, elems);
    } else {
      AscendC::Add(sum, sum, term, elems);
    }
  }

  // Mul broadcasts only whole 32-byte blocks, so each row's scale first fills one.
  __aicore__ void ScaleRows(const Matrix& scales, const Piece& piece) {
    LoadScales(scales, piece.row, piece.rows);
    AscendC::PipeBarrier<PIPE_V>();
    const uint8_t repeats = CeilDiv(piece.rows, kRepeatBlocks);
    AscendC::Brcb(FloatsAt(kRowScales), FloatsAt(kTerm), repeats, {1, kRepeatBlocks});
    Scale(piece, FloatsAt(kRowScales), 0, 1);
  }

  __aicore__ void ScaleCols(const Matrix& scales, const Piece& piece) {
    LoadScales(scales, piece.col, piece.cols);
    Scale(piece, FloatsAt(kTerm), 1, 0);
  }

  // Scales are contiguous, so a column of them loads as a row does.
  __aicore__ void LoadScales(const Matrix& scales, uint32_t first, uint32_t count) {
    Widen(FloatsAt(kTerm), scales, {0, first, 1, count, RoundUp(count, kBlockFloats)});
  }

  // Multiplies the sum by `factors`, whose address advances by `across` 32-byte blocks for each
  // block of a row, and by `down` for each row. With kAdds, it adds them instead.
  template <bool kAdds = false>
  __aicore__ void Scale(const Piece& piece, const Floats& factors, uint8_t across, uint8_t down) {
    constexpr uint32_t kRepeatElems = kRepeatBlocks * kBlockFloats;
    const uint8_t pitch_blocks = piece.pitch_elems / kBlockFloats;
    const AscendC::BinaryRepeatParams strides(1, 1, across, pitch_blocks, pitch_blocks, down);
    AscendC::PipeBarrier<PIPE_V>();
    // Each instruction takes a strip of columns, with a repeat for each row.
    for (uint32_t col = 0; col < piece.cols; col += kRepeatElems) {
      const Floats strip = FloatsAt(kSum)[col];
      const uint64_t cols = Smaller(piece.cols - col, kRepeatElems);
      if constexpr (kAdds) {
        AscendC::Add(strip, strip, factors[col * across], cols, piece.rows, strides);
      } else {
        AscendC::Mul(strip, strip, factors[col * across], cols, piece.rows, strides);
      }
    }
  }

  __forceinline__ __aicore__ Floats FloatsAt(uint32_t offset_bytes) const {
    return ub_[offset_bytes].ReinterpretCast<float>();
  }

  // Loads a piece of `src` into an input buffer, which vector instructions may read until released.
  __aicore__ Bytes Fetch(const Matrix& src, const Piece& piece) {
    const int32_t stage = input_stage_ ^= 1;
    const Bytes input = ub_[kInput + stage * kSumBytes];
    AscendC::WaitFlag<Event::V_MTE2>(stage);
    Move<Direction::kIn>(input, src, piece);
    AscendC::SetFlag<Event::MTE2_V>(stage);
    AscendC::WaitFlag<Event::MTE2_V>(stage);
    return input;
  }

  __aicore__ void ReleaseInput() { AscendC::SetFlag<Event::V_MTE2>(input_stage_); }

  // Loads a piece of `src` as fp32.
  __aicore__ void Widen(const Floats& wide, const Matrix& src, const Piece& piece) {
    const int32_t elems = piece.rows * piece.pitch_elems;
    const Bytes input = Fetch(src, piece);
    AscendC::PipeBarrier<PIPE_V>();
    constexpr auto kExact = AscendC::RoundMode::CAST_NONE;
    if (src.elem == ASCEND_ELEM_F16) {
      AscendC::Cast(wide, input.ReinterpretCast<half>(), kExact, elems);
    } else if (src.elem == ASCEND_ELEM_BF16) {
      AscendC::Cast(wide, input.ReinterpretCast<bfloat16_t>(), kExact, elems);
    } else if (src.elem == ASCEND_ELEM_I32) {
      AscendC::Cast(wide, input.ReinterpretCast<int32_t>(), kNearestEven, elems);
    } else {
      AscendC::Muls(wide, input.ReinterpretCast<float>(), 1.0F, elems);
    }
    ReleaseInput();
  }

  // Rounds fp32 values into a piece of `dst`.
  __aicore__ void Narrow(const Matrix& dst, const Floats& wide, const Piece& piece) {
    const int32_t stage = result_stage_ ^= 1, elems = piece.rows * piece.pitch_elems;
    const Bytes result = ub_[kResult + stage * kSumBytes];
    AscendC::WaitFlag<Event::MTE3_V>(stage);
    AscendC::PipeBarrier<PIPE_V>();
    if (dst.elem == ASCEND_ELEM_F16) {
      AscendC::Cast(result.ReinterpretCast<half>(), wide, kNearestEven, elems);
    } else if (dst.elem == ASCEND_ELEM_BF16) {
      AscendC::Cast(result.ReinterpretCast<bfloat16_t>(), wide, kNearestEven, elems);
    } else {
      AscendC::Muls(result.ReinterpretCast<float>(), wide, 1.0F, elems);
    }
    AscendC::SetFlag<Event::V_MTE3>(stage);
    AscendC::WaitFlag<Event::V_MTE3>(stage);
    Move<Direction::kOut>(result, dst, piece);
    AscendC::SetFlag<Event::MTE3_V>(stage);
  }

  // Moves a piece between UB and the memory of any rank on this server.
  template <Direction kDirection>
  __aicore__ void Move(const Bytes& ub, const Matrix& matrix, const Piece& piece) const {
    const uint32_t row_bytes = piece.cols * matrix.elem_bytes;
    const uint32_t pitch_bytes = piece.pitch_elems * matrix.elem_bytes;
    const uint64_t stride_bytes = matrix.stride_elems * matrix.elem_bytes;
    // One instruction takes all the rows only if the gap between them fits 32 unsigned bits.
    const bool at_once = stride_bytes >= row_bytes && stride_bytes <= UINT32_MAX;
    const uint32_t rows = at_once ? piece.rows : 1, gm_bytes = at_once ? stride_bytes : row_bytes;
    const uint32_t gap_bytes = gm_bytes - row_bytes;
    const uint32_t gap_blocks = (pitch_bytes - row_bytes) / kBlockBytes;
    const bool remote = matrix.rank != rank_;
    for (uint32_t row = 0; row < piece.rows; row += rows) {
      AscendC::GlobalTensor<uint8_t> gm;
      gm.SetGlobalBuffer(matrix.At(piece.row + row, piece.col));
      const Bytes rows_in_ub = ub[row * pitch_bytes];
      if (kDirection == Direction::kIn && remote) {
        const non_contiguous_copy_param shape{rows, row_bytes, gm_bytes, pitch_bytes};
        aclshmemx_mte_get_nbi(rows_in_ub, gm, shape, matrix.rank, 0);
      } else if (kDirection == Direction::kIn) {
        const AscendC::DataCopyExtParams shape(rows, row_bytes, gap_bytes, gap_blocks, 0);
        AscendC::DataCopyPad(rows_in_ub, gm, shape, AscendC::DataCopyPadExtParams<uint8_t>());
      } else if (remote) {
        const non_contiguous_copy_param shape{rows, row_bytes, pitch_bytes, gm_bytes};
        aclshmemx_mte_put_nbi(gm, rows_in_ub, shape, matrix.rank, 0);
      } else {
        const AscendC::DataCopyExtParams shape(rows, row_bytes, gap_blocks, gap_bytes, 0);
        AscendC::DataCopyPad(gm, rows_in_ub, shape);
      }
    }
  }

  const Bytes ub_;
  const uint32_t rank_;
  int32_t copy_stage_ = 0, input_stage_ = 0, result_stage_ = 0;
};

}  // namespace shmem_ops
