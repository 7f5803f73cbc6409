use super::operand::Layout::{self, *};
use super::operand::{INPUTS, OUTPUTS, Operand, encode};
use super::{FLOATS, Random};
use crate::mat::pieces;
use crate::{Elem, Tile, engines};

#[derive(Debug)]
struct Case {
    a: Operand,
    b: Operand,
    addend: Option<Operand>,
    c: Operand,
}

/// Eighths up to 2: thousands of their products sum exactly in f32, in any order.
fn eighths(random: &mut Random) -> f32 {
    (random.below(33) as f32 - 16.0) / 8.0
}

impl Case {
    /// Draws the layouts of `a`, `b` and `c` from those given, and the other types freely.
    fn new(
        random: &mut Random,
        elem: Elem,
        (m, k, n): (usize, usize, usize),
        [a, b, c]: [&[Layout]; 3],
        value: fn(&mut Random) -> f32,
    ) -> Self {
        let (addend_elem, c_elem) = (random.pick(&FLOATS), random.pick(&FLOATS));
        Self {
            a: Operand::any(random, elem, (m, k), a).filled(|| value(random)),
            b: Operand::any(random, elem, (k, n), b).filled(|| value(random)),
            addend: (random.below(3) > 0).then(|| {
                Operand::any(random, addend_elem, (m, n), INPUTS).filled(|| value(random))
            }),
            c: Operand::any(random, c_elem, (m, n), c),
        }
    }

    fn tile(&self) -> Tile<'_> {
        let addend = self.addend.as_ref().map(Operand::mat);
        Tile { a: self.a.mat(), b: self.b.mat(), addend, c: self.c.mat_mut() }
    }

    /// Each element of the result in f64, row by row.
    fn reference(&self) -> Vec<f64> {
        let k = self.a.mat().cols().len();
        let a: Vec<f32> = self.a.indices().map(|(i, p)| self.a.get(i, p)).collect();
        let n = self.b.mat().cols().len();
        let b: Vec<f32> = (0..n * k).map(|at| self.b.get(at % k, at / k)).collect();
        let element = |(i, j): (usize, usize)| {
            let pairs = a[i * k..][..k].iter().zip(&b[j * k..][..k]);
            let sum = pairs.fold(0.0, |sum, (&a, &b)| sum + f64::from(a) * f64::from(b));
            sum + self.addend.as_ref().map_or(0.0, |addend| f64::from(addend.get(i, j)))
        };
        self.c.indices().map(element).collect()
    }

    fn check(mut self, is_right: impl Fn(&Operand, (usize, usize), f64) -> bool) {
        let reference = self.reference();
        // One engine's sequential form has the kernel that only such forms use for floats.
        let sequential = engines()[reference.len() % engines().len()].batch_invariant();
        for engine in engines().iter().chain([&sequential]) {
            engine.matmul(self.tile());
            for ((i, j), &wanted) in self.c.indices().zip(&reference) {
                let (name, got) = (engine.name(), self.c.get(i, j));
                assert!(
                    is_right(&self.c, (i, j), wanted),
                    "{name} ({i}, {j}): {got} != {wanted} in {self:?}"
                );
            }
            self.c.assert_gaps_intact();
        }
    }

    fn check_exactly(self) {
        self.check(|c, (i, j), wanted| c.bytes(i, j) == encode(c.elem, wanted as f32));
    }
}

const DENSE: &[Layout] = &[RowMajor, ColMajor];

/// One shape for each kernel, with ragged edges.
const KINDS: [(usize, usize, usize); 9] = [
    (7, 467, 11),
    (2, 291, 70),
    (70, 67, 3),
    (15, 131, 81),
    (21, 171, 23),
    (50, 33, 71),
    (53, 261, 66),
    (13, 9, 50),
    (5, 3, 7),
];

/// Each kind of shape with each type and each pair of input layouts.
fn for_each_kind(
    layouts: &[Layout],
    mut visit: impl FnMut(Elem, (usize, usize, usize), [&[Layout]; 3]),
) {
    for (elem, shape) in FLOATS.into_iter().flat_map(|elem| KINDS.map(|shape| (elem, shape))) {
        for (a, b) in layouts.iter().flat_map(|&a| layouts.iter().map(move |&b| (a, b))) {
            visit(elem, shape, [&[a], &[b], layouts]);
        }
    }
}

#[test]
fn any_shape_and_layout_rounds_once() {
    let random = &mut Random(1);
    for _ in 0..1500 {
        let (elem, shape) =
            (random.pick(&FLOATS), (random.len(110), random.len(330), random.len(110)));
        let inputs = random.pick(&[INPUTS, DENSE]);
        Case::new(random, elem, shape, [inputs, inputs, OUTPUTS], eighths).check_exactly();
    }
}

