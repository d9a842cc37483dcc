//! What the machine can do, measured with the engine's own threads and pages, and the CPU's best instructions.

use std::hint::black_box;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use crate::cost::Kind;
use crate::error::{Error, Result};
use crate::kernels::Isa;
use crate::kernels::peaks::Instruction;
use crate::kernels::probe::{self, Line};
use crate::memory::{Arena, Region};
use crate::pool::Pool;
use crate::timing::Stopwatch;

/// Long enough to hide the pool's wake-up and the clock.
const SAMPLE: Duration = Duration::from_millis(20);

/// The ways of reading. No one of them is the best on every CPU, or at every size.
const WAYS: [fn(Isa, &[Line]) -> u32; 5] = [
    |isa, lines| probe::read::<1>(isa, lines, true),
    |isa, lines| probe::read::<2>(isa, lines, true),
    |isa, lines| probe::read::<4>(isa, lines, true),
    |isa, lines| probe::read::<4>(isa, lines, false),
    |isa, lines| probe::read::<8>(isa, lines, true),
];

/// Random lines, an equal share for each thread. Untouched pages would all be one page of zeros, which stays in the cache.
fn random_lines(pool: &Pool, bytes: usize) -> Result<Region> {
    let bytes = bytes - bytes % (size_of::<Line>() * pool.threads());
    if bytes == 0 {
        return Err(Error::Input("There are too few bytes to measure. Ask for 64 or more a thread.".into()));
    }
    let mut arena = Arena::new(bytes)?;
    let mut region = arena.take(bytes);
    pool.for_chunks(&mut region, 1 << 20, |index, part| fastrand::Rng::with_seed(index as u64).fill(part));
    arena.settle();
    Ok(region)
}

fn share(region: &Region, threads: usize, thread: usize) -> &[Line] {
    let share = region.len() / threads;
    bytemuck::cast_slice(&region[thread * share..][..share])
}

/// Bytes a second while the threads together read `bytes` over and over. Each sample is the best way of reading.
pub fn read_bandwidth(pool: &Pool, bytes: usize, repeat: usize, watch: &mut Stopwatch) -> Result<Vec<f64>> {
    let (isa, threads, region) = (Isa::available()[0], pool.threads(), &random_lines(pool, bytes)?);
    let mut rates = WAYS.map(|way| {
        rate(pool, move |thread, rounds| {
            for _ in 0..rounds {
                black_box(way(isa, black_box(share(region, threads, thread))));
            }
            rounds * region.len() / threads
        })
    });
    (0..repeat).map(|_| watch.poll().map(|()| rates.iter_mut().map(|rate| rate()).fold(0.0, f64::max))).collect()
}

/// Bytes a second from main memory: the threads read `bytes` once, just after they were dropped from every cache.
pub fn memory_bandwidth(pool: &Pool, bytes: usize, repeat: usize, watch: &mut Stopwatch) -> Result<Vec<f64>> {
    let (isa, threads, region) = (Isa::available()[0], pool.threads(), &random_lines(pool, bytes)?);
    let once = |way: fn(Isa, &[Line]) -> u32| {
        pool.run(threads, |thread| probe::evict(share(region, threads, thread)));
        let start = Instant::now();
        pool.run(threads, |thread| _ = black_box(way(isa, black_box(share(region, threads, thread)))));
        region.len() as f64 / start.elapsed().as_secs_f64()
    };
    (0..repeat).map(|_| watch.poll().map(|()| WAYS.map(once).into_iter().fold(0.0, f64::max))).collect()
}

/// Bytes a second while one thread fills `bytes` over and over with ordinary stores, which go through the caches.
pub fn write_bandwidth(bytes: usize, repeat: usize, watch: &mut Stopwatch) -> Result<Vec<f64>> {
    let (isa, bytes) = (Isa::available()[0], bytes.max(1).next_multiple_of(size_of::<Line>()));
    let (region, pool) = (Mutex::new(Arena::new(bytes)?.take(bytes)), Pool::new(1)?);
    let mut rate = rate(&pool, |_, rounds| {
        let mut region = region.lock().expect("filling does not panic");
        for _ in 0..rounds {
            probe::write(isa, black_box(bytemuck::cast_slice_mut(&mut region)));
        }
        rounds * bytes
    });
    // The first round takes the page faults.
    rate();
    (0..repeat).map(|_| watch.poll().map(|()| rate())).collect()
}

/// The CPU's fastest instruction for one kind of number.
pub struct Peak {
    pub kind: Kind,
    pub instruction: &'static str,
    /// Operations a second.
    pub samples: Vec<f64>,
}

/// For each kind, the best of all instructions that can serve it, whether or not a kernel uses them.
pub fn peak_flops(pool: &Pool, repeat: usize, watch: &mut Stopwatch) -> Result<Vec<Peak>> {
    /// So many samples show which instructions could be the best, and only those get the rest.
    const TRIALS: usize = 2;
    let mut all: Vec<_> = Instruction::available()
        .map(|instruction| (instruction, rate(pool, move |_, rounds| instruction.run(rounds)), Vec::new()))
        .collect();
    let best = |samples: &[f64]| samples.iter().copied().fold(0.0, f64::max);
    for round in 0..repeat {
        if round == TRIALS {
            let peaks = Kind::ALL.map(|kind| {
                let serving = all.iter().filter(|(instruction, ..)| instruction.serves(kind));
                (kind, serving.map(|(.., samples)| best(samples)).fold(0.0, f64::max))
            });
            all.retain(|(instruction, _, samples)| {
                peaks.iter().any(|&(kind, peak)| instruction.serves(kind) && best(samples) >= 0.7 * peak)
            });
        }
        all.iter_mut().try_for_each(|(_, rate, samples)| watch.poll().map(|()| samples.push(rate())))?;
    }
    let peak = |kind| {
        let serving = all.iter().filter(|(instruction, ..)| instruction.serves(kind));
        let fastest = serving.max_by(|a, b| best(&a.2).total_cmp(&best(&b.2))).expect("f32 serves every kind");
        Peak { kind, instruction: fastest.0.name, samples: fastest.2.clone() }
    };
    Ok(Kind::ALL.map(peak).into())
}

/// A function that samples the rate of `work(thread, rounds)`, which returns the amount that it did.
fn rate<'a>(pool: &'a Pool, work: impl Fn(usize, usize) -> usize + Sync + 'a) -> impl FnMut() -> f64 + 'a {
    let mut rounds = 1;
    move || {
        loop {
            let mut amounts = vec![0; pool.threads()];
            let start = Instant::now();
            pool.for_chunks(&mut amounts, 1, |thread, amount| amount[0] = work(thread, rounds));
            match start.elapsed() {
                elapsed if elapsed >= SAMPLE => return amounts.iter().sum::<usize>() as f64 / elapsed.as_secs_f64(),
                elapsed => rounds *= if elapsed < SAMPLE / 8 { 8 } else { 2 },
            }
        }
    }
}
