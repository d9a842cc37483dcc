//! Loops that do nothing but read or write, to find the machine's bandwidth.

use std::hint::black_box;

use bytemuck::cast;

use super::isa::{Isa, LANES, Simd, with_simd};

/// How far ahead of a lone stream lines are asked for. Several streams share this out.
const LEAD_BYTES: usize = 2048;

pub type Line = [u32; LANES];

/// Reads the lines as `STREAMS` streams side by side, and returns a sum that depends on all of them.
pub fn read<const STREAMS: usize>(isa: Isa, lines: &[Line], prefetch: bool) -> u32 {
    #[inline(always)]
    fn streams<S: Simd, const STREAMS: usize, const PREFETCH: bool>(s: S, lines: &[Line]) -> u32 {
        // Streams that lie whole pages apart would compete for the same sets of a cache.
        let length = (lines.len() / STREAMS).saturating_sub(if lines.len() > 1 << 14 { 21 } else { 0 });
        let mut sums = [s.splat_bits(0); STREAMS];
        for index in 0..length {
            for (stream, sum) in sums.iter_mut().enumerate() {
                // SAFETY: `STREAMS * length` lines exist.
                let line = unsafe { lines.get_unchecked(stream * length + index) };
                if PREFETCH {
                    s.prefetch(line.as_ptr().cast::<u8>().wrapping_add(LEAD_BYTES / STREAMS));
                }
                *sum = s.add_int(*sum, cast(*line));
            }
        }
        let all = bytemuck::cast_slice::<_, u32>(&sums).iter().chain(lines[STREAMS * length..].as_flattened());
        all.fold(0, |total, &lane| total.wrapping_add(lane))
    }
    match prefetch {
        true => with_simd!(isa, |s| streams::<_, STREAMS, true>(s, lines)),
        false => with_simd!(isa, |s| streams::<_, STREAMS, false>(s, lines)),
    }
}

pub fn write(isa: Isa, lines: &mut [Line]) {
    // Hidden, so that the loop does not become a `memset`, which may bypass the caches.
    let value = black_box(f32::NEG_INFINITY.to_bits());
    with_simd!(isa, |s| {
        for line in lines {
            s.prefetch(line.as_ptr().cast::<u8>().wrapping_add(LEAD_BYTES / 2));
            *line = cast(s.splat_bits(value));
        }
    })
}

/// Drops the lines from every cache. Where a program can't ask for that, it does nothing.
pub fn evict(lines: &[Line]) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: the lines are readable, the instruction is chosen by what the CPU has, and it changes no value.
    unsafe {
        use std::arch::x86_64::*;
        // The old instruction waits for each line in turn.
        let has_quick = __cpuid(0).eax >= 7 && __cpuid_count(7, 0).ebx >> 23 & 1 == 1;
        for line in lines {
            match has_quick {
                true => std::arch::asm!("clflushopt [{}]", in(reg) line, options(nostack, preserves_flags)),
                false => _mm_clflush(line.as_ptr().cast()),
            }
        }
        _mm_mfence();
    }
    #[cfg(all(target_arch = "aarch64", target_os = "linux"))]
    // SAFETY: the lines are readable, Linux allows the instruction, and it changes no value.
    unsafe {
        lines.iter().for_each(|line| std::arch::asm!("dc civac, {}", in(reg) line, options(nostack, preserves_flags)));
        std::arch::asm!("dsb sy", options(nostack, preserves_flags));
    }
    let _ = lines;
}
