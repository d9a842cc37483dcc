use crate::decode::mask::Automaton;
use crate::kernels::Isa;

/// By trying every path.
fn reaches(edges: &[[i64; 3]], goals: &[i64], state: i64, tokens: usize) -> bool {
    let mut nexts: Vec<_> = edges.iter().filter(|edge| edge[0] == state).map(|edge| edge[2]).collect();
    nexts.sort_unstable();
    nexts.dedup();
    goals.contains(&state) || (tokens > 0 && nexts.into_iter().any(|next| reaches(edges, goals, next, tokens - 1)))
}

#[test]
fn masks_and_their_argmax_match_brute_force() {
    for seed in 0..24 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let (vocab, share) = ([7, 1100, 1536][seed as usize % 3], [0.002, 0.3, 0.95, 1.0][seed as usize % 4]);
        let (goals, stop) = ([5], rng.u32(..vocab as u32));
        let mut edges = Vec::new();
        for (state, token) in (0..6).flat_map(|state| (0..vocab as i64).map(move |token| (state, token))) {
            let next = (state + rng.i64(-2..2)).clamp(0, 5);
            edges.extend((rng.f64() < share && token != i64::from(stop)).then_some([state, token, next]));
        }
        rng.shuffle(&mut edges);
        let automaton = Automaton::from_transitions(&edges, &goals, vocab).unwrap();
        // Few distinct values, so that the best is often tied.
        let logits: Vec<_> = (0..vocab).map(|_| rng.u8(..200) as f32 - 100.0).collect();
        for (state, remaining) in (0..6).flat_map(|state| (0..6).map(move |remaining| (state, remaining))) {
            let fits = [0, 1, 2, 3, 4, 5].map(|next| remaining > 0 && reaches(&edges, &goals, next, remaining - 1));
            let mut expected = vec![f32::NEG_INFINITY; vocab];
            let allowed = edges.iter().filter(|edge| edge[0] == state && fits[edge[2] as usize]).map(|edge| edge[1]);
            for token in allowed.map(|token| token as usize).chain((state == 5).then_some(stop as usize)) {
                expected[token] = logits[token];
            }
            let largest = expected.iter().copied().fold(f32::NEG_INFINITY, f32::max);
            let best = expected.iter().position(|&logit| logit == largest && logit.is_finite());
            for isa in Isa::under_test() {
                let (stops, mut got) = ([stop], logits.clone());
                let allowed = automaton.allowed(state as usize, remaining, &stops);
                allowed.apply(isa, &mut got);
                assert_eq!(got, expected, "{} {seed} {state} {remaining}", isa.name());
                assert_eq!(allowed.argmax(isa, &logits).unwrap(), best.map(|best| best as u32));
                if let Some(token) = expected.iter().rposition(|logit| logit.is_finite()) {
                    got[token] = f32::NAN;
                    assert!(allowed.argmax(isa, &got).is_err());
                }
            }
            assert_eq!(automaton.check_budget(remaining).is_ok(), reaches(&edges, &goals, 0, remaining));
        }
    }
}

#[test]
fn bad_automata_are_named() {
    for (result, cause) in [
        (Automaton::from_transitions(&[[0, 1, 1], [0, 1, 2]], &[1], 2), "deterministic"),
        (Automaton::from_transitions(&[[0, 2, 1]], &[1], 2), "outside the vocabulary"),
        (Automaton::from_transitions(&[[0, 1, -1]], &[1], 2), "out of range"),
        (Automaton::from_transitions(&[[0, 1, i64::MAX]], &[1], 2), "too large"),
    ] {
        let message = result.err().expect(cause).to_string();
        assert!(message.contains(cause), "{message}");
    }
}
