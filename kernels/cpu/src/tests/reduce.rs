use super::operand::Layout::*;
use super::operand::{INPUTS, OUTPUTS, Operand, encode};
use super::{FLOATS, Random};
use crate::Elem;
use crate::engine::isas;

fn check(parts: &[Operand], divisor: f32, addend: Option<&Operand>, mut dst: Operand) {
    let mats: Vec<_> = parts.iter().map(Operand::mat).collect();
    let element = |(i, j)| {
        let mean = parts.iter().map(|part| part.get(i, j)).reduce(|a, b| a + b).unwrap() / divisor;
        encode(dst.elem, addend.map_or(mean, |addend| mean + addend.get(i, j)))
    };
    let reference: Vec<_> = dst.indices().map(element).collect();
    for isa in isas() {
        isa.reduce(&mats, divisor, addend.map(Operand::mat), dst.mat_mut());
        for ((i, j), wanted) in dst.indices().zip(&reference) {
            let name = isa.name();
            assert_eq!(
                dst.bytes(i, j),
                wanted,
                "{name} ({i}, {j}): {parts:?} + {addend:?} to {dst:?}"
            );
        }
        dst.assert_gaps_intact();
    }
}

#[test]
fn sums_in_order_and_rounds_once() {
    let random = &mut Random(1);
    for round in 0..600 {
        let count = if round % 50 == 0 { 64 } else { 1 + random.below(4) };
        let shape = (random.len(40), random.len(150));
        let input = |random: &mut Random| {
            let elem = random.pick(&FLOATS);
            let operand = Operand::any(random, elem, shape, INPUTS);
            // Random bits bring NaNs, infinities and denormals; like magnitudes expose the order.
            match round % 2 {
                0 => operand.filled(|| random.bits() as f32 / 1e9 - 2.0),
                _ => operand.with_random_bits(random),
            }
        };
        let parts: Vec<_> = (0..count).map(|_| input(random)).collect();
        let addend = (random.below(2) == 0).then(|| input(random));
        let (divisor, elem) = (random.pick(&[1.0, 3.0]), random.pick(&FLOATS));
        check(&parts, divisor, addend.as_ref(), Operand::any(random, elem, shape, OUTPUTS));
    }
}

#[test]
fn rounds_ties_overflows_zeros_and_nans() {
    let random = &mut Random(2);
    let lows = [0, 0x0FFF, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x8001, 0xF000, 0xFFFF];
    let shape = (lows.len(), 1 << 16);
    let mut part = Operand::new(random, Elem::F32, shape, RowMajor);
    for (i, j) in part.indices() {
        part.bytes_mut(i, j).copy_from_slice(&((j as u32) << 16 | lows[i]).to_ne_bytes());
    }
    for elem in FLOATS {
        check(std::slice::from_ref(&part), 1.0, None, Operand::new(random, elem, shape, RowMajor));
    }
}

#[test]
fn may_overwrite_an_input() {
    for isa in isas() {
        let [sum, other] = [RowMajor, ColMajor].map(|layout| {
            Operand::new(&mut Random(3), Elem::BF16, (19, 75), layout).filled(|| 1.0)
        });
        isa.reduce(&[other.mat(), sum.mat()], 1.0, Some(sum.mat()), sum.mat_mut());
        isa.reduce(&[sum.mat(), other.mat()], 1.0, None, sum.mat_mut());
        assert!(sum.indices().all(|(i, j)| sum.get(i, j) == 4.0), "{}", isa.name());
    }
}
