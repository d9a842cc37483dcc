//! Gemma 4's mixture of experts, which runs beside a layer's dense FFN.

use super::Ffn;
use super::forward::{Activations, Forward};
use crate::cost::Cost;
use crate::kernels::vector;
use crate::ops::Rows;
use crate::ops::linear::{Linear, Then};
use crate::ops::norm::Norm;
use crate::timing::Component;

pub(super) struct Experts {
    pub top_k: usize,
    pub router_norm: Norm,
    pub router: Linear,
    /// By expert.
    pub scales: Vec<f32>,
    pub ffns: Vec<Ffn>,
    pub norm: Norm,
    pub post_dense_norm: Norm,
    pub post_norm: Norm,
}

#[derive(Default)]
pub(super) struct Routing {
    /// `[rows, experts]`
    scores: Rows,
    ranked: Vec<usize>,
    /// For each expert, the rows that chose it, with the weight of its output in each.
    chosen: Vec<Vec<(usize, f32)>>,
    /// One expert's rows, and the weighted sum of all experts: `[rows, hidden]`.
    input: Rows,
    output: Rows,
    mixed: Rows,
}

impl Experts {
    /// `y = norm(y) + norm(Σ weight · expert(norm(x)))`. Only experts that a row chose are read, timed and counted.
    pub fn add_to_dense(&self, forward: &mut Forward) {
        let Forward { model, cpu, rows, watch } = forward;
        let Activations { x, h, y, wide, routing, .. } = rows;
        let cost = self.router_norm.apply(cpu, x, h) + self.router.apply(cpu, h, Then::Nothing, &mut routing.scores);
        self.route(routing);
        watch.lap(Component::MoeRouter, cost);
        watch.lap(Component::Norm, self.norm.apply(cpu, x, h));
        let Routing { chosen, input, output, mixed, .. } = routing;
        mixed.reshape(x.count(), x.width()).fill(0.0);
        for (ffn, chosen) in self.ffns.iter().zip(chosen).filter(|(_, chosen)| !chosen.is_empty()) {
            watch.rows = chosen.len();
            for (out, &(row, _)) in input.reshape(chosen.len(), h.width()).chunks_exact_mut(h.width()).zip(&*chosen) {
                out.copy_from_slice(h.row(row));
            }
            ffn.apply(cpu, model.spec.activation, input, wide, output, watch);
            for (index, &(row, weight)) in chosen.iter().enumerate() {
                vector::combine(cpu.isa, mixed.row_mut(row), output.row(index), |sum, value| sum + weight * value);
            }
            watch.lap(Component::Residual, Cost::elementwise(output.len(), 2, 3));
        }
        watch.rows = x.count();
        watch.lap(Component::Norm, self.post_dense_norm.in_place(cpu, y) + self.post_norm.in_place(cpu, mixed));
        watch.lap(Component::Residual, cpu.add(y, mixed));
    }

    /// A softmax over all experts, cut to the best and normalised again, is a softmax over the best.
    fn route(&self, Routing { scores, ranked, chosen, .. }: &mut Routing) {
        chosen.resize_with(self.ffns.len(), Vec::new);
        chosen.iter_mut().for_each(Vec::clear);
        for (row, scores) in scores.chunks_exact(self.ffns.len()).enumerate() {
            ranked.clear();
            ranked.extend(0..scores.len());
            ranked.select_nth_unstable_by(self.top_k - 1, |&a, &b| scores[b].total_cmp(&scores[a]).then(a.cmp(&b)));
            let best = &ranked[..self.top_k];
            let largest = best.iter().map(|&expert| scores[expert]).fold(f32::NEG_INFINITY, f32::max);
            let weight = |&expert: &usize| (scores[expert] - largest).exp();
            let total: f32 = best.iter().map(weight).sum();
            best.iter().for_each(|expert| chosen[*expert].push((row, weight(expert) / total * self.scales[*expert])));
        }
    }
}
