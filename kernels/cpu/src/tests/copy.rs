use super::operand::Layout::{FarCols, FarRows};
use super::operand::{INPUTS, OUTPUTS, Operand};
use super::{FLOATS, Random};
use crate::Elem;
use crate::engine::isas;

fn check(src: &Operand, mut dst: Operand) {
    for isa in isas() {
        isa.copy(src.mat(), dst.mat_mut());
        for (i, j) in dst.indices() {
            let name = isa.name();
            assert_eq!(dst.bytes(i, j), src.bytes(i, j), "{name} ({i}, {j}): {src:?} to {dst:?}");
        }
        dst.assert_gaps_intact();
    }
}

#[test]
fn keeps_every_bit_between_any_layouts() {
    let random = &mut Random(1);
    let elems = [&FLOATS[..], &[1, 2, 4, 8, 16].map(Elem::Bytes)].concat();
    for _ in 0..2000 {
        let (elem, shape) = (random.pick(&elems), (random.len(140), random.len(140)));
        let src = Operand::any(random, elem, shape, INPUTS).with_random_bits(random);
        check(&src, Operand::any(random, elem, shape, OUTPUTS));
    }
}

#[test]
fn offsets_past_31_bits() {
    let random = &mut Random(2);
    let src = Operand::new(random, Elem::F16, (19, 35), FarRows).with_random_bits(random);
    for layout in [FarRows, FarCols] {
        check(&src, Operand::new(random, Elem::F16, (19, 35), layout));
    }
}
