// One core: a scalar unit that runs the kernel, and pipes that run its instructions later.
//
// Two things happen to an instruction. When it is issued, it is checked against what is *sure* to
// be complete by then, so a missing event is found whatever the timing. Its effect then waits in
// its pipe's queue until the scheduler picks it, in a seeded order.
#pragma once

#include <ucontext.h>

#include <array>
#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <random>
#include <set>

#include "fault.h"
#include "memory.h"
#include "timing.h"
#include "twin.h"

namespace twin {

constexpr int kEventIds = 6, kCrossFlagIds = 8, kCrossFlagLimit = 15;
constexpr uint64_t kBlockBytes = 32;

// A count of instructions for each of a core's pipes.
using Ticks = std::array<uint32_t, PIPE_ALL>;
void Join(Ticks& ticks, const Ticks& other);
const char* NameOf(pipe_t pipe);

struct Core;

// What the cores of one launch share.
struct KernelRun {
  uint64_t number;
  std::vector<Core*> cores;
  std::function<void()> kernel;
  std::mt19937 random;
  // The places, as `file:line`, whose synchronisation calls do nothing.
  std::vector<std::string> skipped;
  uint32_t mute_step;
  bool tracks_races, reaches_host;
  std::chrono::steady_clock::time_point start;
  int clock_speed;
  std::chrono::milliseconds op_timeout;
  std::string times_path;
  // How many cubes have work, and so share the memory's rate. It is 0 until the first load.
  uint64_t working_cubes = 0;
  // The cycle at which each line that a scalar unit has published reaches memory.
  std::map<uint64_t, uint64_t> line_cycles;
  // Where each of the cubes' loads so far has started.
  std::set<uint64_t> loaded;
  Heaps* heaps = nullptr;
  // The core that uses the queue pair to each rank.
  std::map<int, const Core*> queue_pairs;
  // How often the scheduler has slept because every core was polling.
  uint64_t sleeps = 0;
};

// An on-chip buffer, with the latest accesses to each of its blocks.
struct Buffer {
  struct History {
    Ticks reads;
    pipe_t writer;
    uint32_t write;
  };
  std::vector<uint8_t> bytes;
  std::vector<History> history;
};

struct Event {
  // If it is set: the instructions that are complete once a wait for it ends.
  std::optional<Ticks> carried;
  // The tick of its last wait, on the waiter's pipe.
  uint32_t cleared = 0;
  uint64_t set_cycle = 0;
};

// One set of a cross-core flag. It lands when the setter's pipe gets to it.
struct FlagSet {
  Clock carried;
  uint64_t cycle;
  bool landed = false;
};

// A core's modelled time, in cycles from the start of the launch.
struct Timeline {
  // When each pipe can start another instruction, and when its latest one that does work ends.
  uint64_t ready[PIPE_ALL]{}, work_ends[PIPE_ALL]{};
  // When the instructions in each pipe's queue start.
  std::deque<uint64_t> starts[PIPE_ALL];
  // With unit flags, the Mmad that fills L0C and the Fixpipe that empties it overlap.
  uint64_t filling_starts = 0, filling_ends = 0, emptying_ends = 0;
  uint64_t product_cycles = 0;

  void Delay(pipe_t pipe, uint64_t until) { ready[pipe] = std::max(ready[pipe], until); }
  uint64_t Drained(pipe_t pipe) const { return std::max(ready[pipe], work_ends[pipe]); }
};

struct CacheLine {
  std::array<uint8_t, kLineBytes> bytes;
  bool dirty;
};

struct Core {
  explicit Core(int index);

  // The core whose scalar unit is running on this thread, if any.
  static Core* Running();
  static Core& Current() { return *Running(); }

