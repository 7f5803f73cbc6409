// Events and barriers within a core, and flags between the cores of a block.

#include <algorithm>

#include "core.h"
#include "device.h"

namespace twin {
namespace {

Event& EventOf(Core& core, pipe_t from, pipe_t to, int32_t id) {
  Require(id >= 0 && id < kEventIds, "event id ", id, " is reserved");
  return core.events[from][to][id];
}

// What is complete once all of `pipe`'s instructions so gm_bytes are.
Ticks Drained(const Core& core, pipe_t pipe) {
  Ticks ticks = core.known[pipe];
  ticks[pipe] = core.issued[pipe];
  return ticks;
}

// The cores that a cross-core flag joins this one to: both AIVs, or the AIC.
std::vector<Core*> Partners(const Core& core, uint16_t id) {
  Require(core.has_flag_base, "a cross-core flag is used before SetSyncBaseAddr");
  Require(id < kCrossFlagIds, "cross-core flag id ", id, " is reserved");
  Core* const* block = &core.run->cores[core.index / kCoresPerBlock * kCoresPerBlock];
  return core.IsCube() ? std::vector{block[1], block[2]} : std::vector{block[0]};
}

}  // namespace

void SetEvent(pipe_t from, pipe_t to, int32_t id, Site site) {
  if (Core::Current().Skips(site)) return;
  Instruction set(from, "SetFlag");
  Core& core = set.core;
  Event& event = EventOf(core, from, to, id);
  // The pipes are apart, so the wait between two sets may itself come too late.
  Require(!event.carried && core.known[from][to] >= event.cleared, "event ", NameOf(from), "_",
          NameOf(to), " ", id, " is set twice with no wait sure to come between");
  set.Queue();
  event.carried = Drained(core, from);
  event.set_cycle = core.timeline.Drained(from);
}

void WaitEvent(pipe_t from, pipe_t to, int32_t id, Site site) {
  Core& core = Core::Current();
  if (core.Skips(site)) return;
  Event& event = EventOf(core, from, to, id);
  Require(event.carried.has_value(), "deadlock: nothing has set event ", NameOf(from), "_",
          NameOf(to), " ", id);
  Join(core.known[to], *event.carried);
  event.carried.reset();
  if (to == PIPE_S) {
    core.Await("an event",
               [&core, from] { return core.retired[from] >= core.known[PIPE_S][from]; });
  } else {
    Instruction(to, "WaitFlag").Queue();
    event.cleared = core.issued[to];
  }
  core.timeline.Delay(to, event.set_cycle);
}

void Barrier(pipe_t pipe, Site site) {
  Core& core = Core::Current();
  if (core.Skips(site)) return;
  core.known[pipe] = Drained(core, pipe);
  core.timeline.Delay(pipe, core.timeline.Drained(pipe));
}

void SetFlagBase(uint64_t address, Site site) {
  Core& core = Core::Current();
  core.has_flag_base = address == kFlagBase && !core.Skips(site);
}

void SetCrossFlag(int mode, pipe_t pipe, uint16_t id, Site site) {
  if (Core::Current().Skips(site)) return;
  Instruction set(pipe, "CrossCoreSetFlag");
  set.Limit("the mode", mode, 2, 2);
  Core& core = set.core;
  const auto flag_set = std::make_shared<FlagSet>(FlagSet{
      core.ClockWith(Drained(core, pipe)),
      std::max(core.timeline.Drained(pipe), core.timeline.ready[PIPE_S]) + timing::kLatencyCycles});
  for (Core* partner : Partners(core, id)) {
    auto& sets = partner->flag_sets[id][core.index % kCoresPerBlock];
    Require(sets.size() < kCrossFlagLimit, "cross-core flag ", id, " is set past its count of ",
            kCrossFlagLimit);
    sets.push_back(flag_set);
  }
  set.Queue([flag_set] { flag_set->landed = true; });
}

void WaitCrossFlag(uint16_t id, Site site) {
  Core& core = Core::Current();
  if (core.Skips(site)) return;
  for (const Core* partner : Partners(core, id)) {
    auto& sets = core.flag_sets[id][partner->index % kCoresPerBlock];
    core.Await("a cross-core flag", [&sets] { return !sets.empty() && sets.front()->landed; });
    const Clock& carried = sets.front()->carried;
    if (!carried.empty()) Join(core.others, carried.data());
    core.timeline.Delay(PIPE_S, sets.front()->cycle);
    sets.pop_front();
  }
}

}  // namespace twin
