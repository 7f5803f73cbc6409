//! A target's rates and latencies, and what one step costs on it.

use serde::Serialize;

use crate::ir::{Core, Elem, Lane, Plan, Region, Step};

/// An NPU's cube multiplies squares of this many rows and columns, however few of them it needs.
pub const FRACTAL_SIDE: usize = 16;
/// It loads this much of each line of a factor at a time.
const SLICE_BYTES: usize = 512;
/// Its vector cores sum and scale this many elements at a time.
const PIECE_ELEMS: usize = 5 << 10;

/// Which transfers compete for a link.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Wiring {
    /// Each pair of ranks has a link.
    Pairs,
    /// Each rank has a port to a switch.
    Ports,
    /// Each host has a link, and a thread that feeds it. Ranks on one host share memory.
    Hosts,
}

/// All that the model knows about the hardware, besides the profile's counts of cores.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Machine {
    /// What a call costs before its first step.
    pub launch_s: f64,
    /// One core's arithmetic rate.
    pub flops_per_s: f64,
    /// How many times that rate it reaches with int8.
    pub int8_gain: f64,
    /// What a tile costs besides, to fill the core's pipes and drain them.
    pub tile_s: f64,
    /// The rate at which one core loads its factors, wherever they are.
    pub load_bytes_per_s: f64,
    /// Whether it multiplies meanwhile, as an NPU's pipes do. A CPU stops to pack what it loads.
    pub loads_are_hidden: bool,
    /// If so, the rate at which it stores a tile in the cache. It has room for only one.
    pub store_bytes_per_s: f64,
    /// The rate at which it moves the right factor on from L1 to L0. The left goes twice as fast.
    pub l0_bytes_per_s: f64,
    /// How long after its last byte a load into L1 can be used.
    pub load_latency_s: f64,
    /// One cube core's share of the memory's rate, for results and for what no core has read yet.
    pub memory_bytes_per_s: f64,
    /// On an NPU, how many such shares there are. The cubes that have work read with them all.
    pub memory_shares: usize,
    /// What an NPU's vector core waits for a piece's scales, which are too few to hide the latency.
    pub scales_s: f64,
    /// The rate at which one core reads what it copies or sums.
    pub copy_bytes_per_s: f64,
    /// A link's rate in one direction.
    pub link_bytes_per_s: f64,
    /// The same for an NPU's own network card, to other servers.
    pub roce_bytes_per_s: f64,
    /// How long a signal takes through that card.
    pub roce_signal_s: f64,
    /// How long a signal takes over a link.
    pub signal_s: f64,
    /// How long it takes through memory.
    pub flag_s: f64,
    /// Which transfers share a link.
    pub wiring: Wiring,
    /// How many threads take turns at a rank's lanes, unless each lane has a core.
    pub threads: Option<usize>,
}

impl Machine {
    /// An Atlas A2 card. `examples/calibrate.rs` fits it: see docs/cost-model.md.
    pub const A2: Self = Self {
        launch_s: 19.41e-6,
        flops_per_s: 12.60e12,
        int8_gain: 2.0,
        tile_s: 0.2935e-6,
        // The vendor's 162 and 128 bytes a cycle, at the clock that the arithmetic rate implies.
        load_bytes_per_s: 256e9,
        store_bytes_per_s: 202e9,
        l0_bytes_per_s: 202e9,
        // The twin's 400 cycles.
        load_latency_s: 0.253e-6,
        loads_are_hidden: true,
        // The vendor's figure.
        memory_bytes_per_s: 1.2e12 / 20.0,
        memory_shares: 20,
        // Fitted to the twin, which has two such loads under way at a time.
        scales_s: 0.2e-6,
        // Assumed: what the vendor's kernel needs of a vector core at the shortest K.
        copy_bytes_per_s: 45e9,
        link_bytes_per_s: 11.93e9,
        signal_s: 1.036e-6,
        // Assumed.
        roce_bytes_per_s: 25e9,
        roce_signal_s: 10e-6,
        flag_s: 0.5e-6,
        wiring: Wiring::Pairs,
        threads: None,
    };

    /// An Atlas A3 die, fitted in the same way.
    pub const A3: Self = Self {
        launch_s: 14.30e-6,
        flops_per_s: 12.40e12,
        tile_s: 0.3186e-6,
        memory_bytes_per_s: 1.6e12 / 24.0,
        memory_shares: 24,
        link_bytes_per_s: 90.61e9,
        signal_s: 8.053e-6,
        wiring: Wiring::Ports,
        ..Self::A2
    };

    /// A rank with one thread of a typical server, on 10 Gbit/s Ethernet. Mostly assumed.
    pub const CPU: Self = Self {
        launch_s: 10e-6,
        flops_per_s: 100e9,
        int8_gain: 2.0,
        tile_s: 1e-6,
        // Measured on an Ice Lake, as what a product in small tiles takes over a whole one.
        load_bytes_per_s: 7e9,
        loads_are_hidden: false,
        store_bytes_per_s: 0.0,
        l0_bytes_per_s: 0.0,
        load_latency_s: 0.0,
        roce_bytes_per_s: 0.0,
        roce_signal_s: 0.0,
        memory_bytes_per_s: 12e9,
        memory_shares: 0,
        scales_s: 0.0,
        copy_bytes_per_s: 6e9,
        link_bytes_per_s: 1.25e9,
        signal_s: 50e-6,
        flag_s: 0.1e-6,
        wiring: Wiring::Hosts,
        threads: Some(1),
    };
}

