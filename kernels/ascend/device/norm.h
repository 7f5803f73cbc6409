// An AIV's root-mean-square norm. It takes a row at a time, in two passes over its pieces, so a
// row may have any length and its bits depend on no other row.
//
// Vector instructions overlap, so one that needs the one before it comes after a barrier.
#pragma once

#include "mover.h"

namespace shmem_ops {

class RowNorm {
 public:
  __aicore__ explicit RowNorm(DataMover& mover)
      : mover_(mover),
        sum_(mover.FloatsAt(DataMover::kSum)),
        term_(mover.FloatsAt(DataMover::kTerm)),
        scale_(mover.FloatsAt(DataMover::kRowScales)) {}

  // Returns once the result is in memory.
  __aicore__ void Run(const AscendStep& step, const Matrix& dst, const Matrix& src,
                      const Matrix& gamma) {
    for (uint32_t row = 0; row < step.rows; ++row) {
      SumSquares(src, row, step.cols);
      FindScale(step.cols, step.eps);
      for (uint32_t col = 0; col < step.cols; col += kPieceElems) {
        const Piece piece = PieceAt(row, col, step.cols);
        mover_.Widen(sum_, src, piece);
        // As rows of one repeat each, the piece takes a single instruction.
        mover_.Scale({0, 0, CeilDiv(piece.cols, kRepeatElems), kRepeatElems, kRepeatElems}, scale_,
                     0, 0);
        mover_.Widen(term_, gamma, PieceAt(0, col, step.cols));
        Multiply(sum_, term_, piece.cols);
        mover_.Narrow(dst, sum_, piece);
      }
    }
    mover_.AwaitStores();
  }

 private:
  using Floats = DataMover::Floats;
  using Piece = DataMover::Piece;

  static constexpr uint32_t kBlockElems = DataMover::kBlockFloats;
  static constexpr uint32_t kRepeatElems = kBlockElems * DataMover::kRepeatBlocks;
  // A power of two, so that its sums can be folded in halves.
  static constexpr uint32_t kPieceElems = 4096;
  static_assert(kPieceElems <= DataMover::kSumElems);

  __aicore__ static Piece PieceAt(uint32_t row, uint32_t col, uint32_t all_cols) {
    const uint32_t cols = Smaller(all_cols - col, kPieceElems);
    return {row, col, 1, cols, RoundUp(cols, 2 * kBlockElems)};
  }

  // Leaves the row's sum of squares in every element of the first block of `scale_`.
  __aicore__ void SumSquares(const Matrix& src, uint32_t row, uint32_t cols) {
    uint32_t sums = kBlockElems;
    while (sums < Smaller(cols, kPieceElems)) sums *= 2;
    Fill(sum_, 0.0F, sums);
    for (uint32_t col = 0; col < cols; col += kPieceElems) {
      const Piece piece = PieceAt(row, col, cols);
      mover_.Widen(term_, src, piece);
      Multiply(term_, term_, piece.cols);
      Add(sum_, term_, piece.cols);
    }
    FoldToBlock(sum_, sums);
    // An operand starts at a whole block, so each of the last eight sums first fills one.
    AscendC::PipeBarrier<PIPE_V>();
    AscendC::Brcb(scale_, sum_, 1, {1, DataMover::kRepeatBlocks});
    FoldToBlock(scale_, kRepeatElems);
  }

  // Turns that sum into 1 / sqrt(mean + eps). The hardware's Rsqrt is only approximate.
  __aicore__ void FindScale(uint32_t cols, float eps) {
    Fill(term_, float(int32_t(cols)), kBlockElems);
    Divide(scale_, scale_, term_);
    Fill(term_, eps, kBlockElems);
    Add(scale_, term_, kBlockElems);
    AscendC::PipeBarrier<PIPE_V>();
    AscendC::Sqrt(scale_, scale_, kBlockElems);
    Fill(term_, 1.0F, kBlockElems);
    Divide(scale_, term_, scale_);
  }

  __aicore__ static void FoldToBlock(const Floats& sums, uint32_t elems) {
    for (elems /= 2; elems >= kBlockElems; elems /= 2) Add(sums, sums[elems], elems);
  }

  __aicore__ static void Fill(const Floats& dst, float value, int32_t elems) {
    AscendC::PipeBarrier<PIPE_V>();
    AscendC::Duplicate(dst, value, elems);
  }

  __aicore__ static void Add(const Floats& dst, const Floats& term, int32_t elems) {
    AscendC::PipeBarrier<PIPE_V>();
    AscendC::Add(dst, dst, term, elems);
  }

  __aicore__ static void Multiply(const Floats& dst, const Floats& factor, int32_t elems) {
    AscendC::PipeBarrier<PIPE_V>();
    AscendC::Mul(dst, dst, factor, elems);
  }

  __aicore__ static void Divide(const Floats& dst, const Floats& a, const Floats& b) {
    AscendC::PipeBarrier<PIPE_V>();
    AscendC::Div(dst, a, b, kBlockElems);
  }

  DataMover& mover_;
  const Floats sum_, term_, scale_;
};

}  // namespace shmem_ops
