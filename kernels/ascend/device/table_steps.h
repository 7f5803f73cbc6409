// An AIV's steps that fill tables, or take their rows from them. ops/src/ir/table_step.rs says what
// each does, and in which order it names its regions. A row outside its region is left out.
#pragma once

#include "mover.h"
#include "sort.h"

namespace shmem_ops {

class TableSteps {
 public:
  __aicore__ TableSteps(DataMover& mover, const Lane& lane, const AscendStep& step,
                        const Matrix* regions)
      : mover_(mover),
        args_(lane.args),
        step_(step),
        sizes_(EnterTableStep(lane, step)),
        regions_(regions) {}

  // Returns once the result is in memory.
  __aicore__ void Run(Signals& signals) {
    if (step_.kind == ASCEND_STEP_LOAD_IDS || step_.kind == ASCEND_STEP_SORT) {
      step_.kind == ASCEND_STEP_SORT ? SlotSorter(args_, sizes_, regions_).Run(signals) : Load();
      return FlushAllLines(args_.program.lane_starts);
    }
    if (step_.kind == ASCEND_STEP_MOVE_ROWS) Move();
    if (step_.kind == ASCEND_STEP_GATE) Gate();
    if (step_.kind == ASCEND_STEP_WEIGHTED_SUM) Sum();
    // A step without elements only waits for the stores so far.
    mover_.Run(AscendStep{}, regions_);
  }

 private:
  using Floats = DataMover::Floats;
  using Piece = DataMover::Piece;

  __aicore__ void Load() const {
    const Table dst(regions_[0].address);
    dst.Fill(step_.cols, kNoExpert);
    dst.Set(0, sizes_.dst_rows);
    for (uint32_t slot = 0; slot < sizes_.tokens * sizes_.k; ++slot) {
      const Table id(reinterpret_cast<uint64_t>(regions_[1].At(slot / sizes_.k, slot % sizes_.k)));
      const bool fits = regions_[1].elem_bytes == sizeof(uint32_t) || id[1] == 0U - (id[0] >> 31);
      dst.Set(1 + slot, fits ? id[0] : INT32_MAX + (id[1] >> 31));
    }
  }

  __aicore__ void Move() const {
    const Matrix &dst = regions_[0], &src = regions_[1];
    const uint32_t count = Table(regions_[2].address)[0];
    const uint32_t rows = Smaller(count - Smaller(count, sizes_.skipped), step_.rows);
    if (args_.distant_ranks >> dst.rank & 1) {
      const uint32_t size_bytes = rows * dst.stride_elems * dst.elem_bytes;
      if (rows > 0) Transfer(Roce::kPut, dst.address, src.address, size_bytes, dst.rank);
      return;
    }
    const bool has_from = sizes_.options & ASCEND_HAS_FROM, has_to = sizes_.options & ASCEND_HAS_TO;
    const Table from(regions_[2 + has_from].address), to(regions_[step_.sources].address);
    const uint32_t room_elems = DataMover::kCopyBytes / dst.elem_bytes;
    for (uint32_t at = 0; at < rows; ++at) {
      const uint32_t source = has_from ? from[at] : at, target = has_to ? to[at] : at;
      if (source >= sizes_.src_rows || target >= sizes_.dst_rows) continue;
      for (uint32_t col = 0; col < step_.cols; col += room_elems) {
        mover_.Copy(Shifted(dst, target), Shifted(src, source), RowPiece(col, room_elems));
      }
    }
  }

  __aicore__ void Gate() const {
    const Floats gate = mover_.FloatsAt(DataMover::kSum), up = mover_.FloatsAt(DataMover::kTerm);
    const uint32_t rows = Smaller(Table(regions_[3].address)[0], step_.rows);
    for (uint32_t col = 0; col < step_.cols; col += DataMover::kSumElems) {
      Piece piece = RowPiece(col, DataMover::kSumElems);
      for (; piece.row < rows; piece.row += piece.rows) {
        piece.rows = Smaller(rows - piece.row, DataMover::kSumElems / piece.pitch_elems);
        const int32_t elems = piece.rows * piece.pitch_elems;
        mover_.Widen(gate, regions_[1], piece);
        Activate(gate, up, elems);
        mover_.Widen(up, regions_[2], piece);
        AscendC::Mul(Then(gate), gate, up, elems);
        mover_.Narrow(regions_[0], gate, piece);
      }
    }
  }

