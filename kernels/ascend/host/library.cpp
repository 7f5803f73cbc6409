// The C interface: connects through SHMEM, keeps plans in device memory, and launches the kernel.

#include <algorithm>
#include <list>
#include <optional>
#include <tuple>
#include <vector>

#include "launch.h"
#include "vendor.h"

using namespace shmem_ops;

namespace {

constexpr uint64_t kCyclesPerUs = 50, kHeapGranuleBytes = 2 << 20, kBankAlignBytes = 512;

uint64_t AlignUp(uint64_t size, uint64_t granule) {
  return (size + granule - 1) / granule * granule;
}

// Where the parts of a heap are if it starts at `base`.
HeapMap MapHeap(uint64_t base, const AscendConfig& config) {
  const uint64_t lanes_bytes = config.blocks * kLanesPerBlock * kLineBytes;
  HeapMap map;
  map.calls = base;
  map.counters = map.calls + lanes_bytes;
  map.reports = map.counters + lanes_bytes;
  map.absent_flags = map.reports + lanes_bytes;
  map.inboxes = map.absent_flags + config.ranks * kLineBytes;
  const uint64_t boxes_bytes = config.ranks * kBanks * kInboxLines * kLineBytes;
  map.outboxes = map.inboxes + boxes_bytes;
  map.fetch_buffers = map.outboxes + boxes_bytes;
  const uint64_t end = map.fetch_buffers + config.ranks * kLineBytes;
  map.banks = base + AlignUp(end - base, kBankAlignBytes);
  map.bank_bytes = AlignUp(config.bank_bytes, kBankAlignBytes);
  return map;
}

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

}  // namespace

struct AscendProgram {
  DeviceMemory memory;
  ProgramMap map;
  bool in_graph = false;
};

struct AscendContext {
  explicit AscendContext(const AscendConfig& given) : config(given) {
    void *memory = nullptr, *event = nullptr;
    CHECK_ACL(aclrtMallocHost(&memory, ReportsBytes()));
    reports.reset(memory);
    memset(memory, 0, ReportsBytes());
    CHECK_ACL(aclrtCreateEventExWithFlag(&event, ACL_EVENT_SYNC));
    stream_switch.reset(event);
    void* flag_base = nullptr;
    CHECK_ACL(aclrtGetHardwareSyncAddr(&flag_base));
    arguments.flag_base = reinterpret_cast<uint64_t>(flag_base);
    arguments.instance = config.instance;
    arguments.distant_ranks = config.distant_ranks;
    arguments.rank = config.rank;
    arguments.ranks = config.ranks;
    arguments.blocks = config.blocks;
  }

  void Connect() {
    const HeapMap sizes = MapHeap(0, config);
    const uint64_t heap_bytes = sizes.banks + kBanks * sizes.bank_bytes;
    memcpy(&id, config.id.bytes, sizeof(id));
    aclshmemx_init_attr_t attributes;
    CHECK_SHMEM(aclshmemx_set_attr_uniqueid_args(
        config.rank, config.ranks, AlignUp(heap_bytes, kHeapGranuleBytes), &id, &attributes));
    attributes.instance_id = config.instance;
    auto& options = attributes.option_attr;
    if (config.distant_ranks != 0) options.data_op_engine_type = ACLSHMEM_DATA_OP_ROCE;
    options.control_operation_timeout =
        std::min<uint64_t>(config.timeout_s, options.control_operation_timeout);
    CHECK_SHMEM(aclshmemx_set_conf_store_tls(false, nullptr, 0));
    const InstanceScope scope;
    CHECK_SHMEM(aclshmemx_init_attr(ACLSHMEMX_INIT_WITH_UNIQUEID, &attributes));

    // It returns once every rank has zeroed its heap, so no call header can be wiped out.
    void* heap = aclshmem_calloc(1, heap_bytes);
    if (!heap) throw std::runtime_error("aclshmem_calloc found no room for the workspace");
    arguments.heap = MapHeap(reinterpret_cast<uint64_t>(heap), config);
  }

  void Run(AscendProgram& program, const AscendCall& call, aclrtStream stream) {
    const bool capturing = IsCapturing(stream);
    // Calls share the heap, so they must run in order even across streams.
    if (last_stream && *last_stream != stream && !capturing) {
      CHECK_ACL(aclrtRecordEvent(stream_switch.get(), *last_stream));
      CHECK_ACL(aclrtStreamWaitEvent(stream, stream_switch.get()));
    }
    last_stream = stream;
    program.in_graph |= capturing;
    arguments.call = call;
    arguments.timeout_cycles = std::min(call.timeout_us, UINT64_MAX / kCyclesPerUs) * kCyclesPerUs;
    arguments.program = program.map;
    // A launch returns nothing, so its status is the thread's last error. Clear an older one.
    std::ignore = aclrtGetLastError(ACL_RT_THREAD_LEVEL);
    Launch(arguments, stream);
    CheckAcl(aclrtGetLastError(ACL_RT_THREAD_LEVEL), "the kernel's launch");
    const auto* on_device = reinterpret_cast<const void*>(arguments.heap.reports);
    CHECK_ACL(aclrtMemcpyAsync(reports.get(), ReportsBytes(), on_device, ReportsBytes(),
                               ACL_MEMCPY_DEVICE_TO_HOST, stream));
  }

  // Waits for the calls so far. That cannot be done while a graph is being captured.
  bool Drain() const {
    if (!last_stream) return true;
    if (IsCapturing(*last_stream)) return false;
    CHECK_ACL(aclrtSynchronizeStream(*last_stream));
    return true;
  }

