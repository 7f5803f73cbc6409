// The C interface, which shmem_ops_ascend.h documents.

#include "context.h"

using namespace shmem_ops;

namespace {

template <class Body>
const char* CatchErrors(Body body) {
  thread_local std::string message;
  try {
    body();
    return nullptr;
  } catch (const std::exception& error) {
    message = error.what();
    return message.c_str();
  }
}

template <class Body>
const char* OnDevice(int32_t device, Body body) {
  return CatchErrors([&] {
    const DeviceScope scope(device);
    body();
  });
}

}  // namespace

struct AscendSegment : SymmetricHeap {
  using SymmetricHeap::SymmetricHeap;
};

const char* shmem_ops_describe(int32_t device, AscendDevice* description) {
  return OnDevice(device, [&] {
    int64_t cubes = 0;
    CHECK_ACL(aclrtGetDeviceInfo(device, ACL_DEV_ATTR_CUBE_CORE_NUM, &cubes));
    description->blocks = cubes;
    int64_t pod = 0;
    const bool knows = aclrtGetDeviceInfo(device, ACL_DEV_ATTR_SUPER_POD_ID, &pod) == ACL_SUCCESS;
    description->pod = knows ? uint32_t(pod) : ASCEND_NO_POD;
    CHECK_ACL(aclrtGetLogicDevIdByUserDevId(device, &description->card));
    const char* soc = aclrtGetSocName();
    if (!soc) throw std::runtime_error("aclrtGetSocName does not know the device");
    snprintf(description->soc, sizeof(description->soc), "%s", soc);
  });
}

const char* shmem_ops_allow_waits(int32_t device, uint64_t wanted_us, uint64_t* allowed_us) {
  return OnDevice(device, [&] {
    RequestKernelBudget(wanted_us);
    *allowed_us = KernelBudgetUs();
  });
}

const char* shmem_ops_unique_id(AscendUniqueId* id) {
  return CatchErrors([&] {
    aclshmemx_uniqueid_t made{};
    static_assert(sizeof(made) <= sizeof(*id));
    CHECK_SHMEM(aclshmemx_get_uniqueid(&made));
    memcpy(id->bytes, &made, sizeof(made));
  });
}

const char* shmem_ops_connect(const AscendConfig* config, AscendContext** context) {
  return OnDevice(config->device, [&] { *context = new AscendContext(*config); });
}

const char* shmem_ops_upload(AscendContext* context, const AscendPlan* plan,
                             AscendProgram** program) {
  return OnDevice(context->config.device, [&] { *program = &context->Upload(*plan); });
}

const char* shmem_ops_discard(AscendContext* context, AscendProgram* program) {
  return OnDevice(context->config.device,
                  [&] { context->programs.Discard(*program, context->order); });
}

int32_t shmem_ops_is_synchronous() { return LaunchIsSynchronous(); }

const char* shmem_ops_launch(AscendContext* context, AscendProgram* program, const AscendCall* call,
                             AscendStream stream) {
  return OnDevice(context->config.device, [&] { context->Run(*program, *call, stream); });
}

const char* shmem_ops_captures(int32_t device, uint64_t* count) {
  return OnDevice(device, [&] {
    StreamOrder& order = StreamOrder::Of(device);
    order.queue.AwaitSubmitted();
    *count = order.captures;
  });
}

const char* shmem_ops_before_replay(int32_t device, void* stream) {
  return OnDevice(device, [&] {
    StreamOrder& order = StreamOrder::Of(device);
    order.queue.Submit({stream, nullptr},
                       [&] { order.Append(stream, [&](bool) { ++order.replays; }); });
  });
}

const char* shmem_ops_status(AscendContext* context, int32_t wait, AscendStatus* status) {
  return OnDevice(context->config.device, [&] { *status = context->Status(wait); });
}

const char* shmem_ops_release(AscendContext* context, int32_t abandon) {
  return OnDevice(context->config.device, [&] {
    context->order.queue.AwaitSubmitted();
    const std::unique_ptr<AscendContext> owner(context);
    // A graph may have been replayed on a stream that we have not been told of.
    CHECK_ACL(aclrtSynchronizeDevice());
    if (!abandon) context->heap.Finalize();
  });
}

const char* shmem_ops_allocate(const AscendConfig* config, AscendAllocation* allocation) {
  return OnDevice(config->device, [&] {
    allocation->segment = new AscendSegment(*config, config->bank_bytes);
    allocation->address = allocation->segment->Address();
    allocation->host_address = HostAddress(allocation->address);
  });
}

const char* shmem_ops_free(int32_t device, AscendSegment* segment) {
  return OnDevice(device, [&] { std::unique_ptr<AscendSegment>(segment)->Finalize(); });
}

const char* shmem_ops_one_sided(AscendContext* context, const AscendOneSided* op,
                                AscendStream stream) {
  return OnDevice(context->config.device, [&] { context->Run(*op, stream); });
}
