use super::operand::Layout::{self, *};
use super::operand::{INPUTS, OUTPUTS, Operand, encode};
use super::{FLOATS, Random};
use crate::mat::pieces;
use crate::{Elem, GroupScales, Tile, engines};

/// A tile of depth `k` that starts at `first_row` of a weight.
#[derive(Debug)]
struct Case {
    a: Operand,
    b: Operand,
    scales: Operand,
    addend: Option<Operand>,
    c: Operand,
    has_zeros: bool,
    group_rows: usize,
    first_row: usize,
}

impl Case {
    fn new(
        random: &mut Random,
        (m, k, n): (usize, usize, usize),
        [group_rows, first_row]: [usize; 2],
        layouts: &[Layout],
        value: fn(&mut Random) -> f32,
    ) -> Self {
        let (b_elem, byte_rows) = random.pick(&[(Elem::I8, 1), (Elem::Bytes(1), 2)]);
        let rows = |unit: usize| if k == 0 { 0 } else { (first_row % unit + k).div_ceil(unit) };
        let has_zeros = random.pick(&[false, true]);
        let b =
            Operand::any(random, b_elem, (rows(byte_rows), n), layouts).with_random_bits(random);
        let mut floats = |shape, layouts: &[&[Layout]]| {
            let (elem, layouts) = (random.pick(&FLOATS), random.pick(layouts));
            Operand::any(random, elem, shape, layouts).filled(|| value(random))
        };
        let usual: &[&[Layout]] = &[INPUTS, &[RowMajor]];
        Self {
            a: floats((m, k), usual),
            b,
            scales: floats((rows(group_rows), if has_zeros { 2 * n } else { n }), usual),
            addend: Some(floats((m, n), usual)).filter(|_| (m + n) % 3 > 0),
            c: floats((m, n), &[OUTPUTS]),
            has_zeros,
            group_rows,
            first_row,
        }
    }

    fn operands(&self) -> (Tile<'_>, GroupScales<'_>) {
        let Self { has_zeros, group_rows, first_row, .. } = *self;
        let addend = self.addend.as_ref().map(Operand::mat);
        let tile = Tile { a: self.a.mat(), b: self.b.mat(), addend, c: self.c.mat_mut() };
        (tile, GroupScales { values: self.scales.mat(), has_zeros, group_rows, first_row })
    }

    fn weight(&self, p: usize, j: usize) -> f64 {
        let half = self.first_row % 2 + p;
        let q = match self.b.elem {
            Elem::I8 => f64::from(self.b.bytes(p, j)[0] as i8),
            _ => f64::from(self.b.bytes(half / 2, j)[0] >> (half % 2 * 4) & 15) - 8.0,
        };
        let group = (self.first_row % self.group_rows + p) / self.group_rows;
        let get = |col| f64::from(self.scales.get(group, col));
        if self.has_zeros { q * get(2 * j) + get(2 * j + 1) } else { q * get(j) }
    }

    /// The values are such that every sum is exact in f32.
    fn check_exactly(mut self) {
        let ((_, k), (_, n)) = (self.a.mat().shape(), self.c.mat().shape());
        let a: Vec<_> = self.a.indices().map(|(i, p)| f64::from(self.a.get(i, p))).collect();
        let b: Vec<_> = (0..n * k).map(|at| self.weight(at % k, at / k)).collect();
        let element = |(i, j): (usize, usize)| {
            let sum = a[i * k..][..k].iter().zip(&b[j * k..]).fold(0.0, |sum, (a, b)| sum + a * b);
            let addend = self.addend.as_ref().map_or(0.0, |addend| addend.get(i, j));
            encode(self.c.elem, (sum + f64::from(addend)) as f32)
        };
        let expected: Vec<_> = self.c.indices().map(element).collect();
        for engine in engines().iter().flat_map(|&engine| [engine, engine.batch_invariant()]) {
            let (tile, scales) = self.operands();
            engine.matmul_quantised(tile, scales);
            for ((i, j), bytes) in self.c.indices().zip(&expected) {
                assert_eq!(self.c.bytes(i, j), bytes, "{} ({i}, {j}) in {self:?}", engine.name());
            }
            self.c.assert_gaps_intact();
        }
    }
}

fn halves(random: &mut Random) -> f32 {
    (random.below(9) as f32 - 4.0) / 2.0
}

