//! Several regions seen as one, so that a list of tensors travels in as few messages as one does.

use smallvec::SmallVec;

use crate::builder::{Builder, Channel};
use crate::ir::{Block, Elem, Epilogue, Reduction, Region, Span};

/// Regions of one height, side by side.
#[derive(Clone, PartialEq)]
pub struct Chain {
    /// Each with its first column in the chain.
    links: SmallVec<[(usize, Region); 1]>,
    pub size: Block,
    pub elem: Elem,
}

impl From<Region> for Chain {
    fn from(region: Region) -> Self {
        Self::new(region.height(), region.elem, [region])
    }
}

impl Chain {
    pub fn new(rows: usize, elem: Elem, regions: impl IntoIterator<Item = Region>) -> Self {
        let (mut links, mut cols) = (SmallVec::new(), 0);
        for region in regions.into_iter().filter(|region| region.width() > 0) {
            links.push((cols, region));
            cols += region.width();
        }
        Self { links, size: Block::sized(rows, cols), elem }
    }

    pub fn size_bytes(&self) -> usize {
        self.size.elems() * self.elem.size_bytes()
    }

    /// Its first region, which is all of a part that lies within one.
    pub fn region(&self) -> Region {
        self.links[0].1
    }

    /// A block of it, less what lies past its last column.
    pub fn part(&self, Block { rows, cols }: Block) -> Self {
        let first = self.links.partition_point(|(start, link)| start + link.width() <= cols.start);
        let links = self.links[first..].iter().take_while(|link| link.0 < cols.end());
        let parts = links.map(|&(start, link)| {
            let (from, to) = (cols.start.max(start), cols.end().min(start + link.width()));
            link.part(Block { rows, cols: Span { start: from - start, len: to - from } })
        });
        Self::new(rows.len, self.elem, parts)
    }

    /// Fills a stage with it.
    pub fn pack(&self, plan: &mut Builder, stage: Region) {
        for (block, link) in self.blocks() {
            plan.pack(link, stage.part(block));
        }
    }

    /// Delivers it to the peer `to`.
    pub fn send(&self, plan: &mut Builder, channel: Channel, round: usize, to: usize) {
        let message = plan.outbox(channel, round, to, self.size);
        self.pack(plan, message);
        plan.send(channel, round, to, message);
    }

    /// Delivers it to every peer.
    pub fn broadcast(&self, plan: &mut Builder, channel: Channel, round: usize) {
        let message = plan.stage(channel, round, self.size);
        self.pack(plan, message);
        plan.broadcast(channel, round, message);
    }

    /// Fills it with the message of the peer `from`, and releases that.
    pub fn receive(&self, plan: &mut Builder, channel: Channel, round: usize, from: usize) {
        let message = plan.receive(channel, round, from, self.size);
        self.assign(plan, &message.into());
        plan.release(channel, round, from);
    }

    /// Copies `src` to it.
    pub fn assign(&self, plan: &mut Builder, src: &Self) {
        for block in self.common_blocks(std::slice::from_ref(src)) {
            plan.copy(src.part(block).region(), self.part(block).region());
        }
    }

    /// Combines `parts` into it, in that order.
    pub fn reduce(&self, plan: &mut Builder, parts: &[Self], reduction: Reduction) {
        for block in self.common_blocks(parts) {
            let parts: Vec<_> = parts.iter().map(|part| part.part(block).region()).collect();
            plan.reduce(&parts, reduction, Epilogue::default(), self.part(block).region());
        }
    }

    fn blocks(&self) -> impl Iterator<Item = (Block, Region)> {
        self.links.iter().map(|&(start, link)| (link.block.at_origin().right(start), link))
    }

    /// The blocks that lie within one region of each chain.
    fn common_blocks(&self, others: &[Self]) -> Vec<Block> {
        let starts = others.iter().chain([self]).flat_map(|chain| &chain.links).map(|link| link.0);
        let mut edges: Vec<_> = starts.chain([self.size.cols.len]).collect();
        edges.sort_unstable();
        edges.dedup();
        let cols = edges.windows(2).map(|pair| Span { start: pair[0], len: pair[1] - pair[0] });
        cols.map(|cols| Block { cols, ..self.size }).collect()
    }
}
