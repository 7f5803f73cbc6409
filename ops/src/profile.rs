//! What a planner knows about its target.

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
    /// Whether every step can address a peer's heap. If not, only a put can.
    pub shared_memory: bool,
    /// How many messages a sender may be ahead of its reader.
    pub depth: usize,
    /// Stages start at multiples of this.
    pub stage_align_bytes: usize,
    /// The size of a message that no matmul touches.
    pub chunk_bytes: usize,
    /// The most that a message of partial products holds.
    pub product_bytes: usize,
    /// How many rows to multiply at a time, so that they repay a pass over the weight.
    pub chunk_rows: usize,
    /// Ranks with fewer rows than this between them share one pass over the weight.
    pub batch_rows: usize,
    /// An all-reduce that reads no more than this on each rank takes one exchange, not two.
    pub one_shot_bytes: usize,
    /// Rows and columns are best cut at multiples of this.
    pub granule: usize,

    /// How many cube lanes there are.
    pub cube_lanes: usize,
    /// How many vector lanes send data.
    pub send_lanes: usize,
    /// How many vector lanes sum and unpack what arrives.
    pub receive_lanes: usize,
    /// The largest matmul step, in rows and columns of its result.
    pub max_tile: [usize; 2],
    /// The least data that is worth another core.
    pub share_bytes: usize,
    /// The least arithmetic that is worth another core.
    pub share_flops: usize,
}

impl Profile {
    /// CPUs that share memory, with `threads` a rank.
    ///
    /// Any thread runs any lane. `comm_threads` of them are left without a cube lane to run, and
    /// so are always free for the vector lanes.
    pub fn cpu(ranks: usize, bank_bytes: usize, threads: usize, comm_threads: usize) -> Self {
        let vector_lanes = if comm_threads == 0 { threads } else { comm_threads.min(threads) };
        Self {
            ranks,
            bank_bytes,
            shared_memory: true,
            depth: 2,
            stage_align_bytes: 128,
            chunk_bytes: 256 << 10,
            product_bytes: 1 << 20,
            chunk_rows: 256,
            batch_rows: 128,
            one_shot_bytes: 64 << 10,
            granule: 64,
            cube_lanes: threads.saturating_sub(comm_threads).max(1),
            send_lanes: vector_lanes,
            receive_lanes: vector_lanes,
            max_tile: [1024, 16384],
            share_bytes: 128 << 10,
            share_flops: 4 << 20,
        }
    }
}
