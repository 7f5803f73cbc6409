//! The bytes of a strided view.

use std::ops::Range;

use serde::{Deserialize, Serialize};

/// Runs of adjacent bytes, one for each index into `dims`. Packed, they follow in row-major order.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Runs {
    /// Where the first starts.
    pub offset_bytes: usize,
    /// The length of each.
    pub run_bytes: usize,
    /// The size and the stride in bytes of each dimension, outermost first.
    pub dims: Vec<(usize, usize)>,
}

impl Runs {
    /// Their length when packed. It saturates.
    pub fn len_bytes(&self) -> usize {
        self.dims.iter().fold(self.run_bytes, |bytes, dim| bytes.saturating_mul(dim.0))
    }

    /// The distance from the start of the first to the end of the last. It saturates.
    pub(crate) fn span_bytes(&self) -> usize {
        let reach =
            |&(size, stride): &(usize, usize)| size.saturating_sub(1).saturating_mul(stride);
        self.dims.iter().map(reach).fold(self.run_bytes, usize::saturating_add)
    }

    /// Visits the bytes `packed`, which must be within [`Self::len_bytes`], a run at a time. It
    /// gives their distance from the first run's start, and their range counted from `packed`'s.
    pub(crate) fn visit(&self, packed: Range<usize>, mut visit: impl FnMut(usize, Range<usize>)) {
        let (&(row_runs, stride_bytes), outer) = self.dims.split_last().unwrap_or((&(1, 0), &[]));
        let mut at = packed.start;
        while at < packed.end {
            let (run, mut skip_bytes) = (at / self.run_bytes, at % self.run_bytes);
            let locate = |(index, bytes), &(size, stride): &(usize, usize)| {
                (index / size, bytes + index % size * stride)
            };
            let (_, row_bytes) = outer.iter().rfold((run / row_runs, 0), locate);
            for column in run % row_runs..row_runs {
                let end = packed.end.min(at.saturating_add(self.run_bytes - skip_bytes));
                visit(
                    row_bytes + column * stride_bytes + skip_bytes,
                    at - packed.start..end - packed.start,
                );
                (at, skip_bytes) = (end, 0);
                if at == packed.end {
                    break;
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_range_of_the_packed_bytes_is_found() {
        let runs = Runs { offset_bytes: 0, run_bytes: 2, dims: vec![(2, 100), (2, 30), (3, 4)] };
        let starts = [0, 30, 100, 130].into_iter().flat_map(|row| [row, row + 4, row + 8]);
        let all: Vec<_> = starts.flat_map(|start| [start, start + 1]).collect();
        assert_eq!((runs.len_bytes(), runs.span_bytes()), (24, 140));
        for (start, end) in (0..=24).flat_map(|end| (0..=end).map(move |start| (start, end))) {
            let mut seen = Vec::new();
            runs.visit(start..end, |offset, range| {
                assert_eq!(range.start, seen.len());
                seen.extend(offset..offset + range.len());
            });
            assert_eq!(seen, all[start..end]);
        }
    }
}