#[test]
fn any_shape_layout_and_group_is_exact() {
    let random = &mut Random(11);
    for _ in 0..400 {
        // Kernels for few rows need groups that consist of whole words, or of whole vectors.
        let unit = random.pick(&[1, 8, 32]);
        let groups = [unit * (1 + random.below(5)), unit * random.below(4)];
        let m = [1 + random.below(4), random.len(45)][random.below(2)];
        let shape = (m, unit * random.below(1 + 290 / unit), random.len(70));
        let layouts = random.pick(&[INPUTS, &[ColMajor], &[ColMajor, RowMajor]]);
        Case::new(random, shape, groups, layouts, halves).check_exactly();
    }
}

#[test]
fn problems_larger_than_a_block() {
    let random = &mut Random(12);
    for shape @ (_, k, _) in [(2, 8448, 5), (1, 64, 4130), (25, 2560, 9), (50, 1280, 19)] {
        for (group_rows, layout) in [(k, ColMajor), (96, ColMajor), (8, ColMajor), (32, RowMajor)] {
            Case::new(random, shape, [group_rows, 0], &[layout], halves).check_exactly();
        }
    }
}

/// Where the CPU multiplies pairs of bf16, these scale the sums and not the weights.
#[test]
fn rows_of_bf16_in_groups_of_whole_lines() {
    let random = &mut Random(14);
    let large = [(50, 130, 70), (13, 32, 300), (3, 66, 5), (3, 66, 5), (16, 1, 4100)];
    let small = Vec::from_iter((0..120).map(|_| (random.len(59), random.len(6), random.len(90))));
    for (m, units, n) in small.into_iter().chain(large) {
        let unit = random.pick(&[32, 128, 128]);
        let shape @ (_, k, _) = (m, unit * units, n);
        let groups = [unit * random.pick(&[1, 2, 3, 4, 200]), unit * random.below(4)];
        let case = Case::new(random, shape, groups, &[ColMajor, ColMajor, RowMajor], halves);
        let a = Operand::any(random, Elem::BF16, (m, k), INPUTS).filled(|| halves(random));
        Case { a, ..case }.check_exactly();
    }
}

#[test]
fn scales_and_zeros_keep_all_their_bits() {
    let random = &mut Random(15);
    let value = |random: &mut Random| random.bits() as f32 / 2e9 - 1.0;
    for m in [1, 3, 7, 20, 50].repeat(4) {
        let case = Case::new(random, (m, 128, 21), [64, 0], &[ColMajor], value);
        let mut made =
            |elem, shape| Operand::any(random, elem, shape, &[RowMajor]).filled(|| value(random));
        let [a, c] = [made(Elem::BF16, (m, 128)), made(Elem::F32, (m, 21))];
        let scales = made(Elem::F32, case.scales.mat().shape());
        let case = Case { a, scales, c, addend: None, ..case };
        for engine in engines().iter().flat_map(|&engine| [engine, engine.batch_invariant()]) {
            let (tile, scales) = case.operands();
            engine.matmul_quantised(tile, scales);
            for (i, j) in case.c.indices() {
                let terms = (0..128).map(|p| f64::from(case.a.get(i, p)) * case.weight(p, j));
                let (sum, size) = (terms.clone().sum::<f64>(), terms.map(f64::abs).sum::<f64>());
                let error = (f64::from(case.c.get(i, j)) - sum).abs();
                assert!(error <= 1e-6 * size, "{} ({i}, {j}) in {case:?}", engine.name());
            }
        }
    }
}

#[test]
fn a_batch_invariant_engine_gives_a_row_the_same_bits_in_any_tile() {
    let random = &mut Random(13);
    for _ in 0..12 {
        let value = |random: &mut Random| random.bits() as f32 / 2e9 - 1.0;
        let case = Case::new(random, (40, 320, 20), [64, 0], &[ColMajor, RowMajor], value);
        let ((tile, scales), c) = (case.operands(), &case.c);
        for engine in engines().iter().map(|engine| engine.batch_invariant()) {
            let [whole, parts] = [40, random.pick(&[1, 3, 11])].map(|height| {
                for rows in pieces(0..40, height) {
                    engine.matmul_quantised(tile.block(rows, 0..20), scales);
                }
                Vec::from_iter(c.indices().map(|(i, j)| c.get(i, j)))
            });
            assert_eq!(whole, parts, "{} in {case:?}", engine.name());
        }
    }
}
