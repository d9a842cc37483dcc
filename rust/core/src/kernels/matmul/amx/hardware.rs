//! The real instructions. Rust has no stable intrinsics for them.

use std::arch::asm;
use std::arch::x86_64::*;
use std::mem::transmute;

use super::{Shapes, Unit};
use crate::kernels::isa::{Avx512, Features, Simd};

/// Holds this thread's tiles from its first use until it is dropped.
#[derive(Default)]
pub struct Hardware(Option<Shapes>);

#[repr(C, align(64))]
struct Configuration {
    /// The palette, and then reserved bytes.
    header: [u8; 16],
    row_bytes: [u16; 16],
    rows: [u8; 16],
}

impl Unit for Hardware {
    type Simd = Avx512<true, true>;
    /// No CPU is found to have AMX without what [`Self::Simd`] needs.
    const NEEDS: Features = Features::AMX.union(Avx512::<true>::NEEDS);

    #[inline(always)]
    unsafe fn configure(&mut self, shapes: Shapes) {
        if self.0.replace(shapes) == Some(shapes) {
            return;
        }
        let mut configuration = Configuration { header: [0; 16], row_bytes: [0; 16], rows: [0; 16] };
        configuration.header[0] = 1;
        for (tile, (rows, bytes)) in shapes.into_iter().enumerate() {
            (configuration.rows[tile], configuration.row_bytes[tile]) = (rows as u8, bytes as u16);
        }
        // SAFETY: the caller vouches for AMX and for the shapes.
        unsafe { asm!("ldtilecfg [{}]", in(reg) &configuration, options(nostack, readonly, preserves_flags)) };
    }

    #[inline(always)]
    unsafe fn zero<const T: usize>(&mut self) {
        // SAFETY: the compiler keeps nothing in tiles.
        unsafe { asm!("tilezero tmm{}", const T, options(nostack, nomem, preserves_flags)) };
    }

    #[inline(always)]
    unsafe fn load<const T: usize>(&mut self, from: *const u8, stride: usize) {
        // SAFETY: the caller vouches for the rows.
        unsafe {
            asm!("tileloadd tmm{}, [{} + {}]", const T, in(reg) from, in(reg) stride, options(nostack, readonly, preserves_flags))
        };
    }

    #[inline(always)]
    unsafe fn store<const T: usize>(&mut self, to: *mut u8, stride: usize) {
        // SAFETY: the caller vouches for the rows.
        unsafe {
            asm!("tilestored [{} + {}], tmm{}", in(reg) to, in(reg) stride, const T, options(nostack, preserves_flags))
        };
    }

    #[inline(always)]
    unsafe fn dot_bf16<const C: usize, const A: usize, const B: usize>(&mut self) {
        // SAFETY: it touches only tiles.
        unsafe {
            asm!("tdpbf16ps tmm{}, tmm{}, tmm{}", const C, const A, const B, options(nostack, nomem, preserves_flags))
        };
    }

    #[inline(always)]
    unsafe fn dot_bytes<const C: usize, const A: usize, const B: usize>(&mut self) {
        // SAFETY: it touches only tiles.
        unsafe {
            asm!("tdpbsud tmm{}, tmm{}, tmm{}", const C, const A, const B, options(nostack, nomem, preserves_flags))
        };
    }

    #[inline(always)]
    unsafe fn round_pairs([first]: [__m512; 1], [second]: [__m512; 1]) -> [__m512i; 1] {
        let order: [u16; 32] = std::array::from_fn(|place| (place / 2 + place % 2 * 16) as u16);
        // SAFETY: the caller vouches for the CPU.
        unsafe {
            let halves = transmute::<__m512bh, __m512i>(_mm512_cvtne2ps_pbh(second, first));
            [_mm512_permutexvar_epi16(bytemuck::cast(order), halves)]
        }
    }
}

impl Drop for Hardware {
    /// Tiles in use would add 8 KiB to every switch of threads, and keep the core from its deep sleep.
    fn drop(&mut self) {
        if self.0.is_some() {
            // SAFETY: the tiles were configured, so the CPU has them.
            unsafe { asm!("tilerelease", options(nostack, nomem, preserves_flags)) };
        }
    }
}
