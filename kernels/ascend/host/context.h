// One rank's part in a group: its heap and plans, its launches, and the reports of their failures.
#pragma once

#include <chrono>
#include <tuple>

#include "heap.h"
#include "launch.h"
#include "op_timeout.h"
#include "programs.h"

namespace shmem_ops {

// Where the parts of a heap are if it starts at `base`.
inline HeapMap MapHeap(uint64_t base, const AscendConfig& config) {
  const uint64_t lanes_bytes = config.blocks * kLanesPerBlock * kLineBytes;
  const uint64_t boxes_bytes = config.ranks * kBanks * kInboxLines * kLineBytes;
  HeapMap map;
  map.calls = base;
  map.counters = map.calls + lanes_bytes;
  map.sdma_receipts = map.counters + lanes_bytes;
  map.reports = map.sdma_receipts + lanes_bytes;
  map.wait_report = map.reports + lanes_bytes;
  map.absent_flags = map.wait_report + kLineBytes;
  map.inboxes = map.absent_flags + config.ranks * kLineBytes;
  map.outboxes = map.inboxes + boxes_bytes;
  map.fetch_buffers = map.outboxes + boxes_bytes;
  map.banks = AlignUp(map.fetch_buffers + config.ranks * kLineBytes, kHeapAlignBytes);
  map.bank_bytes = AlignUp(config.bank_bytes, kHeapAlignBytes);
  return map;
}

inline uint64_t HeapBytes(const AscendConfig& config) {
  const HeapMap map = MapHeap(0, config);
  return map.banks + kBanks * map.bank_bytes;
}

}  // namespace shmem_ops

struct AscendContext {
  explicit AscendContext(const AscendConfig& given)
      : config(given),
        order(shmem_ops::StreamOrder::Of(given.device)),
        heap(given, shmem_ops::HeapBytes(given)) {
    void* flag_base = nullptr;
    CHECK_ACL(aclrtGetHardwareSyncAddr(&flag_base));
    int64_t cubes = 0;
    CHECK_ACL(aclrtGetDeviceInfo(config.device, ACL_DEV_ATTR_CUBE_CORE_NUM, &cubes));
    uses_every_core_ = cubes == config.blocks;
    arguments_.heap = shmem_ops::MapHeap(heap.Address(), config);
    arguments_.flag_base = reinterpret_cast<uint64_t>(flag_base);
    arguments_.instance = config.instance;
    arguments_.distant_ranks = config.distant_ranks;
    arguments_.rank = config.rank;
    arguments_.ranks = config.ranks;
    arguments_.blocks = config.blocks;
    arguments_.uses_sdma = config.uses_sdma;
  }

  AscendProgram& Upload(const AscendPlan& plan) {
    ++uploads_;
    return programs.Upload(plan, config.blocks * shmem_ops::kLanesPerBlock, config.ranks);
  }

  void Run(AscendProgram& program, const AscendCall& call, AscendStream stream) {
    const uint64_t budget_us = shmem_ops::KernelBudgetUs();
    shmem_ops::Arguments arguments = arguments_;
    arguments.call = call;
    arguments.program = program.map;
    arguments.budget_cycles = budget_us * shmem_ops::kCyclesPerUs;
    arguments.timeout_cycles = std::min(call.timeout_us, budget_us) * shmem_ops::kCyclesPerUs;
    Submit(stream, [=, &program, uploads = uploads_](bool is_captured) mutable {
      arguments.has_new_plans = uploads != flushed_uploads_;
      CheckedLaunch(arguments, stream.handle);
      program.in_graph |= is_captured;
      if (!is_captured && uses_every_core_) flushed_uploads_ = uploads;
    });
  }

  void Run(const AscendOneSided& op, AscendStream stream) {
    constexpr uint64_t kBlockBytes = 256 << 10;
    const uint64_t wanted_blocks = 1 + uint64_t{op.rows} * op.row_bytes / kBlockBytes;
    const shmem_ops::OneSidedArguments arguments{
        op, arguments_.heap.wait_report,
        std::min(op.timeout_us, shmem_ops::KernelBudgetUs()) * shmem_ops::kCyclesPerUs, config.rank,
        uint32_t(std::min<uint64_t>(wanted_blocks, config.blocks))};
    Submit(stream, [=](bool) { CheckedLaunch(arguments, stream.handle); });
  }

