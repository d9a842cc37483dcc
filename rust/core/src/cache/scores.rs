//! Smoothing and ranking a score for each position.

use std::ops::Range;

/// The mean over `width` positions around each, with zeros beyond the ends.
pub fn pooled(scores: &[f32], width: usize) -> Vec<f64> {
    let around = |index: usize| &scores[index.saturating_sub(width / 2)..scores.len().min(index + width / 2 + 1)];
    (0..scores.len()).map(|index| around(index).iter().copied().map(f64::from).sum::<f64>() / width as f64).collect()
}

/// Of equal scores, the later position is the better.
pub fn best_first(scores: &[f64], positions: Range<usize>) -> impl Iterator<Item = usize> {
    let mut order: Vec<_> = positions.collect();
    order.sort_unstable_by(|&a, &b| scores[b].total_cmp(&scores[a]).then(b.cmp(&a)));
    order.into_iter()
}
