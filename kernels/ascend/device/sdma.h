// An AIV's large puts within a server, through SHMEM's SDMA engine.
#pragma once

#include "lane.h"
#include "roce.h"
#include "shmem.h"

namespace shmem_ops {

// Whether the engine should carry this copy. It takes only contiguous bytes.
__aicore__ inline bool SuitsSdma(const Lane& lane, const AscendStep& step, const Matrix& dst,
                                 const Matrix& src) {
  // Below the least, posting costs more than an AIV's own copy. The most keeps within the queue.
  constexpr uint64_t kLeastBytes = 32 << 10, kMostBytes = 256 << 20;
  // On any other AIV, SHMEM's call silently does nothing.
  constexpr int64_t kQueues = 48;
  const uint64_t size_bytes = uint64_t{step.rows} * step.cols * dst.elem_bytes;
  const bool is_contiguous =
      step.rows == 1 || (dst.stride_elems == step.cols && src.stride_elems == step.cols);
  return lane.args.uses_sdma && step.kind == ASCEND_STEP_COPY && dst.rank != lane.args.rank &&
         src.rank == lane.args.rank && is_contiguous && size_bytes >= kLeastBytes &&
         size_bytes <= kMostBytes && AscendC::GetBlockIdx() < kQueues;
}

// Returns whether the bytes have arrived. SHMEM's wait for them gives up without a word, so a word
// of our own follows them through the queue.
__aicore__ inline bool PutBySdma(const Lane& lane, const AscendStep& step, const Matrix& dst,
                                 const Matrix& src) {
  // It is MTE3_MTE2, whose lower ids are DataMover's.
  constexpr uint32_t kEvent = 2;
  auto* scratch = reinterpret_cast<__ubuf__ uint8_t*>(kDoorbellScratch);
  const uint64_t receipt = lane.args.heap.sdma_receipts + lane.index * kLineBytes;
  Publish(receipt, ~lane.call);
  aclshmemx_sdma_put_nbi(dst.At(0, 0), src.At(0, 0), scratch, kDoorbellScratchBytes,
                         step.rows * step.cols * dst.elem_bytes, dst.rank, kEvent);
  aclshmemx_sdma_put_nbi(reinterpret_cast<__gm__ uint8_t*>(receipt),
                         reinterpret_cast<__gm__ uint8_t*>(lane.CallLine()), scratch,
                         kDoorbellScratchBytes, sizeof(lane.call), lane.args.rank, kEvent);
  aclshmemx_sdma_quiet(scratch, kDoorbellScratchBytes, kEvent);
  return ReadFresh(receipt) == lane.call;
}

}  // namespace shmem_ops
