// The one kernel. Each core runs its lane of a plan, and none knows which operator that is.

#include "block_matmul.h"
#include "lane.h"
#include "mover.h"
#include "shmem.h"
#include "signals.h"

namespace shmem_ops {

using Cube = BlockMatmul<ASCEND_TILE_ROWS, ASCEND_TILE_COLS>;

template <class T>
__aicore__ inline void Multiply(Cube& cube, const AscendStep& step, const Matrix& a,
                                const Matrix& b) {
  const Factor left{a.At(0, 0), a.stride_elems}, right{b.At(0, 0), b.stride_elems};
  if (b.column_major) {
    cube.Multiply<T, ColumnMajor>(left, right, step.rows, step.cols, step.depth);
  } else {
    cube.Multiply<T, RowMajor>(left, right, step.rows, step.cols, step.depth);
  }
}

__aicore__ inline void RunMatmul(Cube& cube, const Lane& lane, const AscendStep& step) {
  const Matrix a = lane.Locate(step.dst + 1), b = lane.Locate(step.dst + 2);
  if (a.elem == ASCEND_ELEM_F16) {
    Multiply<half>(cube, step, a, b);
  } else if (a.elem == ASCEND_ELEM_BF16) {
    Multiply<bfloat16_t>(cube, step, a, b);
  } else {
    Multiply<int8_t>(cube, step, a, b);
  }
  const Matrix dst = lane.Locate(step.dst);
  if (dst.elem == ASCEND_ELEM_F16) {
    cube.Store<half>(dst.At(0, 0), dst.stride_elems);
  } else if (dst.elem == ASCEND_ELEM_BF16) {
    cube.Store<bfloat16_t>(dst.At(0, 0), dst.stride_elems);
  } else if (dst.elem == ASCEND_ELEM_F32) {
    cube.Store<float>(dst.At(0, 0), dst.stride_elems);
  } else {
    cube.Store<int32_t>(dst.At(0, 0), dst.stride_elems);
  }
}

// An AIC waits only for its own AIVs, which set its flag even after they have given up.
__aicore__ inline void RunCubeLane(OnChip& chip, Lane& lane) {
  Cube cube(chip);
  const uint64_t relay = lane.Counter(2 * lane.args.blocks + lane.index);
  bool gave_up = false;
  for (uint32_t index = 0; index < lane.steps; ++index) {
    const AscendStep step = lane.Enter(index);
    if (step.kind == ASCEND_STEP_WAIT_PARTNERS) {
      AscendC::CrossCoreWaitFlag(kStartFlag);
      gave_up = ReadFresh(relay) == lane.Tagged(kGaveUp);
    } else if (step.kind == ASCEND_STEP_SIGNAL_PARTNERS) {
      AscendC::CrossCoreSetFlag<kWithinBlock, PIPE_FIX>(kDoneFlag);
    } else if (!gave_up) {
      RunMatmul(cube, lane, step);
    }
  }
}

__aicore__ inline void RunVectorLane(OnChip& chip, Lane& lane) {
  Signals signals(lane);
  DataMover mover(chip, lane);
  for (uint32_t index = 0; index < lane.steps; ++index) {
    const AscendStep step = lane.Enter(index);
    switch (step.kind) {
      case ASCEND_STEP_WAIT_PEER:
      case ASCEND_STEP_FETCH_SIGNAL:
        signals.WaitPeer(step);
        break;
      case ASCEND_STEP_WAIT_LANE:
        signals.WaitLane(step);
        break;
      case ASCEND_STEP_WAIT_PARTNERS:
        AscendC::CrossCoreWaitFlag(kDoneFlag);
        break;
      case ASCEND_STEP_SIGNAL_PEER:
      case ASCEND_STEP_LEAVE_SIGNAL:
        signals.SignalPeer(step);
        break;
      case ASCEND_STEP_SIGNAL_LANE:
        signals.SignalLane(step.count);
        break;
      case ASCEND_STEP_SIGNAL_PARTNERS:
        AscendC::CrossCoreSetFlag<kWithinBlock, PIPE_MTE3>(kStartFlag);
        break;
      default:
        for (uint32_t region = step.dst; region <= step.dst + step.sources; ++region) {
          signals.CheckHeader(lane.Locate(region).rank);
        }
        if (!signals.GaveUp()) mover.Run(step);
    }
  }
}

}  // namespace shmem_ops

// All blocks start together, as each may wait for any other.
__schedmode__(1) __global__ __mix__(1, 2) void shmem_ops_run_plan(shmem_ops::Arguments args) {
  using namespace shmem_ops;
  AscendC::SetSyncBaseAddr(args.flag_base);
  aclshmemx_instance_ctx_set(args.instance);
  OnChip chip;
  // The host may have put this plan where an earlier kernel read something else.
  constexpr auto kAllLines = AscendC::CacheLine::ENTIRE_DATA_CACHE;
  AscendC::DataCacheCleanAndInvalid<uint32_t, kAllLines, kToGm>(Words(args.program.lane_starts));
  CompilerFence();
  if ASCEND_IS_AIC {
    Lane lane(args, AscendC::GetBlockIdx());
    RunCubeLane(chip, lane);
  }
  if ASCEND_IS_AIV {
    Lane lane(args, (1 + AscendC::GetSubBlockIdx()) * args.blocks + AscendC::GetBlockIdx() / 2);
    RunVectorLane(chip, lane);
  }
}

#ifdef SHMEM_OPS_TWIN
void shmem_ops::Launch(const Arguments& arguments, void* stream) {
  twin::Launch(arguments.blocks, stream, [arguments] { shmem_ops_run_plan(arguments); });
}

bool shmem_ops::LaunchIsSynchronous() { return twin::IsSynchronous(); }
#else
void shmem_ops::Launch(const Arguments& arguments, void* stream) {
  // clang-format off: it would split the closing chevrons, which are one token.
  shmem_ops_run_plan<<<arguments.blocks, nullptr, stream>>>(arguments);
  // clang-format on
}

bool shmem_ops::LaunchIsSynchronous() { return false; }
#endif
