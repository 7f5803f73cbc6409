// Tables of int32 in global memory, which the scalar unit reads and writes.
#pragma once

#include "lane.h"

namespace shmem_ops {

class Table {
 public:
  __aicore__ explicit Table(uint64_t address = 0) : address_(address) {}

  __aicore__ uint32_t operator[](uint32_t index) const {
    return ReadConstant<uint32_t>(address_, index);
  }
  __aicore__ void Set(uint32_t index, uint32_t value) const {
    Words<uint32_t>(address_).SetValue(index, value);
  }
  // Returns what the word held.
  __aicore__ uint32_t Add(uint32_t index, uint32_t term) const {
    const uint32_t old = (*this)[index];
    Set(index, old + term);
    return old;
  }
  __aicore__ void Fill(uint32_t words, uint32_t value) const {
    for (uint32_t index = 0; index < words; ++index) Set(index, value);
  }
  __aicore__ Table From(uint32_t index) const { return Table(address_ + index * sizeof(uint32_t)); }

 private:
  uint64_t address_;
};

// The id of an empty slot.
constexpr uint32_t kNoExpert = ~0U;

// Starts a step that involves tables. Other cores may have written them since this one last looked.
__aicore__ inline AscendTableSizes EnterTableStep(const Lane& lane, const AscendStep& step) {
  FlushAllLines(lane.args.program.lane_starts);
  return ReadConstant<AscendTableSizes>(lane.args.program.regions, step.dst + 1 + step.sources);
}

// The block that starts that far into `matrix`.
__aicore__ inline Matrix Shifted(Matrix matrix, uint32_t rows) {
  matrix.address = reinterpret_cast<uint64_t>(matrix.At(rows, 0));
  return matrix;
}

// An AIC's grouped matmul. Its regions are the result, the rows, the first weight, each group's
// first row, and the last weight.
template <class Cube>
__aicore__ void MultiplyGroups(Cube& cube, const Lane& lane, const AscendStep& step) {
  const uint32_t groups = EnterTableStep(lane, step).experts;
  const Matrix dst = lane.Locate(step.dst), a = lane.Locate(step.dst + 1);
  Matrix b = lane.Locate(step.dst + 2);
  const Table edges(lane.Locate(step.dst + 3).address);
  const uint64_t span_bytes = lane.Locate(step.dst + 4).address - b.address;
  const uint64_t step_bytes = groups > 1 ? span_bytes / (groups - 1) : 0;
  for (uint32_t group = 0; group < groups; ++group, b.address += step_bytes) {
    const uint32_t end = Smaller(edges[group + 1], step.rows);
    for (uint32_t row = edges[group]; row < end; row += ASCEND_TILE_ROWS) {
      const uint32_t rows = Smaller(end - row, ASCEND_TILE_ROWS);
      cube.Multiply(Shifted(dst, row), Shifted(a, row), b, rows, step.cols, step.depth);
    }
  }
}

}  // namespace shmem_ops
