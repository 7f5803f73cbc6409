// The kernels. In the main one each core runs its lane of a plan, and none knows which operator
// that is. The other is for one-sided operations.

#include "block_matmul.h"
#include "lane.h"
#include "mover.h"
#include "norm.h"
#include "one_sided.h"
#include "sdma.h"
#include "shmem.h"
#include "signals.h"
#include "table_steps.h"
#include "unpack.h"

namespace shmem_ops {

using Cube = BlockMatmul<ASCEND_TILE_ROWS, ASCEND_TILE_COLS>;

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
      cube.Flush();
      AscendC::CrossCoreSetFlag<kWithinBlock, PIPE_FIX>(kDoneFlag);
    } else if (step.kind == ASCEND_STEP_GROUPED_MATMUL) {
      if (!gave_up) MultiplyGroups(cube, lane, step);
    } else if (!gave_up) {
      cube.Multiply(lane.Locate(step.dst), lane.Locate(step.dst + 1), lane.Locate(step.dst + 2),
                    step.rows, step.cols, step.depth);
    }
  }
}

// Runs a step that moves data. Its regions are read once, however many pieces it takes.
__aicore__ inline void MoveData(const AscendStep& step, const Lane& lane, Signals& signals,
                                DataMover& mover) {
  Matrix regions[1 + ASCEND_MAX_SOURCES];
  for (uint32_t index = 0; index <= step.sources; ++index) {
    regions[index] = lane.Locate(step.dst + index);
    if (!signals.CheckHeader(regions[index].rank)) return;
  }
  const Matrix &dst = regions[0], &src = regions[1];
  if (step.kind >= ASCEND_STEP_LOAD_IDS) {
    TableSteps(mover, lane, step, regions).Run(signals);
  } else if (step.kind == ASCEND_STEP_ROCE_PUT) {
    // Both stages have the same stride, so one transfer takes the rows and their padding.
    const uint32_t elems = (step.rows - 1) * dst.stride_elems + step.cols;
    Transfer(Roce::kPut, dst.address, src.address, elems * dst.elem_bytes, dst.rank);
  } else if (step.kind == ASCEND_STEP_NORM) {
    RowNorm(mover).Run(step, dst, src, regions[2]);
  } else if (step.kind == ASCEND_STEP_UNPACK) {
    if (step.sources == 2 || HasRows(regions[3].address)) Unpacker(mover, step, regions).Run();
  } else if (!SuitsSdma(lane, step, dst, src)) {
    mover.Run(step, regions);
  } else if (!PutBySdma(lane, step, dst, src)) {
    signals.GiveUpOnSdma(dst.rank);
  }
}

__aicore__ inline void RunVectorLane(OnChip& chip, Lane& lane) {
  Signals signals(lane);
  DataMover mover(chip, lane.args.rank);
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
        MoveData(step, lane, signals, mover);
    }
  }
}

}  // namespace shmem_ops

// All blocks start together, as each may wait for any other.
[[bisheng::core_ratio(1, 2)]] __schedmode__(1) __global__ __aicore__
    void shmem_ops_run_plan(shmem_ops::Arguments args) {
  using namespace shmem_ops;
  AscendC::SetSyncBaseAddr(args.flag_base);
  aclshmemx_instance_ctx_set(args.instance);
  OnChip chip;
  if (args.has_new_plans) FlushAllLines(args.program.lane_starts);
  if ASCEND_IS_AIC {
    Lane lane(args, AscendC::GetBlockIdx());
    RunCubeLane(chip, lane);
  }
  if ASCEND_IS_AIV {
    Lane lane(args, (1 + AscendC::GetSubBlockIdx()) * args.blocks + AscendC::GetBlockIdx() / 2);
    RunVectorLane(chip, lane);
  }
}

[[bisheng::core_ratio(1, 2)]] __global__ __aicore__ void shmem_ops_run_one_sided(
    shmem_ops::OneSidedArguments args) {
  aclshmemx_instance_ctx_set(args.op.instance);
  shmem_ops::OnChip chip;
  if ASCEND_IS_AIV {
    shmem_ops::RunOneSided(chip, args);
  }
}

namespace shmem_ops {

#ifdef SHMEM_OPS_TWIN
void Launch(const Arguments& args, void* stream) {
  twin::Launch(args.blocks, stream, [args] { shmem_ops_run_plan(args); });
}

void Launch(const OneSidedArguments& args, void* stream) {
  twin::Launch(
      args.blocks, stream, [args] { shmem_ops_run_one_sided(args); }, twin::Races::kUntracked);
}

bool LaunchIsSynchronous() { return twin::IsSynchronous(); }
uint64_t HostAddress(uint64_t address) { return uint64_t(twin::HostAddress(address, 1)); }
#else
// clang-format off: it would split the closing chevrons, which are one token.
void Launch(const Arguments& args, void* stream) {
  shmem_ops_run_plan<<<args.blocks, nullptr, stream>>>(args);
}

void Launch(const OneSidedArguments& args, void* stream) {
  shmem_ops_run_one_sided<<<args.blocks, nullptr, stream>>>(args);
}
// clang-format on

bool LaunchIsSynchronous() { return false; }
uint64_t HostAddress(uint64_t) { return 0; }
#endif

}  // namespace shmem_ops
