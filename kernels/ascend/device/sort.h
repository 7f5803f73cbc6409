// Makes a rank's tables from every rank's top-k choices, on an AIV's scalar unit.
// ops/src/ir/top_k.rs describes the tables, and ops/src/executor/cpu/sort.rs does the same on a
// CPU.
#pragma once

#include "signals.h"
#include "table.h"

namespace shmem_ops {

class SlotSorter {
 public:
  // `regions` are all the tables, the choices, and then each table.
  __aicore__ SlotSorter(const Arguments& args, const AscendTableSizes& sizes, const Matrix* regions)
      : sizes_(sizes), rank_(args.rank), ranks_(args.ranks), choices_(regions[1]) {
    for (uint32_t table = 0; table < kTables; ++table) {
      tables_[table] = Table(regions[2 + table].address);
    }
  }

  // If the choices are not valid, every list is left empty.
  __aicore__ void Run(Signals& signals) {
    const uint32_t lists = ranks_ * sizes_.phases;
    tables_[kSlotCounts].Fill(2 * lists, 0);
    tables_[kTokenCounts].Fill(2 * lists, 0);
    tables_[kGroups].Fill(sizes_.phases * (sizes_.experts + 1), 0);
    tables_[kTotals].Fill(2 * sizes_.experts, 0);
    if (!Check(signals)) return;
    for (uint32_t peer = 0; peer < ranks_; ++peer) {
      ListPair(peer, rank_, peer * sizes_.phases);
      ListPair(rank_, peer, lists + peer * sizes_.phases);
    }
    for (uint32_t phase = 0; phase < sizes_.phases; ++phase) PlaceRows(phase);
  }

 private:
  enum : uint32_t {
    kSlotCounts,
    kTokenCounts,
    kSlots,
    kNewTokens,
    kTokens,
    kRows,
    kGroups,
    kTotals,
    kOrder,
    kMarks,
    kTables,
  };

  // How many rows the rank can take, then its ids.
  __aicore__ Table Choices(uint32_t rank) const { return Table(Shifted(choices_, rank).address); }

  __aicore__ bool Check(Signals& signals) const {
    const uint32_t total = ranks_ * sizes_.experts;
    const Table marks = tables_[kMarks];
    uint32_t arrivals[ASCEND_MAX_RANKS] = {};
    marks.Fill(total, ~0U);
    for (uint32_t rank = 0; rank < ranks_; ++rank) {
      const Table ids = Choices(rank).From(1);
      uint32_t sent[ASCEND_MAX_RANKS] = {};
      for (uint32_t slot = 0; slot < sizes_.tokens * sizes_.k; ++slot) {
        const uint32_t id = ids[slot];
        if (id == kNoExpert) continue;
        const uint32_t token = slot / sizes_.k, stamp = rank * sizes_.tokens + token;
        if (id >= total) return signals.Reject(ASCEND_CAUSE_NO_SUCH_EXPERT, rank, token, id);
        if (marks[id] == stamp) return signals.Reject(ASCEND_CAUSE_EXPERT_TWICE, rank, token, id);
        marks.Set(id, stamp);
        const uint32_t to = id / sizes_.experts;
        ++arrivals[to];
        if (++sent[to] > sizes_.pair_slots) {
          return signals.Reject(ASCEND_CAUSE_TOO_FEW_ROWS, to, sizes_.pair_slots, sent[to]);
        }
      }
    }
    for (uint32_t rank = 0; rank < ranks_; ++rank) {
      const uint32_t room = Choices(rank)[0];
      if (arrivals[rank] > room) {
        return signals.Reject(ASCEND_CAUSE_TOO_FEW_ROWS, rank, room, arrivals[rank]);
      }
    }
    return true;
  }

