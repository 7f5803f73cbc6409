//! Top-k routing: its sizes, and the tables that a [`super::TableStep::Sort`] makes of it.
//!
//! A *slot* is one of a token's k choices, numbered `token * k + j`. The slots that one rank has for
//! another's experts are ordered by expert and then token, and cut into *phases*. Both ranks know all
//! ids, so both find the same lists, and no message needs an index.

use super::region::Span;

/// The most phases that a call is cut into.
pub const MAX_PHASES: usize = 16;
/// With fewer shares, phases of a rank's own slots would read most of the weights a second time.
pub const LEAST_ENDED_SHARES: usize = 4;
/// An NPU's cores write whole cache lines of this many words, so no two tables share one.
const LINE_WORDS: usize = 16;

/// What the gate of a gated MLP passes through.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[expect(missing_docs, reason = "these are torch's names")]
pub enum Activation {
    Silu,
    Gelu,
    Relu,
}

/// The bounds of a routing, which are the same on all ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TopK {
    /// How many ranks there are.
    pub ranks: usize,
    /// How many experts each has.
    pub experts: usize,
    /// The most tokens that one has.
    pub tokens: usize,
    /// How many slots a token has.
    pub k: usize,
    /// The most slots that one rank has for another's experts.
    pub pair_slots: usize,
}

impl TopK {
    /// The length of a rank's row of choices: how many rows it has room for, then its ids.
    pub fn choice_words(self) -> usize {
        (1 + self.tokens * self.k).next_multiple_of(LINE_WORDS)
    }

    /// A pair's slots if all ranks are full and the routing is even.
    pub fn usual_pair_slots(self) -> usize {
        (self.tokens * self.k).div_ceil(self.ranks).min(self.pair_slots)
    }
}

/// One of the tables. Those with an entry or a list for each [`Tables::list`] come first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Table {
    /// How many slots each list has.
    SlotCounts,
    /// How many of its tokens are in no earlier phase.
    TokenCounts,
    /// The slots.
    Slots,
    /// Those tokens.
    NewTokens,
    /// For incoming lists: each slot's token.
    Tokens,
    /// For incoming lists: each slot's row in its phase, by expert, then rank, then token.
    Rows,
    /// For each phase: each expert's first row, and then the number of rows.
    Groups,
    /// Each expert's number of rows, as int64.
    Totals,
    /// The sort's own: a pair's slots in order.
    Order,
    /// The sort's own: a word for each token or expert.
    Marks,
}

/// Which way a list's tokens travel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// From a rank to this one's experts.
    Incoming,
    /// From this rank to a rank's experts.
    Outgoing,
}

/// Where the tables are, in one row of int32.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tables {
    /// The routing's bounds.
    pub top_k: TopK,
    /// How many phases there are.
    pub phases: usize,
    /// Whether the first and the last have only this rank's own slots, which hide the first and the
    /// last message. They take them from their neighbours.
    pub has_own_ends: bool,
}

impl Table {
    /// All of them, in the order in which they are stored.
    pub const ALL: [Self; 10] = [
        Self::SlotCounts,
        Self::TokenCounts,
        Self::Slots,
        Self::NewTokens,
        Self::Tokens,
        Self::Rows,
        Self::Groups,
        Self::Totals,
        Self::Order,
        Self::Marks,
    ];
}

impl Tables {
    /// For slots that are cut into that many shares.
    pub fn new(top_k: TopK, shares: usize, has_own_ends: bool) -> Self {
        Self { top_k, phases: shares + 2 * usize::from(has_own_ends), has_own_ends }
    }

    /// The most that `measure` is, for up to that many phases.
    pub fn most(top_k: TopK, phases: usize, measure: impl Fn(Self) -> usize) -> usize {
        let plain = (1..=phases).map(|shares| Self::new(top_k, shares, false));
        let with_ends = (LEAST_ENDED_SHARES..phases.saturating_sub(1))
            .map(|shares| Self::new(top_k, shares, true));
        plain.chain(with_ends).map(measure).max().unwrap_or(0)
    }

    /// How many parts each pair's slots are cut into.
    pub fn shares(self) -> usize {
        self.phases - 2 * usize::from(self.has_own_ends)
    }

    /// The share that a pair has in `phase`, if any. `is_own` says that it is a rank and itself.
    pub fn share(self, phase: usize, is_own: bool) -> Option<usize> {
        let last = self.phases - 1;
        match phase {
            _ if !self.has_own_ends => Some(phase),
            _ if phase == 0 || phase == last => is_own.then_some(phase.saturating_sub(2)),
            _ if phase == 1 || phase == last - 1 => (!is_own).then_some(phase - 1),
            _ => Some(phase - 1),
        }
    }

    /// The most slots in a list. A cut moves by up to half a share, to fall between two experts.
    pub fn list_slots(self) -> usize {
        (2 * self.top_k.pair_slots.div_ceil(self.shares())).min(self.top_k.pair_slots)
    }

    /// The least share of a pair's slots that is worth a phase.
    pub fn least_share(self) -> usize {
        self.top_k.usual_pair_slots().div_ceil(2 * self.shares())
    }

    /// The most rows that reach a rank in one phase.
    pub fn phase_rows(self) -> usize {
        self.top_k.ranks * self.list_slots()
    }

    /// The number of a list.
    pub fn list(self, direction: Direction, peer: usize, phase: usize) -> usize {
        (direction as usize * self.top_k.ranks + peer) * self.phases + phase
    }

    /// The whole of a table.
    pub fn span(self, table: Table) -> Span {
        let earlier = Table::ALL[..table as usize].iter();
        Span { start: earlier.map(|&own| self.words(own)).sum(), len: self.words(table) }
    }

    /// The part of a table for the list, or for [`Table::Groups`] the phase, with that number.
    pub fn entry(self, table: Table, index: usize) -> Span {
        let len = match table {
            Table::SlotCounts | Table::TokenCounts => 1,
            Table::Groups => self.top_k.experts + 1,
            _ => self.list_slots(),
        };
        Span { start: self.span(table).start + index * len, len }
    }

    /// The length of them all.
    pub fn len_words(self) -> usize {
        self.span(Table::Marks).end().next_multiple_of(LINE_WORDS)
    }

    fn words(self, table: Table) -> usize {
        let TopK { ranks, experts, tokens, pair_slots, .. } = self.top_k;
        let lists = ranks * self.phases;
        match table {
            Table::SlotCounts | Table::TokenCounts => 2 * lists,
            Table::Slots | Table::NewTokens => 2 * lists * self.list_slots(),
            Table::Tokens | Table::Rows => lists * self.list_slots(),
            Table::Groups => self.phases * (experts + 1),
            Table::Totals => 2 * experts,
            Table::Order => pair_slots,
            Table::Marks => tokens.max(ranks * experts),
        }
    }
}
