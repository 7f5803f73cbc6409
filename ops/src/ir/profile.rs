//! What a planner knows about its target.

use shmem_symm::Hosts;

/// What a message between hosts costs besides its bytes: system calls, wake-ups and a round trip.
const NETWORK_MESSAGE_S: f64 = 50e-6;

/// A target's cores, memory and preferred sizes.
///
/// The first group of fields decides what ranks send each other, so it must be the same on all of
/// them. The second only decides how a rank shares out its own work.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Profile {
    /// How many ranks there are.
    pub ranks: usize,
    /// How much of each heap a call may use.
    pub bank_bytes: usize,
    /// Where the ranks are. Only a put from this rank's own heap reaches another host.
    pub hosts: Hosts,
    /// Whether every step can address a peer's heap on the same host. If not, only a put can.
    pub shared_memory: bool,
    /// Whether a lane goes on while its put to another host is under way.
    pub async_puts: bool,
    /// How many messages a sender may be ahead of its reader.
    pub depth: usize,
    /// Whether a round is sent before the one before it is used. An all-gather then also multiplies
    /// its own rows early, which hides its first messages, but may leave the links idle.
    pub sends_ahead: bool,
    /// Stages start at multiples of this.
    pub stage_align_bytes: usize,
    /// Long rows in a stage that a matmul touches start at multiples of this, if there is room.
    pub row_align_bytes: usize,
    /// If not 0, all ranks' rows are multiplied as one matrix, so that no shard ends in a partly
    /// empty tile. An all-gather's round is then this many rows, and a reduction's some columns.
    pub stacked_rows: usize,
    /// The size of a message that no matmul touches.
    pub chunk_bytes: usize,
    /// The most that a message of partial products holds.
    pub product_bytes: usize,
    /// How many rows to multiply at a time, so that they repay a pass over the weight.
    pub chunk_rows: usize,
    /// How many messages a rank's share is cut into, as the first or the last is never hidden.
    pub least_turns: usize,
    /// No message is made smaller than this for the sake of `least_turns`.
    pub least_message_bytes: usize,
    /// A message may be smaller than `least_message_bytes` if its matmul has this much arithmetic.
    pub least_message_flops: usize,
    /// Ranks with fewer rows than this between them share one pass over the weight.
    pub batch_rows: usize,
    /// An all-reduce that reads no more than this on each rank takes one exchange, not two.
    pub one_shot_bytes: usize,
    /// Rows and columns are best cut at multiples of this.
    pub granule: usize,
    /// Whether a matmul step takes scales, an addend, a gate, a quantised weight and a depth of 0.
    /// If not, vector lanes do that work.
    pub cube_adds: bool,
    /// Whether a sum over ranks must be rounded in the same way whatever its size.
    pub batch_invariant: bool,

    /// How many cube lanes there are.
    pub cube_lanes: usize,
    /// How many vector lanes send data.
    pub send_lanes: usize,
    /// How many vector lanes sum and unpack what arrives.
    pub receive_lanes: usize,
    /// If a cube lane can synchronise only with the two vector lanes of its block: how many sets
    /// their flags can count. The lanes that send and receive are then one of each such pair.
    pub flag_limit: Option<usize>,
    /// A matmul is not cut into tiles smaller than this just to occupy more lanes.
    pub min_tile: [usize; 2],
    /// The largest matmul step, in rows and columns of its result.
    pub max_tile: [usize; 2],
    /// Tiles are dealt column by column within bands of this many rows of them, so that the cores
    /// that run at once share both factors in the cache.
    pub swizzle_tiles: usize,
    /// The least data that is worth another core.
    pub share_bytes: usize,
    /// The least arithmetic that is worth another core.
    pub share_flops: usize,
}

impl Profile {
    /// An A2 server links its cards in sets of this many.
    pub const A2_MAX_RANKS: usize = 8;

