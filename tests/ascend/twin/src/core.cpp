#include "core.h"

#include <algorithm>
#include <cstring>

namespace twin {
namespace {

thread_local Core* running = nullptr;

constexpr uint64_t kStackBytes = 256 << 10;
constexpr const char* kSpaceNames[] = {"UB", "L1", "L0A", "L0B", "L0C"};
constexpr uint64_t kSpaceBytes[] = {192 << 10, 512 << 10, 64 << 10, 64 << 10, 128 << 10};

}  // namespace

void Join(Ticks& ticks, const Ticks& other) {
  for (int pipe = 0; pipe < PIPE_ALL; ++pipe) ticks[pipe] = std::max(ticks[pipe], other[pipe]);
}

const char* NameOf(pipe_t pipe) {
  return std::array{"S", "V", "M", "MTE1", "MTE2", "MTE3", "FIX", "NIC", "SDMA"}[pipe];
}

void Raise(const std::string& fault) {
  if (running) running->Stop(fault);
  throw Fault(fault);
}

Core::Core(int index) : index(index), stack_(kStackBytes) {
  for (int space = 0; space < int(Space::kUnmodelled); ++space) {
    if ((Space(space) == Space::kUb) == IsCube()) continue;
    // All ones is a NaN in every type.
    buffers[space].bytes.assign(kSpaceBytes[space], 0xFF);
    buffers[space].history.resize(kSpaceBytes[space] / kBlockBytes);
  }
}

Core* Core::Running() { return running; }

void Core::Start(KernelRun& launch) {
  run = &launch;
  step = 0;
  returned = has_flag_base = polling = false;
  others.clear();
  timeline = {};
  condition_ = nullptr;
  // A kernel starts after all of the one before.
  std::fill(std::begin(known), std::end(known), issued);
  getcontext(&context_);
  context_.uc_stack = {stack_.data(), 0, stack_.size()};
  context_.uc_link = &scheduler_;
  makecontext(&context_, Enter, 0);
}

void Core::Enter() {
  Core& core = Current();
  core.run->kernel();
  core.returned = true;
}

void Core::Resume() {
  running = this;
  swapcontext(&scheduler_, &context_);
  running = nullptr;
  if (fault_) throw Fault(Where() + ": " + *fault_);
}

void Core::Stop(const std::string& fault) {
  fault_ = fault;
  setcontext(&scheduler_);
  abort();
}

void Core::Await(const char* what, std::function<bool()> condition) {
  awaited = what;
  condition_ = std::move(condition);
  swapcontext(&context_, &scheduler_);
}

void Core::Drain(pipe_t pipe) {
  Await("a pipe", [this, pipe] { return retired[pipe] == issued[pipe]; });
  Join(known[PIPE_S], known[pipe]);
  known[PIPE_S][pipe] = issued[pipe];
  timeline.Delay(PIPE_S, timeline.Drained(pipe));
}

bool Core::CanRetire(int pipe) const {
  if (queues[pipe].empty()) return false;
  const Ticks& after = queues[pipe].front().after;
  return std::equal(after.begin(), after.end(), retired.begin(), std::less_equal());
}

bool Core::Advance() {
  int choices[PIPE_ALL], count = 0;
  if (!returned && (!condition_ || condition_())) choices[count++] = PIPE_S;
  for (int pipe = PIPE_S + 1; pipe < PIPE_ALL; ++pipe) {
    if (CanRetire(pipe)) choices[count++] = pipe;
  }
  if (count == 0) return false;
  const int pipe = choices[run->random() % count];
  if (pipe == PIPE_S) {
    Resume();
  } else {
    if (queues[pipe].front().effect) queues[pipe].front().effect();
    queues[pipe].pop_front();
    ++retired[pipe];
  }
  return true;
}

void Core::CheckClean() const {
  if (!IsQuiet(PIPE_NIC)) throw Fault(Where() + ": the kernel ends with a RoCE transfer under way");
  if (!IsQuiet(PIPE_SDMA))
    throw Fault(Where() + ": the kernel ends with an SDMA transfer under way");
  if (full_l0c_bytes > 0) throw Fault(Where() + ": the kernel ends with a unit flag still set");
  for (int from = 0; from < PIPE_ALL; ++from) {
    for (int to = 0; to < PIPE_ALL; ++to) {
      for (const Event& event : events[from][to]) {
        if (!event.carried) continue;
        throw Fault(Text(Where(), ": the kernel ends with an event ", NameOf(pipe_t(from)), "_",
                         NameOf(pipe_t(to)), " still set"));
      }
    }
  }
  for (const auto& flag : flag_sets) {
    for (const auto& sets : flag) {
      if (!sets.empty())
        throw Fault(Where() + ": the kernel ends with a cross-core flag still set");
    }
  }
  for (const auto& [address, line] : cache) {
    if (line.dirty) throw Fault(Where() + ": a scalar store never leaves its cache");
  }
}

bool Core::Skips(Site site) const {
  if (run->skipped.empty()) return false;
  const std::string place = Text(basename(site.file), ":", site.line);
  return std::count(run->skipped.begin(), run->skipped.end(), place) > 0;
}

std::string Core::Where() const { return Text(Id().Name(), ", step ", step); }

Clock Core::ClockWith(const Ticks& own) const {
  Clock clock = others;
  if (clock.empty()) return clock;
  for (const pipe_t pipe : {PIPE_MTE2, IsCube() ? PIPE_FIX : PIPE_MTE3, PIPE_NIC, PIPE_SDMA}) {
    uint32_t& entry = clock[Id().ClockIndex(pipe)];
    entry = std::max(entry, own[pipe]);
  }
  return clock;
}

Instruction::Instruction(pipe_t pipe, const char* name)
    : core(Core::Current()), pipe_(pipe), name_(name), tick_(core.issued[pipe] + 1) {
  const bool of_cube = pipe == PIPE_M || pipe == PIPE_MTE1 || pipe == PIPE_FIX;
  Require(pipe == PIPE_MTE2 || of_cube == core.IsCube(), name, ": this core has no pipe ",
          NameOf(pipe));
  Join(core.known[pipe], core.known[PIPE_S]);
}

uint8_t* Instruction::Read(Local at, Space space, uint64_t size_bytes, uint64_t align_bytes) {
  return Use(at, space, size_bytes, align_bytes, false);
}

uint8_t* Instruction::Write(Local at, Space space, uint64_t size_bytes, uint64_t align_bytes) {
  return Use(at, space, size_bytes, align_bytes, true);
}

uint8_t* Instruction::Use(Local at, Space space, uint64_t size_bytes, uint64_t align_bytes,
                          bool writes) {
  const char* buffer_name = kSpaceNames[int(space)];
  Buffer& buffer = core.buffers[int(space)];
  const uint64_t start = at.offset_bytes, end = start + size_bytes;
  Require(at.space == space, name_, ": an operand is not in ", buffer_name);
  Require(start % align_bytes == 0, name_, ": misaligned address ", start, " in ", buffer_name);
  Require(end <= buffer.bytes.size(), name_, ": overflow of ", buffer_name, " to byte ", end);

  const Ticks& known = core.known[pipe_];
  for (uint64_t block = start / kBlockBytes; block * kBlockBytes < end; ++block) {
    Buffer::History& history = buffer.history[block];
    const auto follow = [&](pipe_t pipe, uint32_t tick, const char* verb) {
      if (known[pipe] >= tick) return;
      Fail("race: ", name_, writes ? " writes" : " reads", " byte ", block * kBlockBytes, " of ",
           buffer_name, ", which pipe ", NameOf(pipe), " may still be ", verb,
           ": no event or barrier orders them");
    };
    const bool rewrites = history.writer == pipe_ && history.write == tick_;
    Require(!rewrites, name_, ": its rows overlap in ", buffer_name);
    follow(history.writer, history.write, "writing");
    if (!writes) {
      history.reads[pipe_] = tick_;
      continue;
    }
    for (int pipe = 0; pipe < PIPE_ALL; ++pipe) {
      follow(pipe_t(pipe), history.reads[pipe], "reading");
    }
    history = {{}, pipe_, tick_};
  }
  return buffer.bytes.data() + start;
}

uint8_t* Instruction::Touch(Global at, Footprint bytes, bool stores) {
  const Backing backing = ResolveGlobal(core, at, bytes.End());
  if (backing.heaps) {
    bytes.start_bytes = backing.offset_bytes;
    const int pe = at.pe == Global::kHere ? backing.heaps->rank : at.pe;
    const Access access{bytes, core.Id(), pipe_, tick_, core.step, stores};
    backing.heaps->Record(pe, access, core.ClockWith(core.known[pipe_]));
  }
  return backing.data;
}

void Instruction::Limit(const char* parameter, uint64_t value, uint64_t least,
                        uint64_t most) const {
  Require(least <= value && value <= most, name_, ": ", parameter, " is ", value,
          ", outside its range of ", least, " to ", most);
}

uint64_t Instruction::Queue(std::function<void()> effect, uint64_t cycles) {
  Timeline& timeline = core.timeline;
  std::deque<uint64_t>& starts = timeline.starts[pipe_];
  if (starts.size() == timing::kQueueDepth) {
    timeline.Delay(PIPE_S, starts.front());
    starts.pop_front();
  }
  timeline.ready[PIPE_S] += timing::kIssueCycles;
  const uint64_t start = std::max(timeline.ready[pipe_], timeline.ready[PIPE_S]);
  if (pipe_ == PIPE_MTE1 || pipe_ == PIPE_M) starts.push_back(start);
  timeline.ready[pipe_] = start + cycles;
  if (effect) timeline.work_ends[pipe_] = start + cycles + timing::LatencyCycles(pipe_);

  Join(follows_, core.known[pipe_]);
  core.queues[pipe_].push_back({follows_, std::move(effect)});
  core.issued[pipe_] = tick_;
  // The scalar unit runs ahead of its pipes by a varying distance.
  if (core.run->random() % 16 == 0) core.Await("its turn", nullptr);
  return start;
}

Backing ResolveGlobal(Core& core, Global at, uint64_t size_bytes) {
  Backing backing = Resolve(at.address, size_bytes);
  Heaps* heaps = core.run->heaps;
  Require(core.run->reaches_host || reinterpret_cast<uint64_t>(backing.data) != at.address,
          "an address in host memory");
  if (!core.run->tracks_races && at.pe == Global::kHere) return {backing.data, nullptr, 0};
  Require(!backing.heaps ||
              (backing.heaps == heaps && (!core.others.empty() || !core.run->tracks_races)),
          "it uses the heap of a SHMEM instance that it has not selected");
  Require(backing.heaps || !at.by_roce,
          "both ends of a RoCE transfer must be in the symmetric heap");
  if (at.pe == Global::kHere) return backing;
  Require(backing.heaps, "a remote address outside the symmetric heap");
  Require(at.pe >= 0 && at.pe < heaps->ranks, "there is no rank ", at.pe);
  Require(at.by_roce || heaps->SharesServerWith(at.pe), "rank ", at.pe,
          " is on another server, which only RoCE reaches");
  backing.data = heaps->Bytes(at.pe) + backing.offset_bytes;
  if (!core.run->tracks_races) backing.heaps = nullptr;
  return backing;
}

}  // namespace twin
