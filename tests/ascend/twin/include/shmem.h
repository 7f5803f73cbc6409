// The part of CANN SHMEM that the device library uses, as the twin models it.
#pragma once

#include <cstddef>

#include "kernel_operator.h"

enum { ACLSHMEM_SUCCESS = 0, ACLSHMEM_INVALID_PARAM = -1, ACLSHMEM_TIMEOUT_ERROR = -7 };
enum aclshmemx_bootstrap_t { ACLSHMEMX_INIT_WITH_UNIQUEID = 8 };
enum { ACLSHMEM_SIGNAL_SET, ACLSHMEM_SIGNAL_ADD };
enum data_op_engine_type_t {
  ACLSHMEM_DATA_OP_MTE = 1,
  ACLSHMEM_DATA_OP_SDMA = 2,
  ACLSHMEM_DATA_OP_ROCE = 4
};

struct aclshmemx_uniqueid_t {
  // The process that made the heaps' file, and its descriptor there.
  int32_t process, file;
};

struct aclshmemx_init_attr_t {
  int my_pe, n_pes;
  uint64_t local_mem_size;
  struct {
    data_op_engine_type_t data_op_engine_type = ACLSHMEM_DATA_OP_MTE;
  } option_attr;
  void* comm_args = nullptr;
  uint64_t instance_id = 0;
};

struct aclshmem_instance_ctx {
  uint64_t id;
};

int aclshmemx_get_uniqueid(aclshmemx_uniqueid_t* id);
int aclshmemx_set_attr_uniqueid_args(int pe, int pes, int64_t heap_bytes, aclshmemx_uniqueid_t* id,
                                     aclshmemx_init_attr_t* attributes);
int32_t aclshmemx_set_conf_store_tls(bool enable, const char* info, uint32_t info_bytes);
int aclshmemx_init_attr(aclshmemx_bootstrap_t bootstrap, aclshmemx_init_attr_t* attributes);
int aclshmemx_finalize(uint64_t instance);
aclshmem_instance_ctx* aclshmemx_instance_ctx_get();
// The host and the device each have one of this name.
int aclshmemx_instance_ctx_set(uint64_t instance);
void* aclshmem_calloc(size_t count, size_t size_bytes);

struct non_contiguous_copy_param {
  uint32_t repeat, length, src_ld, dst_ld;
};

inline void aclshmemx_mte_put_nbi(AscendC::GlobalTensor<uint8_t> dst,
                                  AscendC::LocalTensor<uint8_t> src,
                                  const non_contiguous_copy_param& p, int pe, uint32_t) {
  const twin::Rows rows{p.repeat, p.length, p.dst_ld - p.length, (p.src_ld - p.length) / 32};
  twin::CopyRows(src.at, {dst.address, pe}, rows, true);
}

inline void aclshmemx_mte_get_nbi(AscendC::LocalTensor<uint8_t> dst,
                                  AscendC::GlobalTensor<uint8_t> src,
                                  const non_contiguous_copy_param& p, int pe, uint32_t) {
  const twin::Rows rows{p.repeat, p.length, p.src_ld - p.length, (p.dst_ld - p.length) / 32};
  twin::CopyRows(dst.at, {src.address, pe}, rows, false);
}

// To set is a scalar store and a flush of its line, and does not wait for earlier puts.
inline void aclshmemx_signal_op(__gm__ int32_t* signal, int32_t value, int op, int pe,
                                twin::Site site = twin::Site::Here()) {
  const twin::Global at{reinterpret_cast<uint64_t>(signal), pe};
  op == ACLSHMEM_SIGNAL_SET ? twin::SetSignal(at, value, site) : twin::AddToSignal(at, value, site);
}

namespace twin {

// A pointer into UB is an offset.
inline Doorbell DoorbellAt(__ubuf__ uint8_t* scratch, uint32_t event) {
  return {{Space::kUb, reinterpret_cast<uint64_t>(scratch)}, event};
}

inline Global RoceEnd(__gm__ uint8_t* address, int pe = Global::kHere) {
  return {reinterpret_cast<uint64_t>(address), pe, true};
}

}  // namespace twin

inline void aclshmemx_roce_put_nbi(__gm__ uint8_t* dst, __gm__ uint8_t* src,
                                   __ubuf__ uint8_t* scratch, uint32_t count, int pe,
                                   uint32_t event) {
  twin::PostRoce(twin::RoceEnd(dst, pe), twin::RoceEnd(src), count,
                 twin::DoorbellAt(scratch, event));
}

inline void aclshmemx_roce_get_nbi(__gm__ uint8_t* dst, __gm__ uint8_t* src,
                                   __ubuf__ uint8_t* scratch, uint32_t count, int pe,
                                   uint32_t event) {
  twin::PostRoce(twin::RoceEnd(dst), twin::RoceEnd(src, pe), count,
                 twin::DoorbellAt(scratch, event));
}

inline void aclshmemx_roce_quiet(uint32_t pe, __ubuf__ uint8_t* scratch, uint32_t event,
                                 twin::Site site = twin::Site::Here()) {
  twin::QuietRoce(pe, twin::DoorbellAt(scratch, event), site);
}

inline void aclshmemx_sdma_put_nbi(__gm__ uint8_t* dst, __gm__ uint8_t* src,
                                   __ubuf__ uint8_t* scratch, uint32_t scratch_bytes,
                                   uint32_t count, int pe, uint32_t event) {
  if (scratch_bytes < 64) twin::OutOfRange("an SDMA call's scratch space");
  twin::PostSdma({reinterpret_cast<uint64_t>(dst), pe}, {reinterpret_cast<uint64_t>(src)}, count,
                 twin::DoorbellAt(scratch, event));
}

inline void aclshmemx_sdma_quiet(__ubuf__ uint8_t* scratch, uint32_t, uint32_t event,
                                 twin::Site site = twin::Site::Here()) {
  twin::QuietSdma(twin::DoorbellAt(scratch, event), site);
}
