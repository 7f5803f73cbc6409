// An AIV's unpacking of an int8 or int4 weight: `q * scale + zero` in fp32, rounded to 16 bits.
//
// A line is a row of the weight, or a column if it is column-major, and the result is laid out in
// the same way. A piece is parts of some lines, all in one group.
#pragma once

#include "mover.h"
#include "table.h"

namespace shmem_ops {

// Whether the expert whose first row and end are at `edges` has any rows.
__aicore__ inline bool HasRows(uint64_t edges) {
  // Another core has written them, perhaps in two lines, since this one last looked.
  constexpr auto kAllLines = AscendC::CacheLine::ENTIRE_DATA_CACHE;
  CompilerFence();
  AscendC::DataCacheCleanAndInvalid<uint32_t, kAllLines, kToGm>(Words<uint32_t>(edges));
  CompilerFence();
  return Table(edges)[0] < Table(edges)[1];
}

class Unpacker {
 public:
  // `regions` is the result, the weight and its scales.
  __aicore__ Unpacker(DataMover& mover, const AscendStep& step, const Matrix* regions)
      : mover_(mover),
        step_(step),
        dst_(Lines(regions[0])),
        src_(Lines(regions[1])),
        scales_(regions[2]),
        is_column_major_(regions[1].column_major),
        byte_rows_(src_.elem == ASCEND_ELEM_I8 ? 1 : 2),
        weights_(mover.FloatsAt(DataMover::kSum)),
        term_(mover.FloatsAt(DataMover::kTerm)) {}

  // Returns once the result is in memory.
  __aicore__ void Run() {
    for (uint32_t group = 0, row = 0, end; row < step_.rows; ++group, row = end) {
      end = Smaller(row + step_.depth - (group == 0 ? step_.index : 0), step_.rows);
      is_column_major_ ? UnpackColumns(group, row, end) : UnpackRows(group, row, end);
    }
    mover_.AwaitStores();
  }

 private:
  using Floats = DataMover::Floats;
  using Piece = DataMover::Piece;

  static constexpr uint32_t kBlockBytes = DataMover::kBlockBytes, kLineElems = ASCEND_TILE_COLS;
  static constexpr uint32_t kRepeatBlocks = DataMover::kRepeatBlocks;
  static_assert(DataMover::kSumElems / kBlockBytes <= 255, "a line is a repeat");
  // No copy is under way during this step, so its buffers are free.
  static constexpr uint32_t kFirstSpare = DataMover::kCopy;
  static constexpr uint32_t kSecondSpare = kFirstSpare + DataMover::kCopyBytes;
  // GatherMask's patterns.
  static constexpr uint8_t kEven = 1, kOdd = 2;

  __aicore__ static Matrix Lines(Matrix matrix) {
    matrix.column_major = false;
    return matrix;
  }

  // A line has one scale. Mul broadcasts only whole 32-byte blocks, so each first fills one.
  __aicore__ void UnpackColumns(uint32_t group, uint32_t first_row, uint32_t end) {
    const Floats blocks = mover_.FloatsAt(kFirstSpare);
    const uint32_t each = step_.scales_cols;
    for (uint32_t row = first_row; row < end; row += kLineElems) {
      const uint32_t rows = Smaller(end - row, kLineElems);
      const uint32_t pitch_bytes = RoundUp(rows / byte_rows_, kBlockBytes);
      Piece piece{0, row, 0, rows, pitch_bytes * byte_rows_};
      for (; piece.row < step_.cols; piece.row += piece.rows) {
        piece.rows = Smaller(step_.cols - piece.row, DataMover::kSumElems / piece.pitch_elems);
        Widen(weights_, {piece.row, row / byte_rows_, piece.rows, rows / byte_rows_, pitch_bytes});
        const uint8_t repeats = CeilDiv(LoadScales(group, piece.row, piece.rows), kRepeatBlocks);
        AscendC::Brcb(Then(blocks), term_, repeats, {1, kRepeatBlocks});
        mover_.Scale(piece, blocks, 0, each);
        if (each == 2) mover_.Scale<true>(piece, blocks[DataMover::kBlockFloats], 0, each);
        mover_.Narrow(dst_, weights_, piece);
      }
    }
  }

