//! Bounds a plan before it is made. An expanded view can be far larger than any memory.

use shmem_symm::Error;

use super::problem::Problem;
use crate::ir::{Access, Matrix, Profile};

/// The most messages and tiles in one rank's plan, which then takes a second or two to make.
pub(super) const MAX_PIECES: f64 = (1 << 18) as f64;
/// Operands this small stay below that on any profile, so small calls pay for no estimate.
const SMALL_BYTES: usize = 16 << 20;
/// How many rows share a message, and a pass over the weight, when a whole one does not fit a stage.
pub(crate) const LONG_ROWS: usize = 16;

impl Problem {
    /// About how many messages and tiles one rank's plan has.
    pub(crate) fn rough_pieces(&self, profile: &Profile) -> f64 {
        let halves = self.operator.halves.map(|halves| halves(self));
        let (matmul, moved) =
            halves.as_ref().map_or((self, self), |own| (&own.matmul, &own.communication));
        let ranks = profile.ranks as f64;
        let message_bytes = rough_message_bytes(profile);
        if let Some(top_k) = self.top_k {
            // Weights do not travel, and a step that follows a table is cut only by columns.
            let rows = self.operands.0[0].1;
            let row_bytes = rows.cols as f64 * rows.elem.size_bytes() as f64;
            let pair_bytes =
                2.0 * top_k.pair_slots as f64 * row_bytes + 4.0 * top_k.choice_words() as f64;
            let floats = self.operands.0.iter().filter(|entry| entry.1.elem.is_float());
            let widest = floats.map(|entry| entry.1.cols).max().unwrap_or(0);
            return ranks * pair_bytes / message_bytes + widest as f64 / profile.max_tile[1] as f64;
        }
        // Only the rows that a routing names are touched.
        let most_rows = self.routing.as_ref().map_or(f64::INFINITY, |routing| {
            let spans = routing.sends.iter().chain(&routing.receives).flatten();
            spans.map(|span| span.len as f64).sum()
        });
        let elems = |x: Matrix| most_rows.min(x.rows as f64) * x.cols as f64;
        let messages = |x: Matrix| {
            let elem_bytes = x.elem.size_bytes() as f64;
            // Long rows of a factor travel once for each strip of fp32 sums that fills a message.
            let is_long = x.cols as f64 * elem_bytes > message_bytes;
            let weight = self.operands.weight().filter(|weight| is_long && weight.rows == x.cols);
            let sums_bytes =
                weight.map_or(0.0, |weight| (4 * LONG_ROWS) as f64 * weight.cols as f64);
            elems(x) * elem_bytes / message_bytes * (ranks * sums_bytes / message_bytes).max(1.0)
        };
        let messages = moved.operands.0.iter().map(|entry| messages(entry.1)).fold(0.0, f64::max);
        let results = matmul.operands.0.iter().filter(|entry| entry.0.access != Access::Read);
        if self.operands.weight().is_none() {
            // It has no tiles. A rank that is alone has no messages either, but copies in chunks.
            let chunks =
                |x: Matrix| elems(x) * x.elem.size_bytes() as f64 / profile.chunk_bytes as f64;
            return results.map(|entry| chunks(entry.1)).fold(messages, f64::max) + self.runs();
        }
        let ring = self.unpack_ring(profile);
        let tile_cols = ring.map_or(profile.max_tile[1], |ring| ring.cols);
        let tiles = |x: Matrix| {
            let rows = most_rows.min(x.rows as f64);
            (rows / profile.max_tile[0] as f64).ceil() * x.cols.div_ceil(tile_cols) as f64
        };
        results.map(|entry| tiles(entry.1)).fold(self.runs(), f64::max) + messages
    }

    /// The runs of rows that a routing sends or receives, whichever are more. Each takes a step.
    fn runs(&self) -> f64 {
        let sides = self.routing.iter().flat_map(|routing| [&routing.sends, &routing.receives]);
        let runs = sides.map(|side| side.iter().flatten().filter(|span| span.len > 0).count());
        runs.max().unwrap_or(0) as f64
    }

    /// Refuses a problem whose plan would take too much time and memory to make.
    pub(crate) fn check_plan_size(&self, profile: impl FnOnce() -> Profile) -> Result<(), Error> {
        if self.operands.0.iter().all(|entry| entry.1.size_bytes() <= SMALL_BYTES) {
            return check_pieces(self.runs());
        }
        check_pieces(self.rough_pieces(&profile()))
    }
}

/// The same for a plan that only moves that many bytes.
pub(crate) fn check_transfer(size_bytes: f64, profile: &Profile) -> Result<(), Error> {
    check_pieces(size_bytes / rough_message_bytes(profile))
}

fn rough_message_bytes(profile: &Profile) -> f64 {
    match profile.ranks {
        1 => f64::INFINITY,
        ranks => (profile.bank_bytes / (6 * ranks)).min(profile.chunk_bytes) as f64,
    }
}

fn check_pieces(pieces: f64) -> Result<(), Error> {
    match pieces {
        ..=MAX_PIECES => Ok(()),
        _ => Err(Error::TooLarge(format!(
            "it would take about {pieces:.0} messages and tiles, but may take at most \
             {MAX_PIECES}: split it, or raise SHMEM_OPS_WORKSPACE_MB if that is small"
        ))),
    }
}
