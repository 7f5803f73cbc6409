// SHMEM's RoCE engine. A transfer runs late, in no sure order with any other until a quiet.

#include "core.h"

namespace twin {
namespace {

constexpr uint64_t kScratchBytes = 128;

// What both a post and a quiet do: they take the queue pair, and write to the card through MTE3.
void RingDoorbell(Core& core, int pe, Doorbell doorbell) {
  Require(core.run->heaps && core.run->heaps->engines.roce,
          "SHMEM was initialised without the RoCE engine");
  // Stricter than the vendor, who lets cores take turns.
  const Core* user = core.run->queue_pairs.emplace(pe, &core).first->second;
  if (user != &core)
    Fail("two cores use the queue pair to rank ", pe, ": ", user->Id().Name(), " does too");
  Require(core.IsQuiet(PIPE_NIC) || core.roce_peer == pe,
          "transfers to two ranks at once are not modelled");
  core.roce_peer = pe;

  Instruction ring(PIPE_MTE3, "a RoCE call");
  ring.Write(doorbell.scratch, Space::kUb, kScratchBytes);
  ring.Queue();
  SetEvent(PIPE_MTE3, PIPE_S, doorbell.event, Site::Here());
  WaitEvent(PIPE_MTE3, PIPE_S, doorbell.event, Site::Here());
}

}  // namespace

void PostRoce(Global dst, Global src, uint64_t size_bytes, Doorbell doorbell) {
  Core& core = Core::Current();
  RingDoorbell(core, dst.pe == Global::kHere ? src.pe : dst.pe, doorbell);
  Instruction transfer(PIPE_NIC, "a RoCE transfer");
  transfer.Limit("its size", size_bytes, 1, uint64_t{1} << 30);
  const auto place = [&](Global end, bool stores) {
    const Backing backing = ResolveGlobal(core, end, size_bytes);
    transfer.Touch(end, {0, size_bytes, size_bytes, 1}, stores);
    return Heaps::Place{end.pe == Global::kHere ? backing.heaps->rank : end.pe,
                        backing.offset_bytes};
  };
  const Heaps::Place from = place(src, false), to = place(dst, true);
  const bool is_lost = core.step >= core.run->mute_step;
  transfer.Queue([=, &core] {
    if (!is_lost) core.run->heaps->Transfer(to, from, size_bytes, core.Id(), core.run->number);
  });
}

void QuietRoce(int pe, Doorbell doorbell, Site site) {
  Core& core = Core::Current();
  if (core.Skips(site)) return;
  RingDoorbell(core, pe, doorbell);
  core.Drain(PIPE_NIC);
}

}  // namespace twin
