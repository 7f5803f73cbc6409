// The scalar unit: its registers, its clock, and its private write-back cache.

#include <cstring>

#include "core.h"

namespace twin {
namespace {

uint64_t LineOf(uint64_t address, uint64_t size_bytes = sizeof(uint32_t)) {
  Require(address % size_bytes == 0, "a misaligned scalar access");
  return address / kLineBytes * kLineBytes;
}

CacheLine& Cached(Core& core, uint64_t address) {
  const auto [entry, missed] = core.cache.try_emplace(LineOf(address));
  if (missed) {
    core.timeline.Delay(PIPE_S, core.run->line_cycles[entry->first]);
    core.timeline.ready[PIPE_S] += timing::kLatencyCycles;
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
  if (at.pe == Global::kHere) core.run->line_cycles[at.address] = core.timeline.ready[PIPE_S];
  // Races are tracked only in the heap.
  if (!core.run->tracks_races || !memory.heaps) return void(memcpy(memory.data, line, kLineBytes));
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
  const auto elapsed = (std::chrono::steady_clock::now() - run.start) * run.clock_speed;
  Require(elapsed < run.op_timeout, "the runtime stops a kernel after ",
          run.op_timeout.count() / 1000, " s");
  return std::chrono::duration_cast<Cycle>(run.start.time_since_epoch() + elapsed).count();
}

uint64_t ScalarLoad(uint64_t address, uint64_t size_bytes) {
  Core& core = Core::Current();
  const bool hit = core.cache.count(LineOf(address, size_bytes)) > 0;
  const CacheLine& line = Cached(core, address);
  core.timeline.ready[PIPE_S] += timing::kCachedLoadCycles;
  uint64_t value = 0;
  memcpy(&value, &line.bytes[address % kLineBytes], size_bytes);
  if (hit && !line.dirty) {
    const uint8_t* memory = Resolve(address, size_bytes).data;
    Require(memcmp(&value, memory, size_bytes) == 0, "it reads a stale scalar-cache line");
  }
  core.last_load = {address, value};
  return value;
}

void ScalarStore(uint64_t address, uint64_t size_bytes, uint64_t value) {
  CacheLine& line = Cached(Core::Current(), address);
  memcpy(&line.bytes[address - LineOf(address, size_bytes)], &value, size_bytes);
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

// An atomic store from the start of UB, between two drains of every pipe.
void AddToSignal(Global signal, uint32_t value, Site site) {
  Core& core = Core::Current();
  if (core.Skips(site) || core.step >= core.run->mute_step) return;
  for (const pipe_t pipe : {PIPE_V, PIPE_MTE2, PIPE_MTE3}) core.Drain(pipe);
  Instruction add(PIPE_MTE3, "an atomic add");
  add.Write({Space::kUb, 0}, Space::kUb, kBlockBytes);
  auto* word = reinterpret_cast<uint32_t*>(add.Touch(signal, {0, sizeof(value), 0, 1}, true));
  add.Queue([=] { __atomic_fetch_add(word, value, __ATOMIC_SEQ_CST); });
  core.Drain(PIPE_MTE3);
}

}  // namespace twin
