//! Whether tensors share memory. An exact answer is a hard problem, so these err towards "yes".
//! They do see that blocks, or slices with one step, of one dense tensor are apart.

use super::strided::Tensor;

impl Tensor {
    /// Whether two of its elements may be at one address.
    pub fn may_overlap_itself(&self) -> bool {
        let mut levels: Vec<_> = self.levels_bytes().collect();
        levels.sort_unstable();
        // Each dimension must step over all that the finer ones reach.
        let step = |reach_bytes: usize, (stride_bytes, len): (usize, usize)| {
            (stride_bytes > reach_bytes).then(|| reach_bytes + (len - 1) * stride_bytes)
        };
        !self.shape.contains(&0) && levels.into_iter().try_fold(0, step).is_none()
    }

    /// Whether it may share an element with `other`.
    pub fn may_overlap(&self, other: &Self) -> bool {
        // Addresses that differ modulo some period differ. Strides are the periods worth trying.
        let are_apart = |period_bytes: usize| {
            let [own, others] = [self, other].map(|tensor| tensor.data.addr() % period_bytes);
            let gap_bytes = (period_bytes + others - own) % period_bytes;
            self.extent_bytes(period_bytes) <= gap_bytes
                && other.extent_bytes(period_bytes) <= period_bytes - gap_bytes
        };
        let strides_bytes = self.levels_bytes().chain(other.levels_bytes()).map(|level| level.0);
        let mut periods_bytes = [1 << 62].into_iter().chain(strides_bytes.filter(|&n| n > 0));
        self.device == other.device
            && !self.shape.contains(&0)
            && !other.shape.contains(&0)
            && !periods_bytes.any(are_apart)
    }

    /// Whether each of its elements is the one of `other` with the same indices.
    pub fn is_same_view(&self, other: &Self) -> bool {
        (self.data, self.dtype, &self.shape) == (other.data, other.dtype, &other.shape)
            && self.levels_bytes().eq(other.levels_bytes())
    }

    /// How far it reaches, modulo the period.
    fn extent_bytes(&self, period_bytes: usize) -> usize {
        let spans = self.levels_bytes().map(|(stride, len)| stride % period_bytes * (len - 1));
        spans.sum::<usize>() + self.dtype.elem.size_bytes()
    }

    /// The stride and length of each dimension that has several indices.
    fn levels_bytes(&self) -> impl Iterator<Item = (usize, usize)> {
        let levels = self.strides_elems.iter().zip(&self.shape).filter(|level| *level.1 > 1);
        levels.map(|(stride_elems, &len)| (stride_elems * self.dtype.elem.size_bytes(), len))
    }
}
