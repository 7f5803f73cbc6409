// SHMEM's SDMA engine. Each AIV has a queue, whose transfers run late and in order.

#include <cstring>

#include "core.h"
#include "device.h"

namespace twin {
namespace {

constexpr uint64_t kScratchBytes = 64, kQueues = 48;

// What both a post and a quiet do: they drain every pipe, and write to the engine through MTE3.
void RingDoorbell(Core& core, Doorbell doorbell) {
  Require(core.run->heaps && core.run->heaps->engines.sdma,
          "SHMEM was initialised without the SDMA engine");
  Instruction ring(PIPE_MTE3, "an SDMA call");
  // The vendor's call would silently do nothing.
  ring.Limit("the AIV's index", 2 * Block() + SubBlock(), 0, kQueues - 1);
  ring.Write(doorbell.scratch, Space::kUb, kScratchBytes);
  ring.Queue();
  SetEvent(PIPE_MTE3, PIPE_MTE2, doorbell.event, Site::Here());
  WaitEvent(PIPE_MTE3, PIPE_MTE2, doorbell.event, Site::Here());
  for (const pipe_t pipe : {PIPE_V, PIPE_MTE2, PIPE_MTE3}) core.Drain(pipe);
}

}  // namespace

void PostSdma(Global dst, Global src, uint64_t size_bytes, Doorbell doorbell) {
  Core& core = Core::Current();
  RingDoorbell(core, doorbell);
  Instruction transfer(PIPE_SDMA, "an SDMA transfer");
  // The call takes a queue entry for each MiB, and does not check that there is room.
  transfer.Limit("its size", size_bytes, 1, 256 << 20);
  const uint8_t* from = transfer.Touch(src, {0, size_bytes, size_bytes, 1}, false);
  uint8_t* to = transfer.Touch(dst, {0, size_bytes, size_bytes, 1}, true);
  const bool is_lost = Setting("TWIN_MUTE_SDMA", nullptr);
  transfer.Queue([=] {
    if (!is_lost) memcpy(to, from, size_bytes);
  });
  core.known[PIPE_SDMA][PIPE_SDMA] = core.issued[PIPE_SDMA];
}

// Like the vendor's, it returns without a word if a transfer is lost.
void QuietSdma(Doorbell doorbell, Site site) {
  Core& core = Core::Current();
  if (core.Skips(site)) return;
  RingDoorbell(core, doorbell);
  core.Drain(PIPE_SDMA);
}

}  // namespace twin
