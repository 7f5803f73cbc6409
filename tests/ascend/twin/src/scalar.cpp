// The scalar unit: its registers, its clock, and its private write-back cache.

#include <cstring>

#include "core.h"

namespace twin {
namespace {

uint64_t LineOf(uint64_t address) {
  Require(address % sizeof(uint32_t) == 0, "a misaligned scalar access");
  return address / kLineBytes * kLineBytes;
}

CacheLine& Cached(Core& core, uint64_t address) {
  const auto [entry, missed] = core.cache.try_emplace(LineOf(address));
  if (missed) {
    const Backing memory = ResolveGlobal(core, {entry->first}, kLineBytes);
    uint8_t* bytes = entry->second.bytes.data();
    if (memory.heaps) {
      memory.heaps->ReadLine(memory.offset_bytes, bytes, core.others);
    } else {
      memcpy(bytes, memory.data, kLineBytes);
    }
  }
  return entry->second;
}

void WriteBack(Core& core, Global at, const uint8_t* line) {
  const Backing memory = ResolveGlobal(core, at, kLineBytes);
  Require(memory.heaps, "scalar stores are modelled only in the heap");
  const int pe = at.pe == Global::kHere ? memory.heaps->rank : at.pe;
  memory.heaps->WriteLine(pe, memory.offset_bytes, line, core.Id(), core.run->number,
                          core.ClockWith(core.known[PIPE_S]));
}

}  // namespace

bool OnCube() { return Core::Current().IsCube(); }
int64_t Block() { return Core::Current().index / kCoresPerBlock; }
int64_t SubBlock() { return OnCube() ? 0 : Core::Current().index % kCoresPerBlock - 1; }
void MarkStep(uint32_t step) { Core::Current().step = step; }
void OutOfRange(const char* what) { Fail(what, " is outside its range"); }

int64_t Cycles() {
  Core& core = Core::Current();
  KernelRun& run = *core.run;
  // A core that asks the time twice after the same load is polling, and may as well sleep.
  if (run.heaps && core.last_load == core.last_poll) {
    core.polling = true;
    core.Await("a signal", [&core, &run, sleeps = run.sleeps] {
      return run.heaps->WakeCount() != core.wake_count || run.sleeps != sleeps;
    });
    core.polling = false;
    core.wake_count = run.heaps->WakeCount();
  }
  core.last_poll = core.last_load;
  using Cycle = std::chrono::duration<int64_t, std::ratio<1, 50'000'000>>;
  const auto now = std::chrono::steady_clock::now().time_since_epoch();
  return std::chrono::duration_cast<Cycle>(now).count();
}

uint32_t ScalarLoad(uint64_t address) {
  Core& core = Core::Current();
  const bool hit = core.cache.count(LineOf(address)) > 0;
  const CacheLine& line = Cached(core, address);
  uint32_t value;
  memcpy(&value, &line.bytes[address % kLineBytes], sizeof(value));
  if (hit && !line.dirty) {
    const uint8_t* memory = Resolve(address, sizeof(value)).data;
    Require(memcmp(&value, memory, sizeof(value)) == 0, "it reads a stale scalar-cache line");
  }
  core.last_load = {address, value};
  return value;
}

void ScalarStore(uint64_t address, uint32_t value) {
  CacheLine& line = Cached(Core::Current(), address);
  memcpy(&line.bytes[address % kLineBytes], &value, sizeof(value));
  line.dirty = true;
}

void FlushCache(uint64_t address, bool whole, Site site) {
  Core& core = Core::Current();
  if (core.Skips(site)) return;
  const auto first = whole ? core.cache.begin() : core.cache.lower_bound(LineOf(address));
  const auto last = whole ? core.cache.end() : core.cache.upper_bound(LineOf(address));
  for (auto entry = first; entry != last; ++entry) {
    if (entry->second.dirty) WriteBack(core, {entry->first}, entry->second.bytes.data());
  }
  core.cache.erase(first, last);
}

void SetSignal(Global signal, uint32_t value, Site site) {
  Core& core = Core::Current();
  if (core.Skips(site) || core.step >= core.run->mute_step) return;
  const Global start{LineOf(signal.address), signal.pe};
  uint8_t line[kLineBytes];
  memcpy(line, ResolveGlobal(core, start, kLineBytes).data, kLineBytes);
  memcpy(line + signal.address % kLineBytes, &value, sizeof(value));
  WriteBack(core, start, line);
}

}  // namespace twin
