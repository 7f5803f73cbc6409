use super::operand::Layout::{FarCols, FarRows};
use super::operand::{INPUTS, OUTPUTS, Operand};
use super::{FLOATS, Random};
use crate::Elem;
use crate::engine::isas;

#[test]
fn keeps_every_bit_between_any_layouts() {
    let random = &mut Random(1);
    let elems = [&FLOATS[..], &[1, 2, 4, 8, 16].map(Elem::Bytes)].concat();
    for round in 0..2000 {
        let (elem, shape) = (random.pick(&elems), (random.len(140), random.len(140)));
        let far = round % 50 == 0 && elem.is_float();
        let (inputs, outputs) = if far {
            (&[FarRows, FarCols][..], &[FarRows, FarCols][..])
        } else {
            (INPUTS, OUTPUTS)
        };
        let src = Operand::any(random, elem, shape, inputs).with_random_bits(random);
        let mut dst = Operand::any(random, elem, shape, outputs);
        for isa in isas() {
            isa.copy(src.mat(), dst.mat_mut());
            for (i, j) in dst.indices() {
                let name = isa.name();
                assert_eq!(
                    dst.bytes(i, j),
                    src.bytes(i, j),
                    "{name} ({i}, {j}): {src:?} to {dst:?}"
                );
            }
            dst.assert_gaps_intact();
        }
    }
}
