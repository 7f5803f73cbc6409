// A SHMEM instance, and the one zeroed allocation that we make in it.
#pragma once

#include "shmem_ops_ascend.h"
#include "vendor.h"

namespace shmem_ops {

// Rows move fastest from addresses that are aligned to this.
constexpr uint64_t kHeapAlignBytes = 512;

class SymmetricHeap {
 public:
  // Returns once every rank has zeroed its heap, so that nothing that a peer writes is wiped out.
  SymmetricHeap(const AscendConfig& config, uint64_t size_bytes) : instance_(config.instance) {
    constexpr uint64_t kGranuleBytes = 2 << 20;
    // SHMEM aligns an allocation only to 16 bytes.
    const uint64_t padded_bytes = size_bytes + kHeapAlignBytes;
    memcpy(&id_, config.id.bytes, sizeof(id_));
    aclshmemx_init_attr_t attributes;
    CHECK_SHMEM(aclshmemx_set_attr_uniqueid_args(
        config.rank, config.ranks, AlignUp(padded_bytes, kGranuleBytes), &id_, &attributes));
    attributes.instance_id = instance_;
    const int engines = (config.distant_ranks != 0 ? ACLSHMEM_DATA_OP_ROCE : 0) |
                        (config.uses_sdma ? ACLSHMEM_DATA_OP_SDMA : 0);
    if (engines != 0) attributes.option_attr.data_op_engine_type = data_op_engine_type_t(engines);
    CHECK_SHMEM(aclshmemx_set_conf_store_tls(false, nullptr, 0));
    const InstanceScope scope;
    CHECK_SHMEM(aclshmemx_init_attr(ACLSHMEMX_INIT_WITH_UNIQUEID, &attributes));
    void* start = aclshmem_calloc(1, padded_bytes);
    if (!start) throw std::runtime_error("aclshmem_calloc found no room in the symmetric heap");
    address_ = AlignUp(reinterpret_cast<uint64_t>(start), kHeapAlignBytes);
  }
  SymmetricHeap(const SymmetricHeap&) = delete;

  uint64_t Address() const { return address_; }

  // Waits for the peers to do so too. Without it, the heap is leaked.
  void Finalize() const {
    const InstanceScope scope;
    CHECK_SHMEM(aclshmemx_finalize(instance_));
  }

 private:
  // SHMEM keeps a pointer to it.
  aclshmemx_uniqueid_t id_{};
  uint64_t instance_, address_;
};

}  // namespace shmem_ops
