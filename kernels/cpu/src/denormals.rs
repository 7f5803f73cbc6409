//! The floating-point mode, which each thread has to itself and a program may have changed.

use std::arch::asm;

/// Runs `body` without flushing denormals to zero, so that no result depends on which thread or
/// rank computed it.
pub fn with_denormals<R>(body: impl FnOnce() -> R) -> R {
    let mode = read_mode();
    if mode & FLUSH_BITS == 0 {
        return body();
    }
    write_mode(mode & !FLUSH_BITS);
    let result = body();
    write_mode(mode);
    result
}

/// MXCSR's flush-to-zero and denormals-are-zero, or FPCR's FZ and FZ16.
const FLUSH_BITS: u64 = if cfg!(target_arch = "x86_64") { 0x8040 } else { 0x108_0000 };

fn read_mode() -> u64 {
    let mut mode = 0_u64;
    // SAFETY: it only reads a register that is open to user code, into `mode`.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("stmxcsr [{}]", in(reg) &raw mut mode, options(nostack));
        #[cfg(target_arch = "aarch64")]
        asm!("mrs {}, fpcr", out(reg) mode, options(nostack));
    }
    mode
}

fn write_mode(mode: u64) {
    // SAFETY: the mode is the one that Rust expects, or the caller's own being put back.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("ldmxcsr [{}]", in(reg) &raw const mode, options(nostack));
        #[cfg(target_arch = "aarch64")]
        asm!("msr fpcr, {}", in(reg) mode, options(nostack));
    }
}
