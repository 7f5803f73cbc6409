//! The CPU's caches and matrix units.

#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::{_MM_HINT_T0, _MM_HINT_T1, _mm_prefetch, CpuidResult};
use std::sync::LazyLock;

use crate::Elem;

pub(crate) const CACHE_LINE_BYTES: usize = 64;

/// Asks for a cache line that will be needed in a while. Any address will do.
#[inline(always)]
pub(crate) fn prefetch(address: *const u8) {
    prefetch_into::<2>(address);
}

/// The same for one that will be needed within a few hundred cycles.
#[inline(always)]
pub(crate) fn prefetch_soon(address: *const u8) {
    prefetch_into::<1>(address);
}

#[inline(always)]
fn prefetch_into<const LEVEL: usize>(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 CPU has the instruction, and it never faults.
    unsafe {
        match LEVEL {
            1 => _mm_prefetch::<_MM_HINT_T0>(address.cast()),
            _ => _mm_prefetch::<_MM_HINT_T1>(address.cast()),
        }
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: every AArch64 CPU has the instruction, and it never faults.
    unsafe {
        std::arch::asm!(
            "prfm pldl{level}keep, [{address}]",
            level = const LEVEL,
            address = in(reg) address,
            options(nostack, readonly, preserves_flags),
        );
    }
    let _ = address;
}

/// The size of one core's level 2 cache, or a common size where the CPU does not say.
pub(crate) fn l2_bytes() -> usize {
    static L2_BYTES: LazyLock<usize> = LazyLock::new(|| {
        #[cfg(target_arch = "x86_64")]
        if let size_kib @ 1.. = cpuid(0x8000_0006, 0).ecx >> 16 {
            return size_kib as usize * 1024;
        }
        1 << 20
    });
    *L2_BYTES
}

/// Whether Intel made the CPU.
pub(crate) fn is_intel() -> bool {
    static IS_INTEL: LazyLock<bool> = LazyLock::new(|| {
        #[cfg(target_arch = "x86_64")]
        if cpuid(0, 0).ebx.to_le_bytes() == *b"Genu" {
            return true;
        }
        false
    });
    *IS_INTEL
}

/// Whether `memcpy` beats a loop that fetches ahead, as on Ice Lake and unlike on Skylake.
pub(crate) fn has_fast_string_moves() -> bool {
    static HAS_FSRM: LazyLock<bool> = LazyLock::new(|| {
        #[cfg(target_arch = "x86_64")]
        if cpuid(0, 0).eax >= 7 && cpuid(7, 0).edx & (1 << 4) != 0 {
            return true;
        }
        false
    });
    *HAS_FSRM
}

/// The types that the CPU has matrix instructions for.
pub(crate) fn matrix_unit_elems() -> Vec<Elem> {
    let units: [(Elem, bool); _] = [
        #[cfg(target_arch = "x86_64")]
        (Elem::BF16, has_amx() && cpuid(7, 0).edx & (1 << 22) != 0),
        #[cfg(target_arch = "x86_64")]
        (Elem::F16, has_amx() && cpuid(7, 1).eax & (1 << 21) != 0),
        #[cfg(target_arch = "aarch64")]
        (Elem::BF16, std::arch::is_aarch64_feature_detected!("bf16")),
    ];
    units.into_iter().filter_map(|(elem, present)| present.then_some(elem)).collect()
}

/// Whether the CPU has AMX tiles and the operating system saves them.
#[cfg(target_arch = "x86_64")]
fn has_amx() -> bool {
    const TILE_STATE: u64 = 0b11 << 17;
    is_x86_feature_detected!("avx512f")
        && cpuid(7, 0).edx & (1 << 24) != 0
        // SAFETY: AVX-512 is only detected where XSAVE is enabled.
        && unsafe { std::arch::x86_64::_xgetbv(0) } & TILE_STATE == TILE_STATE
}

#[cfg(target_arch = "x86_64")]
#[allow(unused_unsafe, reason = "older compilers declare the intrinsic unsafe")]
fn cpuid(leaf: u32, subleaf: u32) -> CpuidResult {
    // SAFETY: every x86-64 CPU has the instruction.
    unsafe { std::arch::x86_64::__cpuid_count(leaf, subleaf) }
}
