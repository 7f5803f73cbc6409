// An AIV's call headers, signals and bounded waits.
//
// 1. A signal holds an epoch tag and a count, and only this call's tag satisfies a wait. Every
//    signal is rewritten long before its tag wraps around.
// 2. Each rank sends each peer a call header, which holds the call's fingerprint. No lane touches a
//    peer's stages, or trusts its signals, before it has seen that the peer's header matches.
// 3. A call ends only when every peer's header has arrived, which shows that the peer has left the
//    call before. Calls alternate between two banks of stages and inboxes, so they need no barrier.
// 4. A lane that gives up does no more work, and sends kGaveUp in place of its counts, so that
//    all who depend on it give up too.
// 5. Each peer has an owner lane, which sends it the header. On another server, only that lane
//    can reach it. Any other lane leaves its signal in the outbox, from which the peer fetches it.
#pragma once

#include "lane.h"
#include "roce.h"
#include "shmem.h"

namespace shmem_ops {

class Signals {
 public:
  __aicore__ explicit Signals(Lane& lane)
      : lane_(lane), args_(lane.args), start_cycles_(AscendC::GetSystemCycle()) {
    matched_ = uint64_t{1} << args_.rank;
    SignalLane(0);
    for (uint32_t peer = 0; peer < args_.ranks; ++peer) {
      if (Owns(peer)) Send(peer, lane_.call, kHeader, args_.call.fingerprint);
    }
  }

  __aicore__ ~Signals() {
    for (uint32_t peer = 0; peer < args_.ranks; ++peer) {
      if (!Owns(peer)) continue;
      const uint32_t cause = AwaitHeader(peer);
      if (cause == ASCEND_CAUSE_PEER_ABSENT) {
        // The calls queued behind this one need not wait for it again.
        Publish(AbsentFlag(peer), 1 + cut_short_after_ms_);
      } else {
        // Rewrites one signal of the other bank, so that none keeps an old tag (rule 1). The peer
        // has left the last call, so nobody is reading it.
        const uint32_t turn = lane_.call / kBanks % ASCEND_SIGNALS_PER_PEER;
        Send(peer, lane_.call + 1, kFirstSignal + turn, 0);
      }
      GiveUpIf(cause, peer);
    }
  }

  __aicore__ bool GaveUp() const { return gave_up_; }

  // Gives up unless the call header of `peer` matches. Returns whether the lane may go on.
  __aicore__ bool CheckHeader(uint32_t peer) {
    if (!gave_up_) GiveUpIf(AwaitHeader(peer), peer);
    return !gave_up_;
  }

  __aicore__ void WaitPeer(const AscendStep& step) {
    if (!CheckHeader(step.rank)) return;
    const uint32_t line = kFirstSignal + step.index;
    const Source source = step.kind == ASCEND_STEP_FETCH_SIGNAL
                              ? Source{Outbox(args_.rank, lane_.call, line), step.rank}
                              : Here(Inbox(step.rank, lane_.call, line));
    const uint32_t seen = Await(source, step.count, AscendC::GetSystemCycle());
    if (seen == kGaveUp) GiveUpIf(ASCEND_CAUSE_PEER_GAVE_UP, step.rank);
    if (seen == kLate) GiveUpIf(ASCEND_CAUSE_SIGNAL_LATE, step.rank, step.index, step.count);
  }

  __aicore__ void WaitLane(const AscendStep& step) {
    if (gave_up_) return;
    const uint32_t seen =
        Await(Here(lane_.Counter(step.index)), step.count, AscendC::GetSystemCycle());
    // That lane has reported the cause.
    if (seen == kGaveUp) Stop();
    if (seen == kLate) GiveUpIf(ASCEND_CAUSE_LANE_LATE, args_.rank, step.index, step.count);
  }

  __aicore__ void SignalPeer(const AscendStep& step) {
    const uint32_t line = kFirstSignal + step.index, count = gave_up_ ? kGaveUp : step.count;
    if (step.kind == ASCEND_STEP_LEAVE_SIGNAL) {
      Publish(Outbox(step.rank, lane_.call, line), lane_.Tagged(count));
    } else {
      Send(step.rank, lane_.call, line, count);
    }
  }

  __aicore__ void GiveUpOnSdma(uint32_t peer) { GiveUpIf(ASCEND_CAUSE_SDMA_LATE, peer); }

  // Reports what is wrong with the values that `rank` gave, and goes on. Returns false.
  __aicore__ bool Reject(uint32_t cause, uint32_t rank, uint32_t index, uint32_t count) {
    Report(cause, rank, index, count);
    return false;
  }

  __aicore__ void SignalLane(uint32_t count) {
    if (!gave_up_) Publish(lane_.Counter(lane_.index), lane_.Tagged(count));
  }

 private:
  static constexpr uint32_t kHeader = 0, kFirstSignal = 1, kLate = ~0U;

  // A word in some rank's heap.
  struct Source {
    uint64_t word;
    uint32_t rank;
  };

