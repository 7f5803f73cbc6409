use super::operand::Layout::{FarCols, FarRows};
use super::operand::{INPUTS, OUTPUTS, Operand};
use super::{FLOATS, Random};
use crate::engine::isas;
use crate::{Axis, Elem, Mat, MatMut, copy_past_cache, copy_uncached};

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

#[test]
fn a_long_run_is_copied_whole_and_no_further() {
    let src: Vec<u8> = (0..50_000).map(|index| (index % 251) as u8 + 1).collect();
    let lens = [4097, 4160, 8191, 16_447, 40_001].into_iter();
    for (len, copy) in lens.flat_map(|len| [copy_uncached, copy_past_cache].map(|own| (len, own))) {
        let (rows, cols, mut dst) =
            (Axis::strided(1, 0), Axis::strided(len, 1), vec![0_u8; 50_000]);
        copy(Mat::new(&src[3..], rows, cols), MatMut::new(&mut dst[1..], rows, cols));
        assert_eq!(dst[1..=len], src[3..3 + len]);
        assert!(dst[0] == 0 && dst[len + 1..].iter().all(|&byte| byte == 0));
    }
}
