// One core's share of a call: its epoch, its steps, and the memory that they name.
#pragma once

#include "block_matmul.h"
#include "launch.h"
#include "scalar.h"

namespace shmem_ops {

// The cross-core flags: the AIVs let their AIC start a job, and it tells them that it is done.
constexpr uint8_t kWithinBlock = 2;
constexpr uint16_t kStartFlag = 0, kDoneFlag = 1;

// The count that a lane which has given up sends in place of all others.
constexpr uint32_t kGaveUp = (1U << ASCEND_COUNT_BITS) - 1;

class Lane {
 public:
  // Every lane runs in every call, so each keeps its own copy of the epoch.
  __aicore__ Lane(const Arguments& arguments, uint32_t lane) : args(arguments), index(lane) {
    call = ReadConstant<uint32_t>(CallLine(), 0) + 1;
    Publish(CallLine(), call);
    first_ = ReadConstant<uint32_t>(args.program.lane_starts, index);
    steps = ReadConstant<uint32_t>(args.program.lane_starts, index + 1) - first_;
  }

  __aicore__ AscendStep Enter(uint32_t step) {
    // Marks the step in a build with ASCENDC_TIME_STAMP_ON. Lower ids are the vendor's.
    AscendC::PrintTimeStamp(0x10000 + step);
    current_step = step;
    return ReadConstant<AscendStep>(args.program.steps, first_ + step);
  }

  __aicore__ Matrix Locate(uint32_t region_index) const {
    const auto region = ReadConstant<AscendRegion>(args.program.regions, region_index);
    Matrix matrix{0,    region.stride_elems, region.elem, region.elem_bytes, region.rank, false,
                  false};
    if (region.operand == ASCEND_IN_HEAP || region.unpacked_rows > 0) {
      matrix.address = args.heap.banks + call % kBanks * args.heap.bank_bytes + region.offset_bytes;
      if (region.unpacked_rows > 0 && args.call.operands[region.operand].column_major) {
        matrix.stride_elems = region.unpacked_rows;
        matrix.column_major = true;
      }
    } else {
      const AscendOperand& operand = args.call.operands[region.operand];
      matrix.address = operand.address;
      matrix.stride_elems = operand.stride_elems;
      matrix.column_major = operand.column_major != 0;
      matrix.is_fractal = operand.is_fractal != 0;
    }
    matrix.address = reinterpret_cast<uint64_t>(matrix.At(region.row, region.col));
    return matrix;
  }

  // A signal's value in this call. The tag wraps around every 256 calls.
  __forceinline__ __aicore__ uint32_t Tagged(uint32_t count) const {
    return call << ASCEND_COUNT_BITS | count;
  }

  __aicore__ uint64_t CallLine() const { return args.heap.calls + index * kLineBytes; }

  __aicore__ uint64_t Counter(uint32_t lane) const {
    return args.heap.counters + lane * kLineBytes;
  }

  const Arguments& args;
  const uint32_t index;
  uint32_t call, steps, current_step = 0;

 private:
  uint32_t first_;
};

}  // namespace shmem_ops
