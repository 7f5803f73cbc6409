//! Every engine and instruction set that the CPU has, element by element against plain loops.

mod copy;
mod int8;
mod matmul;
mod operand;
mod quantised;
mod reduce;

use crate::{Axis, Elem, Mat, engines};

const FLOATS: [Elem; 3] = [Elem::F16, Elem::BF16, Elem::F32];

/// A fixed sequence of pseudo-random numbers, so that a failure repeats.
struct Random(u64);

impl Random {
    fn bits(&mut self) -> u32 {
        self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (self.0 >> 32) as u32
    }

    fn below(&mut self, end: usize) -> usize {
        ((u64::from(self.bits()) * end as u64) >> 32) as usize
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    /// A length up to `max`, with short ones and those next to a vector's as likely as long ones.
    fn len(&mut self, max: usize) -> usize {
        let choices = [self.below(14), 16 * self.below(5) + self.below(2), self.below(max + 1)];
        self.pick(&choices).min(max)
    }
}

#[test]
fn engines_end_with_the_portable_one() {
    let names: Vec<_> = engines().iter().map(|engine| engine.name()).collect();
    println!("engines: {}", names.join(" "));
    let order = ["avx512-bf16", "avx512", "avx2", "neon", "portable"];
    assert!(names.is_sorted_by_key(|name| order.iter().position(|known| known == name).unwrap()));
    assert_eq!(names.last(), Some(&"portable"));
    assert_eq!(names.contains(&"neon"), cfg!(target_arch = "aarch64"));
}

#[test]
#[should_panic(expected = "does not fit")]
fn a_view_must_fit_its_slice() {
    Mat::new(&[0u8; 6], Axis::Table(&[4, 0]), Axis::strided(3, 1));
}

#[test]
#[should_panic(expected = "does not fit")]
fn a_view_must_not_wrap_around() {
    Mat::new(&[0u8; 6], Axis::strided(3, 1 << (usize::BITS - 1)), Axis::strided(1, 1));
}
