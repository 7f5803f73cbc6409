#include "heaps.h"

#include <linux/futex.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <climits>
#include <cstring>
#include <mutex>
#include <thread>

#include "device.h"
#include "fault.h"

namespace twin {
namespace {

using namespace std::chrono_literals;

// A race is found if its two accesses are no further apart than this.
constexpr uint64_t kRecentAccesses = 4096;
// With a unique id, SHMEM ignores the timeouts in its attributes.
constexpr auto kBarrierTimeout = 120s;
constexpr uint64_t kScalarLines = 2048, kHeaderBytes = 4096;

uint64_t Padded(uint64_t size_bytes) {
  return (size_bytes + kLineBytes - 1) / kLineBytes * kLineBytes;
}

// A lock that works across processes when zeroed, and whose holder may have been killed.
class SharedLock {
 public:
  void lock() {
    const auto deadline = std::chrono::steady_clock::now() + 60s;
    while (held_.exchange(true)) {
      Require(std::chrono::steady_clock::now() < deadline, "a rank died inside the twin");
      std::this_thread::yield();
    }
  }
  void unlock() { held_ = false; }

 private:
  std::atomic<bool> held_;
};

}  // namespace

struct Heaps::Header {
  std::atomic<uint32_t> arrivals;
  std::atomic<bool> aborting, aborted;
  char fault[1024];
};

struct Heaps::Line {
  // From 1, so that 0 is a free entry.
  uint64_t number, launch;
  CoreId writer;
};

// It is followed by a clock for each line, then by the heap.
struct Heaps::RankState {
  SharedLock lock;
  std::atomic<uint32_t> wake_count;
  // A bit for each rank that has fetched a line from this one since it last wrote any.
  std::atomic<uint64_t> remote_pollers;
  uint64_t server_hash, accesses;
  Access recent[kRecentAccesses];
  Line lines[kScalarLines];
};

std::string CoreId::Name() const {
  const int place = core % kCoresPerBlock;
  const std::string kind = place == 0 ? "AIC" : Text("AIV ", place - 1);
  return Text("rank ", rank, ", block ", core / kCoresPerBlock, ", ", kind);
}

void Join(Clock& clock, const uint32_t* other) {
  for (size_t at = 0; at < clock.size(); ++at) clock[at] = std::max(clock[at], other[at]);
}

bool Footprint::Overlaps(const Footprint& other) const {
  if (End() <= other.start_bytes || other.End() <= start_bytes) return false;
  for (uint64_t row = 0; row < rows; ++row) {
    const uint64_t start = start_bytes + row * stride_bytes;
    // The first of the other's rows that ends after this one starts.
    const uint64_t first_end = other.start_bytes + other.row_bytes;
    const uint64_t next =
        start < first_end ? 0 : (start - first_end) / std::max<uint64_t>(other.stride_bytes, 1) + 1;
    if (next < other.rows && other.start_bytes + next * other.stride_bytes < start + row_bytes) {
      return true;
    }
  }
  return false;
}

Heaps::Heaps(int file, int rank, int ranks, uint64_t heap_bytes, Engines engines)
    : rank(rank),
      ranks(ranks),
      heap_bytes(heap_bytes),
      engines(engines),
      last_kernel_clock(CoreId{ranks, 0}.ClockIndex(PIPE_MTE2)) {
  static_assert(sizeof(Header) <= kHeaderBytes);
  const uint64_t size_bytes = kHeaderBytes + ranks * RankBytes();
  Require(ftruncate(file, size_bytes) == 0, "cannot size the heaps: ", strerror(errno));
  void* mapping = mmap(nullptr, size_bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  Require(mapping != MAP_FAILED, "cannot map the heaps: ", strerror(errno));
  header_ = static_cast<Header*>(mapping);
  StateOf(rank).server_hash = std::hash<std::string>()(Server());
}

Heaps::~Heaps() { munmap(header_, kHeaderBytes + ranks * RankBytes()); }

uint64_t Heaps::RankBytes() const {
  return sizeof(RankState) + kScalarLines * last_kernel_clock.size() * sizeof(uint32_t) +
         Padded(heap_bytes);
}

Heaps::RankState& Heaps::StateOf(int pe) const {
  char* states = reinterpret_cast<char*>(header_) + kHeaderBytes;
  return *reinterpret_cast<RankState*>(states + pe * RankBytes());
}

uint8_t* Heaps::Bytes(int pe) const {
  return reinterpret_cast<uint8_t*>(&StateOf(pe)) + RankBytes() - Padded(heap_bytes);
}

bool Heaps::SharesServerWith(int pe) const {
  return StateOf(pe).server_hash == StateOf(rank).server_hash;
}

Heaps::Line& Heaps::LineAt(int pe, uint64_t offset_bytes) const {
  const uint64_t number = offset_bytes / kLineBytes + 1;
  for (uint64_t probe = 0; probe < kScalarLines; ++probe) {
    Line& line = StateOf(pe).lines[(number + probe) % kScalarLines];
    if (line.number == 0 || line.number == number) return line;
  }
  Fail("scalar units have written more lines than the twin has room for");
}

uint32_t* Heaps::ClockOf(int pe, const Line& line) const {
  RankState& state = StateOf(pe);
  return reinterpret_cast<uint32_t*>(&state + 1) + (&line - state.lines) * last_kernel_clock.size();
}

bool Heaps::Barrier() {
  const auto deadline = std::chrono::steady_clock::now() + kBarrierTimeout;
  ++header_->arrivals;
  for (++barriers_; header_->arrivals < barriers_ * ranks; std::this_thread::sleep_for(1ms)) {
    if (header_->aborted || std::chrono::steady_clock::now() > deadline) return false;
  }
  return true;
}

void Heaps::Record(int pe, const Access& access, const Clock& clock) {
  RankState& state = StateOf(pe);
  std::unique_lock held(state.lock);
  for (uint64_t index = 0; index < std::min(state.accesses, kRecentAccesses); ++index) {
    const Access& other = state.recent[index];
    const bool ordered = clock[other.core.ClockIndex(other.pipe)] >= other.tick;
    if (ordered || !(access.stores || other.stores) || !access.bytes.Overlaps(other.bytes))
      continue;
    const Access conflict = other;
    held.unlock();
    Fail("race: it ", access.stores ? "writes" : "reads", " bytes of rank ", pe, "'s heap that ",
         conflict.core.Name(), ", step ", conflict.step, " may still be ",
         conflict.stores ? "writing" : "reading",
         ": a wait is missing, or a signal was set before its data had drained");
  }
  state.recent[state.accesses++ % kRecentAccesses] = access;
}

void Heaps::Store(Place at, const uint8_t* bytes, uint64_t size_bytes, CoreId writer,
                  uint64_t launch, const Clock& clock) {
  std::unique_lock held(StateOf(at.pe).lock);
  Line& line = LineAt(at.pe, at.offset_bytes);
  const bool in_turn = line.writer.rank == writer.rank && line.launch != launch;
  if (line.number != 0 && !in_turn && !(line.writer == writer)) {
    const CoreId conflict = line.writer;
    held.unlock();
    Fail("two writers of one cache line: ", conflict.Name(), " also writes byte ", at.offset_bytes,
         " of rank ", at.pe, "'s heap");
  }
  line = {at.offset_bytes / kLineBytes + 1, launch, writer};
  std::copy(clock.begin(), clock.end(), ClockOf(at.pe, line));
  memcpy(Bytes(at.pe) + at.offset_bytes, bytes, size_bytes);
}

void Heaps::Wake(int pe) {
  std::atomic<uint32_t>& wake_count = StateOf(pe).wake_count;
  ++wake_count;
  if (pe != rank) syscall(SYS_futex, &wake_count, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
}

void Heaps::WriteLine(int pe, uint64_t offset_bytes, const uint8_t* bytes, CoreId writer,
                      uint64_t launch, const Clock& clock) {
  Store({pe, offset_bytes}, bytes, kLineBytes, writer, launch, clock);
  const uint64_t woken = StateOf(pe).remote_pollers.exchange(0) | uint64_t{1} << pe;
  for (int other = 0; other < ranks; ++other) {
    if (woken >> other & 1) Wake(other);
  }
}

void Heaps::Transfer(Place to, Place from, uint64_t size_bytes, CoreId writer, uint64_t launch) {
  const uint8_t* source = Bytes(from.pe) + from.offset_bytes;
  if (from.pe != rank) StateOf(from.pe).remote_pollers |= uint64_t{1} << rank;
  std::unique_lock held(StateOf(from.pe).lock);
  const Line& line = LineAt(from.pe, from.offset_bytes);
  if (line.number == 0 || size_bytes > kLineBytes) {
    memcpy(Bytes(to.pe) + to.offset_bytes, source, size_bytes);
    return;
  }
  const std::vector bytes(source, source + size_bytes);
  const Clock clock(ClockOf(from.pe, line), ClockOf(from.pe, line) + last_kernel_clock.size());
  held.unlock();
  Store(to, bytes.data(), size_bytes, writer, launch, clock);
  // A core that polls by fetching would never sleep if that woke it.
  if (to.pe != rank) Wake(to.pe);
}

void Heaps::ReadLine(uint64_t offset_bytes, uint8_t* bytes, Clock& clock) {
  const std::lock_guard held(StateOf(rank).lock);
  const Line& line = LineAt(rank, offset_bytes);
  if (line.number != 0) Join(clock, ClockOf(rank, line));
  memcpy(bytes, Bytes(rank) + offset_bytes, kLineBytes);
}

uint32_t Heaps::WakeCount() const { return StateOf(rank).wake_count; }

void Heaps::Sleep(uint32_t wake_count, std::chrono::milliseconds at_most) const {
  const timespec timeout{0, std::chrono::nanoseconds(at_most).count()};
  syscall(SYS_futex, &StateOf(rank).wake_count, FUTEX_WAIT, wake_count, &timeout, nullptr, 0);
}

void Heaps::Abort(const std::string& fault) {
  if (header_->aborting.exchange(true)) return;
  snprintf(header_->fault, sizeof(header_->fault), "%s", fault.c_str());
  header_->aborted = true;
}

void Heaps::CheckAborted() const {
  if (header_->aborted) throw Fault(header_->fault);
}

}  // namespace twin