  // Fills the lists, from number `list` on, of the slots that one rank has for another's experts.
  __aicore__ void ListPair(uint32_t from, uint32_t to, uint32_t list) const {
    const Table ids = Choices(from).From(1), marks = tables_[kMarks], order = tables_[kOrder];
    const uint32_t experts = sizes_.experts, slots = sizes_.tokens * sizes_.k;
    marks.Fill(experts, 0);
    for (uint32_t slot = 0; slot < slots; ++slot) {
      const uint32_t expert = ids[slot] - to * experts;
      if (expert < experts) marks.Add(expert, 1);
    }
    uint32_t count = 0;
    for (uint32_t expert = 0; expert < experts; ++expert) {
      const uint32_t own = marks[expert];
      marks.Set(expert, count);
      count += own;
    }
    uint32_t cuts[ASCEND_MAX_PHASES + 1];
    for (uint32_t phase = 0; phase < sizes_.phases; ++phase) cuts[phase] = Cut(phase, count);
    cuts[sizes_.phases] = count;
    for (uint32_t slot = 0; slot < slots; ++slot) {
      const uint32_t expert = ids[slot] - to * experts;
      if (expert < experts) order.Set(marks.Add(expert, 1), slot);
    }

    marks.Fill(sizes_.tokens, 0);
    for (uint32_t phase = 0; phase < sizes_.phases; ++phase, ++list) {
      const uint32_t first = list * sizes_.list_slots;
      for (uint32_t at = cuts[phase]; at < cuts[phase + 1]; ++at) {
        const uint32_t slot = order[at], token = slot / sizes_.k;
        tables_[kSlots].Set(first + tables_[kSlotCounts].Add(list, 1), slot);
        if (marks.Add(token, 1) > 0) continue;
        tables_[kNewTokens].Set(first + tables_[kTokenCounts].Add(list, 1), token);
      }
    }
  }

  // Where a phase starts among a pair's `count` slots, while the marks hold each expert's first.
  __aicore__ uint32_t Cut(uint32_t phase, uint32_t count) const {
    uint32_t share = CeilDiv(count, sizes_.phases);
    if (share < sizes_.least_share) share = sizes_.least_share;
    const uint32_t even = Smaller(count, phase * share);
    uint32_t cut = even, least_gap = share / 2 + 1;
    for (uint32_t expert = 0; expert <= sizes_.experts; ++expert) {
      const uint32_t edge = expert < sizes_.experts ? tables_[kMarks][expert] : count;
      const uint32_t gap = edge > even ? edge - even : even - edge;
      if (gap >= least_gap) continue;
      cut = edge;
      least_gap = gap;
    }
    return cut;
  }

  // Gives each slot that arrives in a phase its row: first counts them, then places them.
  __aicore__ void PlaceRows(uint32_t phase) const {
    const uint32_t experts = sizes_.experts;
    const Table groups = tables_[kGroups].From(phase * (experts + 1)), next = tables_[kMarks];
    for (uint32_t pass = 0; pass < 2; ++pass) {
      for (uint32_t peer = 0; peer < ranks_; ++peer) {
        const uint32_t list = peer * sizes_.phases + phase, first = list * sizes_.list_slots;
        for (uint32_t at = first; at < first + tables_[kSlotCounts][list]; ++at) {
          const uint32_t slot = tables_[kSlots][at];
          const uint32_t expert = Choices(peer)[1 + slot] - rank_ * experts;
          if (pass == 0) {
            groups.Add(expert + 1, 1);
            tables_[kTokens].Set(at, slot / sizes_.k);
          } else {
            tables_[kRows].Set(at, next.Add(expert, 1));
          }
        }
      }
      for (uint32_t expert = 0; pass == 0 && expert < experts; ++expert) {
        next.Set(expert, groups[expert]);
        tables_[kTotals].Add(2 * expert, groups.Add(expert + 1, groups[expert]));
      }
    }
  }

  const AscendTableSizes sizes_;
  const uint32_t rank_, ranks_;
  const Matrix choices_;
  Table tables_[kTables];
};

}  // namespace shmem_ops
