// Puts, gets, signals and waits on users' symmetric memory. Each is a launch of its own, and is
// complete when that ends.
#pragma once

#include "mover.h"
#include "scalar.h"
#include "shmem.h"

namespace shmem_ops {

// Each AIV takes a share of the rows, or of the one row.
__aicore__ inline void CopyShare(OnChip& chip, const OneSidedArguments& args) {
  constexpr uint32_t kGranuleBytes = 512;
  const AscendOneSided& op = args.op;
  const uint32_t cores = 2 * args.blocks, core = AscendC::GetBlockIdx();
  const bool by_rows = op.rows > 1;
  const uint32_t whole = by_rows ? op.rows : op.row_bytes;
  const uint32_t share = RoundUp(CeilDiv(whole, cores), by_rows ? 1 : kGranuleBytes);
  const uint32_t first = core * share;
  if (first >= whole) return;
  AscendStep step{};
  step.kind = ASCEND_STEP_COPY;
  step.rows = by_rows ? Smaller(share, whole - first) : 1;
  step.cols = by_rows ? op.row_bytes : Smaller(share, whole - first);
  const uint64_t symmetric = op.address + first * (by_rows ? op.stride_bytes : 1);
  const uint64_t local = op.local_address + uint64_t{first} * (by_rows ? op.row_bytes : 1);
  const Matrix theirs{symmetric, op.stride_bytes, ASCEND_ELEM_OPAQUE, 1, op.pe, false, false};
  const Matrix ours{local, op.row_bytes, ASCEND_ELEM_OPAQUE, 1, args.rank, false, false};
  const bool puts = op.kind == ASCEND_ONE_SIDED_PUT;
  const Matrix regions[] = {puts ? theirs : ours, puts ? ours : theirs};
  DataMover(chip, args.rank).Run(step, regions);
}

// Not SHMEM's scalar store, which would also write back the neighbours in the word's cache line.
__aicore__ inline void SetWord(OnChip& chip, const AscendOneSided& op) {
  using Event = AscendC::HardEvent;
  const auto words = chip.ubBuf.GetBufferByByte<int32_t>(0);
  AscendC::Duplicate(words, int32_t(op.value >> 32), 2);
  AscendC::PipeBarrier<PIPE_V>();
  AscendC::Duplicate(words, int32_t(op.value), 1);
  AscendC::SetFlag<Event::V_MTE3>(0);
  AscendC::WaitFlag<Event::V_MTE3>(0);
  AscendC::GlobalTensor<uint8_t> word;
  word.SetGlobalBuffer(reinterpret_cast<__gm__ uint8_t*>(op.address));
  const non_contiguous_copy_param shape{1, op.row_bytes, op.row_bytes, op.row_bytes};
  aclshmemx_mte_put_nbi(word, words.ReinterpretCast<uint8_t>(), shape, op.pe, 0);
}

__aicore__ inline void AwaitWord(const OneSidedArguments& args) {
  const AscendOneSided& op = args.op;
  const int64_t start_cycles = AscendC::GetSystemCycle();
  int64_t seen;
  do {
    seen = op.row_bytes == sizeof(int64_t) ? int64_t(ReadFresh<uint64_t>(op.address))
                                           : int32_t(ReadFresh(op.address));
    if (op.accepts >> (seen < op.value ? 0 : seen == op.value ? 1 : 2) & 1) return;
  } while (uint64_t(AscendC::GetSystemCycle() - start_cycles) < args.timeout_cycles);
  const uint64_t earlier = ReadFresh<uint64_t>(args.report);
  Publish(args.report,
          AscendWaitReport{earlier + 1, seen, op.value, args.timeout_cycles / kCyclesPerUs});
}

__aicore__ inline void RunOneSided(OnChip& chip, const OneSidedArguments& args) {
  const AscendOneSided& op = args.op;
  if (op.kind == ASCEND_ONE_SIDED_PUT || op.kind == ASCEND_ONE_SIDED_GET)
    return CopyShare(chip, args);
  if (AscendC::GetBlockIdx() != 0) return;
  if (op.kind == ASCEND_ONE_SIDED_SET) return SetWord(chip, op);
  if (op.kind == ASCEND_ONE_SIDED_WAIT) return AwaitWord(args);
  auto* word = reinterpret_cast<__gm__ int32_t*>(op.address);
  aclshmemx_signal_op(word, int32_t(op.value), ACLSHMEM_SIGNAL_ADD, op.pe);
}

}  // namespace shmem_ops
