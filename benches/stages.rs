//! Times the mask and the n-gram searches alone: `cargo bench --bench stages`.

use std::cell::LazyCell;
use std::hint::black_box;
use std::time::Duration;

use criterion::{Criterion, criterion_group, criterion_main};
use infer_prof_core::decode::draft::{Batch, Search, Text};
use infer_prof_core::decode::mask::Automaton;
use infer_prof_core::kernels::Isa;

const VOCAB: usize = 262_144;
const ROWS: usize = 16;
const PROMPT: usize = 131_072;

fn isa() -> Isa {
    Isa::select(std::env::var("INFER_PROF_ISA").ok().as_deref()).unwrap()
}

/// Each state has about `tokens` edges, to the next few states. The last is the goal.
fn transitions(states: i64, tokens: usize, vocab: usize) -> Vec<[i64; 3]> {
    let mut rng = fastrand::Rng::with_seed(0);
    let mut edges = Vec::new();
    for state in 0..states {
        let mut picked: Vec<_> = (0..tokens).map(|_| rng.i64(0..vocab as i64)).collect();
        picked.sort_unstable();
        picked.dedup();
        edges.extend(picked.into_iter().map(|token| [state, token, (state + rng.i64(1..4)).min(states - 1)]));
    }
    edges
}

fn mask(criterion: &mut Criterion) {
    let (isa, mut group) = (isa(), criterion.benchmark_group("mask"));
    for (name, tokens) in [("sparse", 8), ("dense", 2 * VOCAB)] {
        let automaton =
            LazyCell::new(|| Automaton::from_transitions(&transitions(4, tokens, VOCAB), &[3], VOCAB).unwrap());
        let mut logits: Vec<_> = (0..VOCAB).map(|_| fastrand::f32()).collect();
        let allowed = || automaton.allowed(black_box(0), black_box(50), &[]);
        group.bench_function(format!("{name}/look_up"), |bencher| bencher.iter(allowed));
        group.bench_function(format!("{name}/argmax"), |bencher| bencher.iter(|| allowed().argmax(isa, &logits)));
        group.bench_function(format!("{name}/apply"), |bencher| bencher.iter(|| allowed().apply(isa, &mut logits)));
        group.bench_function(format!("{name}/cold"), |bencher| {
            bencher.iter(|| {
                automaton.clear_cache();
                allowed()
            })
        });
    }
    let edges = transitions(10_000, 8, 151_643);
    group.bench_function("build", |bencher| bencher.iter(|| Automaton::from_transitions(&edges, &[9_999], 151_643)));
}

/// Each step appends a new random token to every row, so the queries move as they do in a decode loop.
fn draft(criterion: &mut Criterion) {
    let (mut rng, mut group) = (fastrand::Rng::with_seed(42), criterion.benchmark_group("draft"));
    let mut tokens = |count: usize| (0..count).map(|_| rng.u32(10..500)).collect::<Vec<_>>();
    let texts: Vec<_> = (0..ROWS).map(|_| Text::new(tokens(PROMPT), tokens(64), 3).unwrap()).collect();
    let batch = || Batch::new(texts.clone(), vec![10; ROWS], ROWS);
    for (name, search) in [("plain", Search::Plain), ("simd", Search::Simd(isa())), ("index", Search::Index)] {
        group.bench_function(name, |bencher| {
            bencher.iter_custom(|steps| {
                let mut batch = batch();
                batch.draft(search, None);
                Duration::from_secs_f64((0..steps).map(|_| batch.timed(&tokens(ROWS), search, None)).sum())
            })
        });
    }
    group.bench_function("build_index", |bencher| {
        bencher.iter_custom(|builds| Duration::from_secs_f64((0..builds).map(|_| batch().rebuild_index()).sum()))
    });
}

criterion_group! {
    name = benches;
    config = Criterion::default()
        .sample_size(10)
        .warm_up_time(Duration::from_millis(200))
        .measurement_time(Duration::from_secs(1));
    targets = mask, draft
}
criterion_main!(benches);