  // A line of int4 holds two rows, interleaved. The piece's even rows go above its odd ones.
  __aicore__ void UnpackRows(uint32_t group, uint32_t first_row, uint32_t end) {
    const Floats scales = mover_.FloatsAt(kFirstSpare), zeros = mover_.FloatsAt(kSecondSpare);
    const uint32_t pitch_elems = RoundUp(step_.cols, kBlockBytes);
    const uint32_t most_lines = DataMover::kSumElems / pitch_elems / byte_rows_;
    for (uint32_t row = first_row; row < end; row += most_lines * byte_rows_) {
      const uint32_t lines = Smaller((end - row) / byte_rows_, most_lines);
      const uint32_t elems = lines * pitch_elems;
      Widen(byte_rows_ == 1 ? weights_ : term_,
            {row / byte_rows_, 0, lines, step_.cols, pitch_elems});
      if (byte_rows_ == 2) SplitPairs(weights_, weights_[elems], elems);
      LoadScales(group, 0, step_.cols);
      const bool has_zeros = step_.scales_cols == 2;
      const Piece all{0, 0, lines * byte_rows_, step_.cols, pitch_elems};
      if (has_zeros) SplitPairs(scales, zeros, pitch_elems);
      mover_.Scale(all, has_zeros ? scales : term_, 1, 0);
      if (has_zeros) mover_.Scale<true>(all, zeros, 1, 0);
      for (uint32_t part = 0; part < byte_rows_; ++part) {
        Matrix rows = dst_;
        rows.address = reinterpret_cast<uint64_t>(dst_.At(row + part, 0));
        rows.stride_elems *= byte_rows_;
        mover_.Narrow(rows, weights_[part * elems], {0, 0, lines, step_.cols, pitch_elems});
      }
    }
  }

  // Loads the integers in a piece of the weight's bytes as fp32, which they reach only by fp16.
  __aicore__ void Widen(const Floats& wide, const Piece& piece) {
    constexpr auto kExact = AscendC::RoundMode::CAST_NONE;
    const auto halves = mover_.FloatsAt(kFirstSpare).ReinterpretCast<half>();
    const uint32_t size_bytes = piece.rows * piece.pitch_elems, elems = size_bytes * byte_rows_;
    const DataMover::Bytes input = mover_.Fetch(src_, piece);
    if (byte_rows_ == 1) {
      AscendC::Cast(Then(halves), input.ReinterpretCast<int8_t>(), kExact, elems);
    } else {
      const auto nibbles = Signed(input.ReinterpretCast<uint16_t>(), size_bytes / 2);
      AscendC::Cast(Then(halves), nibbles, kExact, elems);
    }
    mover_.ReleaseInput();
    AscendC::Cast(Then(wide), halves, kExact, elems);
  }

  // Flipping its top bit turns q + 8 into q in two's complement. There is no instruction for xor.
  __aicore__ AscendC::LocalTensor<AscendC::int4b_t> Signed(
      const AscendC::LocalTensor<uint16_t>& words, int32_t count) const {
    const auto either = mover_.FloatsAt(kSecondSpare).ReinterpretCast<uint16_t>();
    const auto both = either[DataMover::kSumElems];
    AscendC::Duplicate(Then(either), uint16_t{0x8888}, count);
    AscendC::And(Then(both), either, words, count);
    AscendC::Or(Then(either), either, words, count);
    AscendC::Not(Then(both), both, count);
    AscendC::And(Then(either), either, both, count);
    return either.ReinterpretCast<AscendC::int4b_t>();
  }

  // Loads the scales of some columns into `term_`, each followed by any zero. Returns their number.
  __aicore__ uint32_t LoadScales(uint32_t group, uint32_t first_col, uint32_t cols) {
    const uint32_t each = step_.scales_cols, count = cols * each;
    mover_.Widen(term_, scales_, {group, first_col * each, 1, count, RoundUp(count, kBlockBytes)});
    return count;
  }

  // Deals out the pairs in `term_`, whose number is a multiple of 32.
  __aicore__ void SplitPairs(const Floats& firsts, const Floats& seconds, uint32_t pairs) const {
    const uint16_t repeats = 2 * pairs / (kRepeatBlocks * DataMover::kBlockFloats);
    const AscendC::GatherMaskParams strides(1, repeats, kRepeatBlocks, 0);
    uint64_t kept = 0;
    AscendC::GatherMask(Then(firsts), term_, kEven, false, 0, strides, kept);
    AscendC::GatherMask(seconds, term_, kOdd, false, 0, strides, kept);
  }

  DataMover& mover_;
  const AscendStep& step_;
  const Matrix dst_, src_, scales_;
  const bool is_column_major_;
  const uint32_t byte_rows_;
  const Floats weights_, term_;
};

}  // namespace shmem_ops
