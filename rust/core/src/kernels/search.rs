//! Finding a pair of tokens in a text.

use super::isa::{Isa, Simd, with_simd};

/// Four vectors, which share one branch.
const RUN: usize = 64;

/// The first index at which `first` holds `wanted.0` and `second` holds `wanted.1`.
pub fn find_pair(isa: Isa, first: &[u32], second: &[u32], wanted: (u32, u32)) -> Option<usize> {
    assert_eq!(first.len(), second.len());
    let start = with_simd!(isa, |s| {
        let mut start = 0;
        for (a, b) in first.as_chunks::<RUN>().0.iter().zip(second.as_chunks::<RUN>().0) {
            let mut nearest = u32::MAX;
            for i in 0..RUN {
                nearest = nearest.min((a[i] ^ wanted.0) | (b[i] ^ wanted.1));
            }
            if nearest == 0 {
                break;
            }
            for line in (0..RUN).step_by(16) {
                s.prefetch(b.as_ptr().wrapping_add(line + 8 * RUN).cast());
            }
            start += RUN;
        }
        start
    });
    (start..first.len()).find(|&index| (first[index], second[index]) == wanted)
}