  __aicore__ Source Here(uint64_t word) const { return {word, args_.rank}; }

  __aicore__ uint32_t Read(Source source) const {
    if (source.rank == args_.rank) return ReadFresh(source.word);
    const uint64_t buffer = args_.heap.fetch_buffers + source.rank * kLineBytes;
    Transfer(Roce::kGet, buffer, source.word, sizeof(uint32_t), source.rank);
    return ReadFresh(buffer);
  }

  __aicore__ bool Owns(uint32_t peer) const {
    return peer != args_.rank &&
           ReadConstant<uint32_t>(args_.program.owner_lanes, peer) == lane_.index;
  }

  // Waits for the call header of `peer`. Returns the ASCEND_CAUSE of any mismatch.
  __aicore__ uint32_t AwaitHeader(uint32_t peer) {
    if (matched_ >> peer & 1) return ASCEND_CAUSE_NONE;
    if (const uint32_t flag = ReadFresh(AbsentFlag(peer))) {
      cut_short_after_ms_ = flag - 1;
      return ASCEND_CAUSE_PEER_ABSENT;
    }
    const uint32_t theirs = Await(Here(Inbox(peer, lane_.call, kHeader)), 0, start_cycles_);
    const uint32_t ours = args_.call.fingerprint;
    if (theirs == kLate) return ASCEND_CAUSE_PEER_ABSENT;
    if (theirs != ours && ours != ASCEND_REFUSAL) {
      return theirs == ASCEND_REFUSAL ? ASCEND_CAUSE_PEER_REFUSED : ASCEND_CAUSE_PEER_DISAGREES;
    }
    matched_ |= uint64_t{1} << peer;
    return ASCEND_CAUSE_NONE;
  }

  // The only wait: the word's count once it has reached `count` in this call, or else kLate.
  __aicore__ uint32_t Await(Source source, uint32_t count, int64_t since_cycles) {
    while (true) {
      const uint32_t seen = Read(source) ^ lane_.Tagged(0);
      if (seen >= count && seen <= kGaveUp) return seen;
      const int64_t now_cycles = AscendC::GetSystemCycle();
      if (uint64_t(now_cycles - start_cycles_) >= args_.budget_cycles) {
        cut_short_after_ms_ = args_.budget_cycles / kCyclesPerUs / 1000;
        return kLate;
      }
      if (uint64_t(now_cycles - since_cycles) >= args_.timeout_cycles) return kLate;
    }
  }

  // Writes to the inbox that `peer` reads in the call numbered `call`, with this call's tag.
  __aicore__ void Send(uint32_t peer, uint32_t call, uint32_t line, uint32_t count) const {
    const uint64_t inbox = Inbox(args_.rank, call, line), outbox = Outbox(peer, call, line);
    if (args_.distant_ranks >> peer & 1) {
      Publish(outbox, lane_.Tagged(count));
      return Transfer(Roce::kPut, inbox, outbox, sizeof(uint32_t), peer);
    }
    auto* signal = reinterpret_cast<__gm__ int32_t*>(inbox);
    aclshmemx_signal_op(signal, int32_t(lane_.Tagged(count)), ACLSHMEM_SIGNAL_SET, peer);
  }

  __aicore__ void GiveUpIf(uint32_t cause, uint32_t rank, uint32_t index = 0, uint32_t count = 0) {
    if (cause <= cause_) return;
    Report(cause, rank, index, count);
    Stop();
  }

  __aicore__ void Report(uint32_t cause, uint32_t rank, uint32_t index, uint32_t count) {
    cause_ = cause;
    const uint32_t fingerprint = args_.call.fingerprint;
    Publish(args_.heap.reports + lane_.index * kLineBytes,
            AscendReport{cause, lane_.call, fingerprint, lane_.index, lane_.current_step, rank,
                         index, count, cut_short_after_ms_});
  }

  __aicore__ void Stop() {
    SignalLane(kGaveUp);
    gave_up_ = true;
  }

  __aicore__ uint64_t Inbox(uint32_t writer, uint32_t call, uint32_t line) const {
    return args_.heap.inboxes +
           ((writer * kBanks + call % kBanks) * kInboxLines + line) * kLineBytes;
  }

  __aicore__ uint64_t Outbox(uint32_t reader, uint32_t call, uint32_t line) const {
    return Inbox(reader, call, line) - args_.heap.inboxes + args_.heap.outboxes;
  }

  __aicore__ uint64_t AbsentFlag(uint32_t peer) const {
    return args_.heap.absent_flags + peer * kLineBytes;
  }

  Lane& lane_;
  const Arguments& args_;
  const int64_t start_cycles_;
  // A bit for each rank whose header matches.
  uint64_t matched_;
  uint32_t cause_ = ASCEND_CAUSE_NONE, cut_short_after_ms_ = 0;
  bool gave_up_ = false;
};

}  // namespace shmem_ops
