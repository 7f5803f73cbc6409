// ACL and SHMEM resources that release themselves, and statuses that throw.
#pragma once

#include <cstdio>
#include <cstring>
#include <memory>
#include <stdexcept>
#include <string>
#include <tuple>

#include "acl/acl.h"
#include "shmem.h"

namespace shmem_ops {

inline uint64_t AlignUp(uint64_t size, uint64_t granule) {
  return (size + granule - 1) / granule * granule;
}

inline std::string Failure(const char* call, int status) {
  return std::string(call, strcspn(call, "(")) + " failed with status " + std::to_string(status);
}

inline void CheckAcl(aclError status, const char* call) {
  if (status == ACL_SUCCESS) return;
  const char* detail = aclGetRecentErrMsg();
  throw std::runtime_error(Failure(call, status) + (detail ? ": " + std::string(detail) : ""));
}

inline void CheckShmem(int status, const char* call) {
  if (status == ACLSHMEM_SUCCESS) return;
  throw std::runtime_error(Failure(call, status) + " (SHMEM_LOG_TO_STDOUT=1 shows why)");
}

#define CHECK_ACL(call) shmem_ops::CheckAcl(call, #call)
#define CHECK_SHMEM(call) shmem_ops::CheckShmem(call, #call)

// For destructors, which cannot throw.
inline void WarnUnlessOk(int status, const char* what) {
  if (status != 0) fprintf(stderr, "shmem-ops: could not %s: status %d\n", what, status);
}

template <aclError (*kFree)(void*)>
struct Freer {
  void operator()(void* resource) const { WarnUnlessOk(kFree(resource), "free an ACL resource"); }
};

using DeviceMemory = std::unique_ptr<void, Freer<aclrtFree>>;
using StreamEvent = std::unique_ptr<void, Freer<aclrtDestroyEvent>>;

inline StreamEvent MakeEvent(uint32_t flags) {
  aclrtEvent event = nullptr;
  CHECK_ACL(aclrtCreateEventExWithFlag(&event, flags));
  return StreamEvent(event);
}

inline bool HasEnded(const StreamEvent& event) {
  aclrtEventRecordedStatus status = ACL_EVENT_RECORDED_STATUS_NOT_READY;
  CHECK_ACL(aclrtQueryEventStatus(event.get(), &status));
  return status == ACL_EVENT_RECORDED_STATUS_COMPLETE;
}

// Makes a device the thread's current one for a while.
class DeviceScope {
 public:
  explicit DeviceScope(int32_t device) : device_(device) {
    // It fails on a thread that has no device yet.
    const bool had_one = aclrtGetDevice(&before_) == ACL_SUCCESS;
    if (!had_one || before_ != device) CHECK_ACL(aclrtSetDevice(device));
    if (!had_one) before_ = device;
  }
  DeviceScope(const DeviceScope&) = delete;
  ~DeviceScope() {
    if (before_ != device_) WarnUnlessOk(aclrtSetDevice(before_), "restore the current device");
  }

 private:
  int32_t device_, before_ = 0;
};

// Restores SHMEM's current instance, which is the whole process's and may be torch_npu's.
class InstanceScope {
 public:
  InstanceScope() {
    const aclshmem_instance_ctx* context = aclshmemx_instance_ctx_get();
    before_ = context ? context->id : 0;
  }
  InstanceScope(const InstanceScope&) = delete;
  ~InstanceScope() {
    WarnUnlessOk(aclshmemx_instance_ctx_set(before_), "restore SHMEM's instance");
  }

 private:
  uint64_t before_;
};

// Lets this thread allocate and copy at once, even while a graph is being captured.
class RelaxedCapture {
 public:
  RelaxedCapture() { CHECK_ACL(aclmdlRICaptureThreadExchangeMode(&mode_)); }
  RelaxedCapture(const RelaxedCapture&) = delete;
  ~RelaxedCapture() {
    WarnUnlessOk(aclmdlRICaptureThreadExchangeMode(&mode_), "restore the capture mode");
  }

 private:
  aclmdlRICaptureMode mode_ = ACL_MODEL_RI_CAPTURE_MODE_RELAXED;
};

inline bool IsCapturing(aclrtStream stream) {
  aclmdlRICaptureStatus status = ACL_MODEL_RI_CAPTURE_STATUS_NONE;
  aclmdlRI graph = nullptr;
  CHECK_ACL(aclmdlRICaptureGetInfo(stream, &status, &graph));
  return status != ACL_MODEL_RI_CAPTURE_STATUS_NONE;
}

}  // namespace shmem_ops