  void Start(KernelRun& launch);
  // Does one thing that can be done now, and says whether there was one.
  bool Advance();
  bool IsWaiting() const { return bool(condition_); }
  bool IsDone() const { return returned && retired == issued; }
  // Whether the scalar unit has seen the end of all the pipe's instructions.
  bool IsQuiet(pipe_t pipe) const { return known[PIPE_S][pipe] == issued[pipe]; }
  // Faults on state that the next kernel would trip over.
  void CheckClean() const;

  // Ends the scalar unit's run without unwinding it, as the kernel's destructors issue
  // instructions.
  [[noreturn]] void Stop(const std::string& fault);
  // Lets others run until `condition` holds.
  void Await(const char* what, std::function<bool()> condition);
  // Makes the scalar unit wait for all the pipe's instructions.
  void Drain(pipe_t pipe);

  bool IsCube() const { return index % kCoresPerBlock == 0; }
  bool Skips(Site site) const;
  CoreId Id() const { return {run->heaps ? run->heaps->rank : 0, index}; }
  std::string Where() const;
  // The vector clock over all ranks of an instruction that comes after `own` on this core.
  Clock ClockWith(const Ticks& own) const;

  const int index;
  KernelRun* run = nullptr;
  uint32_t step = 0;
  bool returned = true, has_flag_base = false, polling = false;
  const char* awaited = "";

  struct Pending {
    Ticks after;
    std::function<void()> effect;
  };
  std::deque<Pending> queues[PIPE_ALL];
  Ticks issued{}, retired{};
  // What is sure to be complete before each pipe's next instruction starts.
  Ticks known[PIPE_ALL]{};
  // The other cores' instructions that are complete before whatever the scalar unit issues next.
  Clock others;

  Buffer buffers[int(Space::kUnmodelled)];
  // How many bytes of L0C have their unit flags set, and so await a Fixpipe.
  uint64_t full_l0c_bytes = 0;
  // The tick of the last Fixpipe that cleared them.
  uint32_t unit_fixpipe = 0;
  Timeline timeline;
  Event events[PIPE_ALL][PIPE_ALL][kEventIds];
  // By flag, and by the setter's place in the block.
  std::deque<std::shared_ptr<FlagSet>> flag_sets[kCrossFlagIds][kCoresPerBlock];
  // It outlives a kernel, and never evicts.
  std::map<uint64_t, CacheLine> cache;
  // The address and value of the last scalar load, now and when the time was last asked.
  std::pair<uint64_t, uint64_t> last_load, last_poll;
  uint32_t wake_count = 0;
  int roce_peer = 0;

 private:
  static void Enter();
  void Resume();
  bool CanRetire(int pipe) const;

  std::function<bool()> condition_;
  std::optional<std::string> fault_;
  std::vector<char> stack_;
  ucontext_t context_, scheduler_;
};

// An instruction while it is issued: it declares what it touches, then queues its effect.
class Instruction {
 public:
  Instruction(pipe_t pipe, const char* name);

  uint8_t* Read(Local at, Space space, uint64_t size_bytes, uint64_t align_bytes = kBlockBytes);
  uint8_t* Write(Local at, Space space, uint64_t size_bytes, uint64_t align_bytes = kBlockBytes);
  // `bytes` starts at 0, which is at `at`.
  uint8_t* Touch(Global at, Footprint bytes, bool stores);
  void Limit(const char* parameter, uint64_t value, uint64_t least, uint64_t most) const;

  // Makes it wait for what `pipe` has been issued, without that ordering anything else.
  void Follow(pipe_t pipe) { follows_[pipe] = core.issued[pipe]; }
  // Returns the cycle at which it starts.
  uint64_t Queue(std::function<void()> effect = nullptr, uint64_t cycles = 0);

  Core& core;

 private:
  uint8_t* Use(Local at, Space space, uint64_t size_bytes, uint64_t align_bytes, bool writes);

  const pipe_t pipe_;
  const char* const name_;
  const uint32_t tick_;
  Ticks follows_{};
};

// The bytes of `at`, on whichever rank it names.
Backing ResolveGlobal(Core& core, Global at, uint64_t size_bytes);

}  // namespace twin