    /// CPUs that share memory, with `threads` a rank.
    ///
    /// Any thread runs any lane. `comm_threads` of them are left without a cube lane to run, and
    /// so are always free for the vector lanes.
    pub fn cpu(ranks: usize, bank_bytes: usize, threads: usize, comm_threads: usize) -> Self {
        let vector_lanes = if comm_threads == 0 { threads } else { comm_threads.min(threads) };
        Self {
            ranks,
            bank_bytes,
            hosts: Hosts::default(),
            shared_memory: true,
            async_puts: true,
            depth: 2,
            sends_ahead: false,
            stage_align_bytes: 128,
            row_align_bytes: 1,
            stacked_rows: 0,
            // A huge page, so that a rank can run on while its peer waits for a fresh one.
            chunk_bytes: 2 << 20,
            product_bytes: 4 << 20,
            chunk_rows: 512,
            least_turns: 1,
            least_message_bytes: usize::MAX,
            least_message_flops: usize::MAX,
            batch_rows: 256,
            one_shot_bytes: 64 << 10,
            granule: 64,
            cube_lanes: threads.saturating_sub(comm_threads).max(1),
            send_lanes: vector_lanes,
            receive_lanes: vector_lanes,
            flag_limit: None,
            cube_adds: true,
            batch_invariant: false,
            min_tile: [1, 1],
            // Failures and interrupts are noticed between tiles.
            max_tile: [1024, 4096],
            swizzle_tiles: 1,
            share_bytes: 128 << 10,
            share_flops: 4 << 20,
        }
    }

    /// The same CPUs on `hosts`, whose slowest link has that rate.
    pub fn across(self, hosts: Hosts, link_bytes_per_s: f64) -> Self {
        if !hosts.are_several() {
            return self;
        }
        let least_message_bytes = ((link_bytes_per_s * NETWORK_MESSAGE_S) as usize).max(64 << 10);
        Self {
            hosts,
            // The link must not run dry while this rank's only thread is in a tile.
            depth: 4,
            sends_ahead: true,
            chunk_bytes: 4 * least_message_bytes,
            least_turns: 16,
            least_message_bytes,
            least_message_flops: 128 << 20,
            ..self
        }
    }

    /// Atlas A2 cards with two or more `blocks` each, and a link of its own between each pair.
    ///
    /// The cost model varies these sizes for each problem. None has been tuned on a device.
    pub fn a2(ranks: usize, bank_bytes: usize, blocks: usize) -> Self {
        assert!(blocks >= 2, "one block has no lanes to both send and receive");
        // Up to half of the workers, and the same number for every link if there are enough.
        let (half, links) = (blocks / 2, (ranks - 1).max(1));
        let send_lanes = if half < links { half } else { half / links * links };
        Self {
            ranks,
            bank_bytes,
            hosts: Hosts::default(),
            shared_memory: false,
            async_puts: false,
            depth: 2,
            sends_ahead: false,
            stage_align_bytes: 512,
            row_align_bytes: 512,
            stacked_rows: 0,
            chunk_bytes: 512 << 10,
            product_bytes: 2 << 20,
            chunk_rows: 256,
            least_turns: 1,
            least_message_bytes: usize::MAX,
            least_message_flops: usize::MAX,
            batch_rows: 128,
            one_shot_bytes: 512 << 10,
            granule: 128,
            cube_lanes: blocks,
            send_lanes,
            receive_lanes: blocks - send_lanes,
            flag_limit: Some(15),
            cube_adds: false,
            batch_invariant: false,
            min_tile: [128, 128],
            max_tile: [128, 256],
            swizzle_tiles: 4,
            share_bytes: 32 << 10,
            share_flops: 1 << 20,
        }
    }

    /// Atlas A3 dies. They have A2's cores, but one port to a switch, which any one peer can fill.
    /// There can be more peers than half of the workers, and each still gets a lane of its own.
    pub fn a3(ranks: usize, bank_bytes: usize, blocks: usize) -> Self {
        let a2 = Self::a2(ranks, bank_bytes, blocks);
        let send_lanes = a2.send_lanes.max((ranks - 1).min(blocks * 2 / 3));
        Self { send_lanes, receive_lanes: blocks - send_lanes, chunk_bytes: 1 << 20, ..a2 }
    }

    /// The room after each bank in which tiles of sums wait for their scales and addend.
    pub fn scratch_bytes(&self) -> usize {
        let stages = if self.cube_adds { 0 } else { 2 * self.cube_lanes };
        stages * self.max_tile[0] * self.max_tile[1] * size_of::<f32>()
    }
}
