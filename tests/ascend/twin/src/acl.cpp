// The ACL calls that the device library and the stand-in for torch_npu make, against the vendor's
// own declarations.

// Exported, so that a test can make the calls that torch_npu would.
#pragma GCC visibility push(default)
#include "acl/acl.h"
#pragma GCC visibility pop

#include <algorithm>
#include <cstring>
#include <utility>

#include "device.h"
#include "fault.h"
#include "memory.h"
#include "streams.h"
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
  Require(!IsAnyCapturing() || capture_mode == ACL_MODEL_RI_CAPTURE_MODE_RELAXED,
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
const char* aclrtGetSocName() { return SocName(); }

// A queued launch faults only once it runs, which the next synchronisation reports.
aclError aclrtGetLastError(aclrtLastErrLevel) {
  return IsSynchronous() && !IsAnyCapturing() ? aclrtSynchronizeDevice() : Status([] {});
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

aclError aclrtGetLogicDevIdByUserDevId(const int32_t device, int32_t* const card) {
  return Status([&] { *card = CardOf(device); });
}

aclError aclrtGetOpExecuteTimeout(uint32_t* const timeout_ms) {
  return Status([&] { *timeout_ms = op_timeout_ms; });
}

aclError aclrtSetOpExecuteTimeOutV2(uint64_t timeout_us, uint64_t* granted_us) {
  return Status([&] {
    const uint64_t most_ms = atoll(Setting("TWIN_MAX_OP_S", "4294967")) * 1000;
    op_timeout_ms = std::min(timeout_us / 1000, most_ms);
    *granted_us = op_timeout_ms * uint64_t{1000};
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

aclError aclrtMemcpy(void* dst, size_t room_bytes, const void* src, size_t size_bytes,
                     aclrtMemcpyKind kind) {
  return Status([&] {
    RequireUncaptured();
    Copy(dst, room_bytes, src, size_bytes, kind)();
  });
}

aclError aclrtLaunchHostFunc(aclrtStream stream, aclrtHostFunc function, void* argument) {
  return Status([&] { Submit(stream, [=] { function(argument); }); });
}

aclError aclrtCreateStream(aclrtStream* stream) {
  return Status([&] { *stream = new char; });
}

aclError aclrtSynchronizeDevice() {
  return Status([] { HostWait(RecordAll()); }, ACL_ERROR_RT_AICORE_EXCEPTION);
}

aclError aclrtSynchronizeStream(aclrtStream stream) {
  return Status(
      [&] {
        RequireUncaptured();
        HostWait(Record(stream));
      },
      ACL_ERROR_RT_AICORE_EXCEPTION);
}

aclError aclrtCreateEventExWithFlag(aclrtEvent* event, uint32_t) {
  return Status([&] { *event = new StreamClock; });
}

aclError aclrtDestroyEvent(aclrtEvent event) {
  return Status([&] { delete static_cast<StreamClock*>(event); });
}

aclError aclrtRecordEvent(aclrtEvent event, aclrtStream stream) {
  return Status([&] { *static_cast<StreamClock*>(event) = Record(stream); });
}

aclError aclrtStreamWaitEvent(aclrtStream stream, aclrtEvent event) {
  return Status([&] { StreamWait(stream, *static_cast<StreamClock*>(event)); });
}

aclError aclrtQueryEventStatus(aclrtEvent event, aclrtEventRecordedStatus* status) {
  return Status([&] {
    *status = HasEnded(*static_cast<StreamClock*>(event)) ? ACL_EVENT_RECORDED_STATUS_COMPLETE
                                                          : ACL_EVENT_RECORDED_STATUS_NOT_READY;
  });
}

aclError aclmdlRICaptureThreadExchangeMode(aclmdlRICaptureMode* mode) {
  return Status([&] { std::swap(*mode, capture_mode); });
}

aclError aclmdlRICaptureGetInfo(aclrtStream stream, aclmdlRICaptureStatus* status, aclmdlRI*) {
  return Status([&] {
    *status =
        IsCapturing(stream) ? ACL_MODEL_RI_CAPTURE_STATUS_ACTIVE : ACL_MODEL_RI_CAPTURE_STATUS_NONE;
  });
}

aclError aclmdlRICaptureBegin(aclrtStream stream, aclmdlRICaptureMode) {
  return Status([&] { BeginCapture(stream); });
}

aclError aclmdlRICaptureEnd(aclrtStream stream, aclmdlRI* graph) {
  return Status([&] { *graph = new std::vector<Task>(EndCapture(stream)); });
}

aclError aclmdlRIExecuteAsync(aclmdlRI graph, aclrtStream stream) {
  return Status([&] {
    for (const Task& task : *static_cast<std::vector<Task>*>(graph)) Submit(stream, task);
  });
}
