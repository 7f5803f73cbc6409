// The ACL calls that the device library makes, against the vendor's own declarations.

// Exported, so that a test can make the calls that torch_npu would.
#pragma GCC visibility push(default)
#include "acl/acl.h"
#pragma GCC visibility pop

#include <cstring>
#include <utility>

#include "device.h"
#include "fault.h"
#include "memory.h"
#include "twin.h"

using namespace twin;

namespace {

thread_local std::string recent_error;
thread_local int32_t current_device = -1;
thread_local aclmdlRICaptureMode capture_mode = ACL_MODEL_RI_CAPTURE_MODE_GLOBAL;

template <class Body>
aclError Status(Body body, aclError failure = ACL_ERROR_RT_PARAM_INVALID) {
  try {
    Require(current_device >= 0, "the thread has no current device");
    body();
    return ACL_SUCCESS;
  } catch (const Fault& fault) {
    recent_error = std::string("twin: ") + fault.what();
    return failure;
  }
}

void RequireUncaptured() {
  Require(!IsCapturing() || capture_mode == ACL_MODEL_RI_CAPTURE_MODE_RELAXED,
          "this call would break the capture of a graph");
}

Task Copy(void* dst, size_t room_bytes, const void* src, size_t size_bytes, aclrtMemcpyKind kind) {
  Require(size_bytes <= room_bytes, "the destination is too small");
  const auto reach = [=](const void* address, bool on_device) {
    uint8_t* data = Resolve(reinterpret_cast<uint64_t>(address), size_bytes).data;
    Require((data != address) == on_device, "an address is not where the kind of copy says");
    return data;
  };
  return [=, to = reach(dst, kind == ACL_MEMCPY_HOST_TO_DEVICE),
          from = reach(src, kind == ACL_MEMCPY_DEVICE_TO_HOST)] { memcpy(to, from, size_bytes); };
}

}  // namespace

const char* aclGetRecentErrMsg() { return recent_error.c_str(); }
const char* aclrtGetSocName() { return Setting("TWIN_SOC", "Ascend910B4"); }

// A queued launch faults only once it runs, which the next synchronisation reports.
aclError aclrtGetLastError(aclrtLastErrLevel) {
  return IsSynchronous() && !IsCapturing() ? aclrtSynchronizeDevice() : Status([] {});
}

aclError aclrtSetDevice(int32_t device) {
  current_device = device;
  return Status([] {});
}

aclError aclrtGetDevice(int32_t* device) {
  return Status([&] { *device = current_device; });
}

aclError aclrtGetDeviceInfo(uint32_t, aclrtDevAttr attribute, int64_t* value) {
  return Status([&] {
    const bool is_pod = attribute == ACL_DEV_ATTR_SUPER_POD_ID;
    Require(is_pod || attribute == ACL_DEV_ATTR_CUBE_CORE_NUM, "that attribute is not modelled");
    *value = is_pod ? atoll(Setting("TWIN_POD", "4294967295")) : Blocks();
  });
}

aclError aclrtGetHardwareSyncAddr(void** address) {
  return Status([&] { *address = reinterpret_cast<void*>(kFlagBase); });
}

aclError aclrtMalloc(void** address, size_t size_bytes, aclrtMemMallocPolicy) {
  return Status([&] {
    RequireUncaptured();
    Require(size_bytes > 0, "an allocation cannot be empty");
    *address = reinterpret_cast<void*>(Allocate(size_bytes));
  });
}

aclError aclrtFree(void* address) {
  return Status([&] { Require(Free(reinterpret_cast<uint64_t>(address)), "no such allocation"); });
}

aclError aclrtMallocHost(void** address, size_t size_bytes) {
  return Status([&] { *address = malloc(size_bytes); });
}

aclError aclrtFreeHost(void* address) {
  return Status([&] { free(address); });
}

aclError aclrtMemcpy(void* dst, size_t room_bytes, const void* src, size_t size_bytes,
                     aclrtMemcpyKind kind) {
  return Status([&] {
    RequireUncaptured();
    Copy(dst, room_bytes, src, size_bytes, kind)();
  });
}

aclError aclrtMemcpyAsync(void* dst, size_t room_bytes, const void* src, size_t size_bytes,
                          aclrtMemcpyKind kind, aclrtStream) {
  return Status([&] { Submit(Copy(dst, room_bytes, src, size_bytes, kind)); });
}

aclError aclrtSynchronizeDevice() { return Status(Synchronize, ACL_ERROR_RT_AICORE_EXCEPTION); }
aclError aclrtSynchronizeStream(aclrtStream) { return aclrtSynchronizeDevice(); }

// All streams share one queue, so events have nothing to order.
aclError aclrtCreateEventExWithFlag(aclrtEvent* event, uint32_t) {
  return aclrtMallocHost(event, 1);
}
aclError aclrtDestroyEvent(aclrtEvent event) { return aclrtFreeHost(event); }
aclError aclrtRecordEvent(aclrtEvent, aclrtStream) { return Status(RequireUncaptured); }
aclError aclrtStreamWaitEvent(aclrtStream, aclrtEvent) { return Status(RequireUncaptured); }

aclError aclmdlRICaptureThreadExchangeMode(aclmdlRICaptureMode* mode) {
  return Status([&] { std::swap(*mode, capture_mode); });
}

aclError aclmdlRICaptureGetInfo(aclrtStream, aclmdlRICaptureStatus* status, aclmdlRI*) {
  return Status([&] {
    *status = IsCapturing() ? ACL_MODEL_RI_CAPTURE_STATUS_ACTIVE : ACL_MODEL_RI_CAPTURE_STATUS_NONE;
  });
}

// Tests make these three, where torch_npu would.
aclError aclmdlRICaptureBegin(aclrtStream, aclmdlRICaptureMode) { return Status(BeginCapture); }

aclError aclmdlRICaptureEnd(aclrtStream, aclmdlRI* graph) {
  return Status([&] { *graph = new std::vector<Task>(EndCapture()); });
}

aclError aclmdlRIExecuteAsync(aclmdlRI graph, aclrtStream) {
  return Status([&] {
    for (const Task& task : *static_cast<std::vector<Task>*>(graph)) Submit(task);
  });
}
