use super::operand::{INPUTS, OUTPUTS, Operand, encode};
use super::{FLOATS, Random};
use crate::{Axis, Elem, MAX_INT8_DEPTH, Mat, MatMut, Scales, Tile, engines};

/// Every engine must give the very bits of `(sum * row scale) * column scale + addend`.
fn check(random: &mut Random, (m, k, n): (usize, usize, usize)) {
    let a = Operand::any(random, Elem::I8, (m, k), INPUTS).with_random_bits(random);
    let b = Operand::any(random, Elem::I8, (k, n), INPUTS).with_random_bits(random);
    let elem = random.pick(&FLOATS);
    let mut floats = |elem, shape| {
        let operand = Operand::any(random, elem, shape, INPUTS);
        (random.below(4) > 0).then(|| operand.filled(|| random.below(2000) as f32 / 9e4 - 0.01))
    };
    let [rows, cols] = [(m, 1), (1, n)].map(|shape| floats(Elem::F32, shape));
    let addend = floats(elem, (m, n));
    let mut c = Operand::any(random, elem, (m, n), OUTPUTS);

    let int = |x: &Operand, i, j| i32::from(x.bytes(i, j)[0] as i8);
    let expected = |(i, j)| {
        let sum: i32 = (0..k).map(|p| int(&a, i, p) * int(&b, p, j)).sum();
        let scale = |x: &Option<Operand>, i, j| x.as_ref().map_or(1.0, |x| x.get(i, j));
        let scaled = sum as f32 * scale(&rows, i, 0) * scale(&cols, 0, j);
        encode(elem, addend.as_ref().map_or(scaled, |addend| scaled + addend.get(i, j)))
    };
    let expected: Vec<_> = c.indices().map(expected).collect();
    for engine in engines() {
        let [addend, rows, cols] = [&addend, &rows, &cols].map(|x| x.as_ref().map(Operand::mat));
        let tile = Tile { a: a.mat(), b: b.mat(), addend, c: c.mat_mut() };
        engine.matmul_int8(tile, Scales { rows, cols });
        for ((i, j), bytes) in c.indices().zip(&expected) {
            assert_eq!(c.bytes(i, j), bytes, "{}: {a:?} @ {b:?} at {i}, {j}", engine.name());
        }
        c.assert_gaps_intact();
    }
}

#[test]
fn any_shape_and_layout_is_exact() {
    let random = &mut Random(8);
    for _ in 0..300 {
        let shape = (random.len(70), random.len(150), random.len(90));
        check(random, shape);
    }
}

#[test]
fn several_blocks_are_exact() {
    let random = &mut Random(9);
    for shape in
        [(50, 4099, 17), (3, 8200, 150), (14, 1450, 53), (7, 5, 2100), (2100, 4, 7)].repeat(3)
    {
        check(random, shape);
    }
}

#[test]
fn the_deepest_product_does_not_overflow() {
    let (one, depth) = (Axis::strided(1, 1), Axis::strided(MAX_INT8_DEPTH, 0));
    for (engine, y) in engines().iter().flat_map(|engine| [(engine, i8::MIN), (engine, i8::MAX)]) {
        let (y, mut c) = ([y], [0.0_f32]);
        let (a, b) = (Mat::new(&[i8::MIN], one, depth), Mat::new(&y, depth, one));
        let tile = Tile { a, b, addend: None, c: MatMut::new(&mut c, one, one) };
        engine.matmul_int8(tile, Scales::default());
        assert_eq!(c[0], (-128 * i64::from(y[0]) * MAX_INT8_DEPTH as i64) as f32);
    }
}