  // The most informative report of the latest failure that has not been returned yet.
  AscendReport LatestReport() const {
    const auto weight = [&](const AscendReport& report) {
      return std::pair(int32_t(report.call - reported_call), report.cause);
    };
    AscendReport best{}, report{};
    best.call = reported_call;
    for (uint64_t offset = 0; offset < ReportsBytes(); offset += kLineBytes) {
      memcpy(&report, static_cast<const char*>(reports.get()) + offset, sizeof(report));
      const bool is_new = report.cause != ASCEND_CAUSE_NONE && report.call != reported_call;
      if (is_new && weight(report) > weight(best)) best = report;
    }
    return best;
  }

  uint64_t ReportsBytes() const { return config.blocks * kLanesPerBlock * kLineBytes; }

  const AscendConfig config;
  // SHMEM keeps a pointer to it.
  aclshmemx_uniqueid_t id{};
  Arguments arguments{};
  std::list<AscendProgram> programs;
  // A copy of the lanes' reports, which the stream refreshes after each call.
  PinnedMemory reports;
  uint32_t reported_call = 0;
  StreamEvent stream_switch;
  std::optional<aclrtStream> last_stream;
};

const char* shmem_ops_describe(int32_t device, AscendDevice* description) {
  return CatchErrors([&] {
    const DeviceScope scope(device);
    int64_t cubes = 0;
    CHECK_ACL(aclrtGetDeviceInfo(device, ACL_DEV_ATTR_CUBE_CORE_NUM, &cubes));
    description->blocks = cubes;
    int64_t pod = 0;
    const bool knows = aclrtGetDeviceInfo(device, ACL_DEV_ATTR_SUPER_POD_ID, &pod) == ACL_SUCCESS;
    description->pod = knows ? uint32_t(pod) : ASCEND_NO_POD;
    const char* soc = aclrtGetSocName();
    if (!soc) throw std::runtime_error("aclrtGetSocName does not know the device");
    snprintf(description->soc, sizeof(description->soc), "%s", soc);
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
  return CatchErrors([&] {
    const DeviceScope scope(config->device);
    auto made = std::make_unique<AscendContext>(*config);
    made->Connect();
    *context = made.release();
  });
}

const char* shmem_ops_upload(AscendContext* context, const AscendPlan* plan,
                             AscendProgram** program) {
  return CatchErrors([&] {
    std::vector<char> image;
    const auto append = [&](const auto* array, uint64_t count) {
      const uint64_t offset = image.size(), size_bytes = count * sizeof(*array);
      image.resize(AlignUp(offset + size_bytes, kLineBytes));
      std::copy_n(reinterpret_cast<const char*>(array), size_bytes, image.data() + offset);
      return offset;
    };
    const uint32_t lanes = context->config.blocks * kLanesPerBlock;
    const ProgramMap offsets{
        append(plan->lane_starts, lanes + 1), append(plan->owner_lanes, context->config.ranks),
        append(plan->steps, plan->lane_starts[lanes]), append(plan->regions, plan->region_count)};

    const DeviceScope scope(context->config.device);
    const RelaxedCapture relaxed;
    void* data = nullptr;
    CHECK_ACL(aclrtMalloc(&data, image.size(), ACL_MEM_MALLOC_HUGE_FIRST));
    DeviceMemory memory(data);
    CHECK_ACL(
        aclrtMemcpy(data, image.size(), image.data(), image.size(), ACL_MEMCPY_HOST_TO_DEVICE));
    const auto base = reinterpret_cast<uint64_t>(data);
    const ProgramMap map{base + offsets.lane_starts, base + offsets.owner_lanes,
                         base + offsets.steps, base + offsets.regions};
    *program = &context->programs.emplace_back(AscendProgram{std::move(memory), map});
  });
}

const char* shmem_ops_discard(AscendContext* context, AscendProgram* program) {
  return CatchErrors([&] {
    const DeviceScope scope(context->config.device);
    if (program->in_graph || !context->Drain()) return;
    context->programs.remove_if([&](const AscendProgram& other) { return &other == program; });
  });
}

int32_t shmem_ops_is_synchronous() { return LaunchIsSynchronous(); }

const char* shmem_ops_launch(AscendContext* context, AscendProgram* program, const AscendCall* call,
                             void* stream) {
  return CatchErrors([&] {
    const DeviceScope scope(context->config.device);
    context->Run(*program, *call, stream);
  });
}

const char* shmem_ops_status(AscendContext* context, int32_t wait, AscendReport* report) {
  return CatchErrors([&] {
    *report = {};
    // The stream may be halfway through its copy, so a first look is only a hint.
    if (!wait && context->LatestReport().cause == ASCEND_CAUSE_NONE) return;
    const DeviceScope scope(context->config.device);
    if (!context->Drain()) return;
    *report = context->LatestReport();
    context->reported_call = report->call;
  });
}

const char* shmem_ops_release(AscendContext* context, int32_t abandon) {
  return CatchErrors([&] {
    const DeviceScope scope(context->config.device);
    const std::unique_ptr<AscendContext> owner(context);
    // Graphs replay on streams that we have never seen.
    CHECK_ACL(aclrtSynchronizeDevice());
    if (abandon) return;
    const InstanceScope instance;
    CHECK_SHMEM(aclshmemx_finalize(context->config.instance));
  });
}
