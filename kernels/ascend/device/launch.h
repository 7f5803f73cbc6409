// What the host tells the kernel.
#pragma once

#include "shmem_ops_ascend.h"

namespace shmem_ops {

// Scalar caches are not coherent, so every control word has a line of this size to itself.
constexpr uint64_t kLineBytes = 64;
// The rate of GetSystemCycle.
constexpr uint64_t kCyclesPerUs = 50;
constexpr uint32_t kLanesPerBlock = 3, kBanks = 2;
// The call header, then the signals.
constexpr uint32_t kInboxLines = 1 + ASCEND_SIGNALS_PER_PEER;

// Device addresses within this rank's heap.
struct HeapMap {
  // A line for each lane: how many calls it has run, its progress, the word that follows its SDMA
  // puts, and why it last gave up.
  uint64_t calls, counters, sdma_receipts, reports;
  // The line after the reports, for an AscendWaitReport.
  uint64_t wait_report;
  // A line for each peer: 0, or if it has missed a call, 1 plus that report's cut_short_after_ms.
  uint64_t absent_flags;
  // An inbox for each bank and peer.
  uint64_t inboxes;
  // RoCE moves only what is in the heap. So there is an outbox like each inbox, and a line for each
  // peer, that receives a fetched signal.
  uint64_t outboxes, fetch_buffers;
  uint64_t banks, bank_bytes;
};

// Device addresses of the arrays of an AscendPlan.
struct ProgramMap {
  uint64_t lane_starts, owner_lanes, steps, regions;
};

// Nothing here counts calls, so that a graph can replay a launch.
struct Arguments {
  AscendCall call;
  ProgramMap program;
  HeapMap heap;
  uint64_t flag_base, instance, distant_ranks;
  // The longest wait, and the time from the kernel's start after which no wait may go on.
  uint64_t timeout_cycles, budget_cycles;
  uint32_t rank, ranks, blocks, uses_sdma;
  // Whether a plan may be where a core has read, and cached, something else.
  uint32_t has_new_plans;
};

struct OneSidedArguments {
  AscendOneSided op;
  uint64_t report, timeout_cycles;
  uint32_t rank, blocks;
};

void Launch(const Arguments& arguments, void* stream);
void Launch(const OneSidedArguments& arguments, void* stream);
bool LaunchIsSynchronous();
// Where the host can reach a device address, or 0.
uint64_t HostAddress(uint64_t address);

}  // namespace shmem_ops
