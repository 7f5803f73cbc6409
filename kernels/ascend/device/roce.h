// An AIV's transfers to and from another server, through SHMEM's RoCE engine.
//
// Both ends must be in the symmetric heap. A pair of ranks has one queue pair, which two cores must
// never use at once. So in each call one lane, the queue pair's owner, makes all such transfers.
#pragma once

#include "block_matmul.h"
#include "shmem.h"

namespace shmem_ops {

// Where SHMEM builds its doorbell writes for RoCE and SDMA, in UB.
constexpr uint64_t kDoorbellScratch = 190 << 10, kDoorbellScratchBytes = 128;
static_assert(kDoorbellScratch + kDoorbellScratchBytes <= Arch::UB_SIZE);

enum class Roce { kPut, kGet };

// The peer's end is named by the same place in our heap. Returns once the bytes have arrived, or
// the link has failed, after which nothing more arrives, so that no signal announces lost data.
__aicore__ inline void Transfer(Roce way, uint64_t dst, uint64_t src, uint32_t size_bytes,
                                uint32_t peer) {
  // It is MTE3_S, which nobody leaves set.
  constexpr uint32_t kEvent = 0;
  auto* scratch = reinterpret_cast<__ubuf__ uint8_t*>(kDoorbellScratch);
  auto* to = reinterpret_cast<__gm__ uint8_t*>(dst);
  auto* from = reinterpret_cast<__gm__ uint8_t*>(src);
  if (way == Roce::kPut) {
    aclshmemx_roce_put_nbi(to, from, scratch, size_bytes, peer, kEvent);
  } else {
    aclshmemx_roce_get_nbi(to, from, scratch, size_bytes, peer, kEvent);
  }
  aclshmemx_roce_quiet(peer, scratch, kEvent);
}

}  // namespace shmem_ops