#[test]
fn problems_larger_than_a_block() {
    let random = &mut Random(2);
    let long = [
        (101, 4500, 35),
        (20, 40, 4200),
        (3, 4201, 9),
        (5, 8203, 7),
        (8, 530, 1550),
        (1, 2071, 19),
        (43, 2100, 45),
        (32, 2100, 33),
        (48, 1100, 49),
        (2, 2100, 13),
        (2, 1100, 70),
        (1, 40, 8300),
        (38, 9, 600),
        (50, 1101, 67),
        (49, 20, 1100),
        (530, 5, 540),
    ];
    for (elem, shape) in FLOATS.into_iter().flat_map(|elem| long.map(|shape| (elem, shape))) {
        for b in DENSE {
            Case::new(random, elem, shape, [DENSE, &[*b], DENSE], eighths).check_exactly();
        }
    }
}

#[test]
fn more_sums_than_the_scratch_memory_holds() {
    let layouts: [&[Layout]; 3] = [&[RowMajor], &[RowMajor], &[RowMajor]];
    Case::new(&mut Random(7), Elem::F32, (12_400, 513, 32), layouts, eighths).check_exactly();
}

#[test]
fn nan_and_infinity_reach_only_their_row_and_column() {
    let random = &mut Random(3);
    for_each_kind(DENSE, |elem, (m, k, n), layouts| {
        for special in [f32::INFINITY, f32::NEG_INFINITY, f32::NAN] {
            let mut case = Case::new(random, elem, (m, k, n), layouts, eighths);
            // The last elements are the ones next to the padding.
            case.a.set(m - 1, k - 1, special);
            case.b.set(random.pick(&[0, k - 1]), n - 1, special);
            case.check_exactly();
        }
    });
}

#[test]
fn full_precision_inputs_accumulate_in_f32() {
    let random = &mut Random(4);
    for_each_kind(DENSE, |elem, shape @ (m, k, n), layouts| {
        // Nothing cancels among positive values, so the error is relative to the result.
        let mut case = Case::new(random, elem, shape, layouts, |random| random.bits() as f32 / 4e9);
        case.c = Operand::any(random, Elem::F32, (m, n), DENSE);
        let tolerance = (k + 1) as f64 * f64::from(f32::EPSILON);
        case.check(|c, (i, j), wanted| {
            (f64::from(c.get(i, j)) - wanted).abs() <= wanted * tolerance
        });
    });
}

#[test]
fn a_batch_invariant_engine_adds_in_the_order_of_k() {
    let random = &mut Random(10);
    let value = |random: &mut Random| random.bits() as f32 / 2e9 - 1.0;
    let long = [(3, 4300, 35), (30, 2300, 33), (50, 1101, 19)];
    for round in 0..150 {
        let any = (random.len(70), random.len(150), random.len(90));
        let shape @ (m, k, n) = long.get(round / 3).copied().unwrap_or(any);
        let inputs = random.pick(&[INPUTS, DENSE, &[ColMajor]]);
        let mut case =
            Case::new(random, FLOATS[round % 3], shape, [INPUTS, inputs, OUTPUTS], value);
        let mut sums = Operand::new(random, Elem::F32, (m, n), RowMajor);
        let mut cut = Operand::new(random, case.c.elem, (m, n), RowMajor);
        for engine in engines().iter().map(|engine| engine.batch_invariant()) {
            let whole @ Tile { a, b, addend, .. } = case.tile();
            engine.matmul(whole);
            // The same in other tiles, which take other kernels, and in two slices of K.
            let (height, middle) = (random.pick(&[1, 2, 7, 40]), random.below(k / 2 + 1) * 2);
            for rows in pieces(0..m, height.max(m / 4)) {
                let first = Tile {
                    a: a.block(0..m, 0..middle),
                    b: b.block(0..middle, 0..n),
                    addend,
                    c: sums.mat_mut(),
                };
                let (a, b) = (a.block(0..m, middle..k), b.block(middle..k, 0..n));
                let second = Tile { a, b, addend: Some(sums.mat()), c: cut.mat_mut() };
                [first, second]
                    .iter()
                    .for_each(|tile| engine.matmul(tile.block(rows.clone(), 0..n)));
            }
            for (i, j) in cut.indices() {
                assert_eq!(cut.get(i, j), case.c.get(i, j), "{} in {case:?}", engine.name());
            }
            [&mut case.c, &mut sums, &mut cut].into_iter().for_each(Operand::assert_gaps_intact);
        }
    }
}

#[test]
fn offsets_past_31_bits() {
    let random = &mut Random(5);
    for shape in KINDS {
        for [ab, c] in [[FarRows, FarCols], [FarCols, FarRows]] {
            Case::new(random, Elem::BF16, shape, [&[ab], &[ab], &[c]], eighths).check_exactly();
        }
    }
}

#[test]
#[should_panic(expected = "one K")]
fn mismatched_depths_panic() {
    let case = Case::new(&mut Random(6), Elem::F32, (4, 4, 4), [DENSE; 3], eighths);
    engines()[0].matmul(Tile { b: case.b.mat().block(0..3, 0..4), ..case.tile() });
}
