// The runtime stops any kernel that runs past one limit for the whole process, and that ends the
// process's use of the device. torch_npu sets it to 547 s, where HCCL waits 1836 s for a peer.
#pragma once

#include <algorithm>

#include "vendor.h"

namespace shmem_ops {

// How long a kernel may wait in all, and still end before the limit.
inline uint64_t KernelBudgetUs() {
  uint32_t limit_ms = 0;
  CHECK_ACL(aclrtGetOpExecuteTimeout(&limit_ms));
  const uint64_t limit_us = uint64_t{limit_ms == 0 ? UINT32_MAX : limit_ms} * 1000;
  return limit_us - limit_us / 16;
}

// Raises the limit if a wait that long needs it. The runtime may grant less, or refuse.
inline void RequestKernelBudget(uint64_t wait_us) {
  constexpr uint64_t kMostUs = uint64_t{UINT32_MAX} * 1000;
  if (KernelBudgetUs() >= wait_us) return;
  uint64_t granted_us = 0;
  const uint64_t limit_us = std::min(std::min(wait_us, kMostUs) / 8 * 9, kMostUs);
  std::ignore = aclrtSetOpExecuteTimeOutV2(limit_us, &granted_us);
}

}  // namespace shmem_ops