/// Prices the steps of one plan.
pub struct Prices<'a> {
    machine: &'a Machine,
    plan: &'a Plan,
    /// The share of the plan's loads of the weight that come from memory. The rest find it cached.
    first_loads: f64,
    /// The rate at which a cube reads from memory.
    read_bytes_per_s: f64,
}

impl<'a> Prices<'a> {
    pub fn new(machine: &'a Machine, plan: &'a Plan) -> Self {
        let steps = plan.lanes.iter().flat_map(|lane| &lane.steps);
        let loaded_bytes: usize = steps
            .map(|step| if let Step::Matmul { b, .. } = step { b.size_bytes() } else { 0 })
            .sum();
        let weight_bytes = plan.operands.weight().map_or(0, |b| b.size_bytes());
        let first_loads = (weight_bytes as f64 / loaded_bytes.max(1) as f64).min(1.0);
        let multiplies = |lane: &&Lane| lane.core == Core::Cube && !lane.steps.is_empty();
        let cubes = plan.lanes.iter().filter(multiplies).count().max(1);
        let shares = (machine.memory_shares as f64 / cubes as f64).max(1.0);
        Self { machine, plan, first_loads, read_bytes_per_s: shares * machine.memory_bytes_per_s }
    }

    /// How long a step takes if no link holds it up.
    pub fn step_s(&self, step: &Step) -> f64 {
        let machine = self.machine;
        if let Step::Norm { src, gamma, .. } = *step {
            // Two passes over each row, of which the second reads `gamma` too.
            let read_bytes = 2 * src.size_bytes() + src.height() * gamma.size_bytes();
            return read_bytes as f64 / machine.copy_bytes_per_s;
        }
        if let Step::Unpack { src, scales, dst, .. } = *step {
            // It stores more than it reads, and each piece of each group waits for its scales.
            let groups = scales.values.height().max(1);
            let pieces = groups * (dst.block.elems() / groups).div_ceil(PIECE_ELEMS);
            return (src.size_bytes() + dst.size_bytes()) as f64 / machine.copy_bytes_per_s
                + pieces as f64 * machine.scales_s;
        }
        let Step::Matmul { a, b, dst, .. } = *step else {
            let read_bytes: usize = step.reads(&self.plan.parts).map(|src| src.size_bytes()).sum();
            return read_bytes as f64 / machine.copy_bytes_per_s
                + scale_loads(step) as f64 * machine.scales_s;
        };
        let [a_bytes, b_bytes, dst_bytes] = [a, b, dst].map(|region| region.size_bytes() as f64);
        let gain = if a.elem == Elem::I8 { machine.int8_gain } else { 1.0 };
        let side = if machine.loads_are_hidden { FRACTAL_SIDE } else { 1 };
        let [rows, cols] = [dst.height(), dst.width()].map(|len| len.next_multiple_of(side) as f64);
        let flops = 2.0 * rows * cols * a.width() as f64;
        let all_cols = self.plan.operands.weight().map_or(b.width(), |all| all.cols);
        // Stages are reused too soon to leave the cache.
        let result_bytes = if dst.in_heap().is_some() { 0.0 } else { dst_bytes };
        let read_bytes = a_bytes * b.width() as f64 / all_cols as f64 + b_bytes * self.first_loads;
        let mut memory_s =
            read_bytes / self.read_bytes_per_s + result_bytes / machine.memory_bytes_per_s;
        let arithmetic_s = flops / (machine.flops_per_s * gain);
        let loads_s = (a_bytes + b_bytes) / machine.load_bytes_per_s;
        let core_s = if machine.loads_are_hidden {
            let use_s = arithmetic_s.max((a_bytes / 2.0 + b_bytes) / machine.l0_bytes_per_s);
            // Each of L1's two stages is loaded, waited for and used before it is loaded again.
            let slices = (a.width() * a.elem.size_bytes()).div_ceil(SLICE_BYTES) as f64;
            let stages_s = (loads_s + slices * machine.load_latency_s + use_s) / 2.0;
            // One pipe loads both what is cached and what is not.
            memory_s += (a_bytes + b_bytes - read_bytes).max(0.0) / machine.load_bytes_per_s;
            use_s.max(loads_s).max(stages_s) + self.exposed_store_s(a.elem, dst)
        } else {
            arithmetic_s + loads_s
        };
        machine.tile_s + core_s.max(memory_s)
    }

    /// How long an NPU's cube waits for a tile to leave L0C.
    fn exposed_store_s(&self, factors: Elem, dst: Region) -> f64 {
        /// By unit flags, the store overlaps the tile's last product and the next tile's first.
        const OVERLAPPED_DEPTH: f64 = 2.0 * 64.0;
        let (machine, elems) = (self.machine, dst.block.elems() as f64);
        if factors == Elem::I8 {
            // Its sums go to scratch memory, and without unit flags.
            return elems * Elem::I32.size_bytes() as f64 / machine.store_bytes_per_s;
        }
        let bytes_per_s =
            dst.in_heap().map_or(machine.memory_bytes_per_s, |_| machine.store_bytes_per_s);
        let overlapped_s = 2.0 * elems * OVERLAPPED_DEPTH / machine.flops_per_s;
        (dst.size_bytes() as f64 / bytes_per_s - overlapped_s).max(0.0)
    }
}

/// How many times a vector step loads scales: those of the rows and of the columns, for each piece.
fn scale_loads(step: &Step) -> usize {
    let Step::Reduce { epilogue, dst, .. } = *step else { return 0 };
    let pieces = dst.height().div_ceil((PIECE_ELEMS / dst.width().max(1)).max(1));
    pieces * [epilogue.row_scales, epilogue.col_scales].iter().flatten().count()
}
