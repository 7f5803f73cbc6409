//! Which ranks share a host.

use crate::MAX_RANKS;

/// For each rank, the first rank on its host. The default has all ranks on one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Hosts([u8; MAX_RANKS]);

impl Default for Hosts {
    fn default() -> Self {
        Self([0; MAX_RANKS])
    }
}

impl Hosts {
    /// Ranks with equal labels share a host.
    ///
    /// # Panics
    /// With more than [`MAX_RANKS`] labels.
    pub fn new<T: PartialEq>(labels: impl IntoIterator<Item = T>) -> Self {
        let (labels, mut firsts): (Vec<_>, _) = (labels.into_iter().collect(), [0; MAX_RANKS]);
        for (rank, label) in labels.iter().enumerate() {
            firsts[rank] = labels.iter().position(|other| other == label).unwrap_or(rank) as u8;
        }
        Self(firsts)
    }

    /// Whether there is more than one host.
    pub fn are_several(&self) -> bool {
        *self != Self::default()
    }

    /// The first rank on `rank`'s host, which stands for the host.
    pub fn first(&self, rank: usize) -> usize {
        self.0[rank].into()
    }

    /// Whether the two ranks share a host.
    pub fn together(&self, rank: usize, other: usize) -> bool {
        self.0[rank] == self.0[other]
    }

    /// Those of `ranks` ranks that are on `rank`'s host.
    pub fn beside(self, rank: usize, ranks: usize) -> impl Iterator<Item = usize> + Clone {
        (0..ranks).filter(move |&other| self.together(rank, other))
    }
}