  // In place, with the help of `spare`.
  __aicore__ void Activate(const Floats& x, const Floats& spare, int32_t elems) const {
    if (sizes_.options == ASCEND_ACTIVATION_SILU) {
      AscendC::Muls(Then(spare), x, -1.0F, elems);
      AscendC::Exp(Then(spare), spare, elems);
      AscendC::Adds(Then(spare), spare, 1.0F, elems);
      return AscendC::Div(Then(x), x, spare, elems);
    }
    const bool is_gelu = sizes_.options == ASCEND_ACTIVATION_GELU;
    // No copy is under way during this step, so its buffers are free.
    const Floats tail = mover_.FloatsAt(DataMover::kCopy);
    if (is_gelu) GeluTail(tail, x, spare, elems);
    AscendC::Duplicate(Then(spare), 0.0F, elems);
    AscendC::Max(Then(x), x, spare, elems);
    if (is_gelu) AscendC::Add(Then(x), x, tail, elems);
  }

  // gelu(x) - relu(x), which is -|x| erfc(|x| / sqrt 2) / 2, by formula 7.1.26 of Abramowitz and
  // Stegun.
  __aicore__ void GeluTail(const Floats& tail, const Floats& x, const Floats& size,
                           int32_t elems) const {
    constexpr float kSeries[] = {1.061405429F, -1.453152027F, 1.421413741F, -0.284496736F,
                                 0.254829592F};
    const Floats divisor = mover_.FloatsAt(DataMover::kCopy + DataMover::kSumBytes);
    AscendC::Muls(Then(size), x, -1.0F, elems);
    AscendC::Max(Then(size), size, x, elems);
    AscendC::Muls(Then(divisor), size, 0.2316419F, elems);
    AscendC::Adds(Then(divisor), divisor, 1.0F, elems);
    AscendC::Duplicate(Then(tail), 0.0F, elems);
    for (const float coefficient : kSeries) {
      AscendC::Adds(Then(tail), tail, coefficient, elems);
      AscendC::Div(Then(tail), tail, divisor, elems);
    }
    AscendC::Muls(Then(size), size, -0.5F, elems);
    AscendC::Mul(Then(tail), tail, size, elems);
    AscendC::Mul(Then(size), x, x, elems);
    AscendC::Muls(Then(size), size, -0.5F, elems);
    AscendC::Exp(Then(size), size, elems);
    AscendC::Mul(Then(tail), tail, size, elems);
  }

  __aicore__ void Sum() const {
    const Floats sum = mover_.FloatsAt(DataMover::kSum), term = mover_.FloatsAt(DataMover::kTerm);
    const Table ids(regions_[2].address);
    for (uint32_t token = 0; token < step_.rows; ++token) {
      for (uint32_t col = 0; col < step_.cols; col += DataMover::kSumElems) {
        const Piece piece = RowPiece(col, DataMover::kSumElems);
        const int32_t elems = piece.pitch_elems;
        AscendC::Duplicate(Then(sum), 0.0F, elems);
        for (uint32_t j = 0, slot = token * sizes_.k; j < sizes_.k; ++j, ++slot) {
          if (int32_t(ids[slot]) < 0) continue;
          mover_.Widen(term, Shifted(regions_[1], slot), piece);
          AscendC::Muls(Then(term), term, ReadFloat(regions_[3], token, j), elems);
          AscendC::Add(Then(sum), sum, term, elems);
        }
        mover_.Narrow(Shifted(regions_[0], token), sum, piece);
      }
    }
  }

  // The scalar unit loads whole words, and has no 16-bit floats of its own.
  __aicore__ static float ReadFloat(const Matrix& matrix, uint32_t row, uint32_t col) {
    const uint64_t address = reinterpret_cast<uint64_t>(matrix.At(row, col));
    uint32_t bits = Table(address & ~uint64_t{3})[0] >> (address & 2) * 8;
    float scale = 1.0F;
    if (matrix.elem == ASCEND_ELEM_BF16) bits <<= 16;
    if (matrix.elem == ASCEND_ELEM_F16) {
      const uint32_t sign = (bits & 0x8000) << 16, size = bits & 0x7FFF;
      // A denormal counts 2^-24s. Any other needs its exponent's bias changed, or is not finite.
      if (size < 0x400) scale = float(int32_t(size)) / float(1 << 24);
      const uint32_t exponent_bits = size < 0x7C00 ? 0x38000000 : 0x70000000;
      bits = sign | (size < 0x400 ? 0x3F800000 : (size << 13) + exponent_bits);
    }
    return *reinterpret_cast<float*>(&bits) * scale;
  }

  // As much of one row, from `col` on, as fits the room.
  __aicore__ Piece RowPiece(uint32_t col, uint32_t room_elems) const {
    const uint32_t cols = Smaller(step_.cols - col, room_elems);
    return {0, col, 1, cols, RoundUp(cols, DataMover::kBlockBytes)};
  }

  DataMover& mover_;
  const Arguments& args_;
  const AscendStep& step_;
  const AscendTableSizes sizes_;
  const Matrix* regions_;
};

}  // namespace shmem_ops