  // The latest failures that have not been returned yet. Unless it is to `wait`, it reads the
  // reports only now and then, so that most calls cost no copy.
  AscendStatus Status(bool wait) {
    constexpr std::chrono::milliseconds kPeriod(5);
    const auto now = std::chrono::steady_clock::now();
    if (!wait && !shmem_ops::LaunchIsSynchronous()) {
      if (now < next_read_ && order.replays == replays_) return {};
      next_read_ = now + kPeriod;
      replays_ = order.replays;
      // A kernel may be halfway through its reports, so this is only a hint.
      const AscendStatus hint = ReadReports();
      if (hint.call.cause == ASCEND_CAUSE_NONE && hint.wait.number == 0) return {};
    }
    if (!order.Drain()) return {};
    const AscendStatus status = ReadReports();
    reported_call_ = status.call.call;
    reported_waits_ = std::max(reported_waits_, status.wait.number);
    return status;
  }

  const AscendConfig config;
  shmem_ops::StreamOrder& order;
  const shmem_ops::SymmetricHeap heap;
  shmem_ops::Programs programs;

 private:
  // `launch` may run later, on torch_npu's thread.
  void Submit(AscendStream stream, std::function<void(bool is_captured)> launch) {
    order.queue.Submit(stream, [this, stream, launch = std::move(launch)] {
      const shmem_ops::DeviceScope scope(config.device);
      order.Append(stream.handle, launch);
    });
  }

  // A launch returns nothing, so its status is the thread's last error. An older one is cleared.
  template <class Arguments>
  static void CheckedLaunch(const Arguments& arguments, aclrtStream stream) {
    std::ignore = aclrtGetLastError(ACL_RT_THREAD_LEVEL);
    shmem_ops::Launch(arguments, stream);
    shmem_ops::CheckAcl(aclrtGetLastError(ACL_RT_THREAD_LEVEL), "the kernel's launch");
  }

  // Of the lanes' reports, it takes the most informative one of the latest call. The copy waits
  // for no stream.
  AscendStatus ReadReports() const {
    const shmem_ops::HeapMap& map = arguments_.heap;
    const uint64_t lanes_bytes = map.wait_report - map.reports;
    std::vector<char> lines(lanes_bytes + shmem_ops::kLineBytes);
    const shmem_ops::RelaxedCapture relaxed;
    CHECK_ACL(aclrtMemcpy(lines.data(), lines.size(), reinterpret_cast<const void*>(map.reports),
                          lines.size(), ACL_MEMCPY_DEVICE_TO_HOST));
    const auto weight = [&](const AscendReport& report) {
      return std::pair(int32_t(report.call - reported_call_), report.cause);
    };
    AscendStatus status{};
    status.call.call = reported_call_;
    for (uint64_t offset = 0; offset < lanes_bytes; offset += shmem_ops::kLineBytes) {
      AscendReport report;
      memcpy(&report, &lines[offset], sizeof(report));
      const bool is_new = report.cause != ASCEND_CAUSE_NONE && report.call != reported_call_;
      if (is_new && weight(report) > weight(status.call)) status.call = report;
    }
    memcpy(&status.wait, &lines[lanes_bytes], sizeof(status.wait));
    if (status.wait.number == reported_waits_) status.wait = {};
    return status;
  }

  shmem_ops::Arguments arguments_{};
  // If not, the next launch may get cores whose caches the last one did not flush.
  bool uses_every_core_;
  // How many plans have been uploaded, and how many before the cores last flushed their caches.
  uint64_t uploads_ = 0, flushed_uploads_ = 0;
  uint32_t reported_call_ = 0;
  uint64_t reported_waits_ = 0, replays_ = 0;
  std::chrono::steady_clock::time_point next_read_;
};
