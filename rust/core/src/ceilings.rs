//! What the machine can do, measured with the engine's own threads, pages and instructions.

use std::hint::black_box;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use crate::cost::Kind;
use crate::error::{Error, Result};
use crate::kernels::Isa;
use crate::kernels::probe::{self, Line};
use crate::memory::Arena;
use crate::pool::Pool;
use crate::timing::Stopwatch;

/// Long enough to hide the pool's wake-up and the clock.
const SAMPLE: Duration = Duration::from_millis(20);

/// Bytes a second while the threads together read `bytes` over and over. Each sample is the best way of reading.
pub fn read_bandwidth(isa: Isa, pool: &Pool, bytes: usize, repeat: usize, watch: &mut Stopwatch) -> Result<Vec<f64>> {
    let share = bytes / size_of::<Line>() / pool.threads();
    if share == 0 {
        return Err(Error::Input(format!("{bytes} bytes are too few to measure. Ask for 64 or more a thread.")));
    }
    let bytes = share * pool.threads() * size_of::<Line>();
    let mut region = Arena::new(bytes)?.take(bytes);
    // Untouched pages would all be one page of zeros, which stays in the cache.
    pool.for_chunks(&mut region, 1 << 20, |index, part| fastrand::Rng::with_seed(index as u64).fill(part));
    let lines: &[Line] = bytemuck::cast_slice(&region);
    let ways: [fn(Isa, &[Line]) -> u32; 4] = [
        |isa, lines| probe::read::<1>(isa, lines, true),
        |isa, lines| probe::read::<2>(isa, lines, true),
        |isa, lines| probe::read::<4>(isa, lines, true),
        |isa, lines| probe::read::<4>(isa, lines, false),
    ];
    let mut rates = ways.map(|way| {
        rate(pool, move |thread, rounds| {
            for _ in 0..rounds {
                black_box(way(isa, black_box(&lines[thread * share..][..share])));
            }
            rounds * share * size_of::<Line>()
        })
    });
    (0..repeat).map(|_| watch.poll().map(|()| rates.iter_mut().map(|rate| rate()).fold(0.0, f64::max))).collect()
}

/// Bytes a second while one thread fills `bytes` over and over with ordinary stores, which go through the caches.
pub fn write_bandwidth(isa: Isa, bytes: usize, repeat: usize, watch: &mut Stopwatch) -> Result<Vec<f64>> {
    let bytes = bytes.max(1).next_multiple_of(size_of::<Line>());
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

/// Operations a second for each kind of instruction that the kernel set uses.
pub fn peak_flops(isa: Isa, pool: &Pool, repeat: usize, watch: &mut Stopwatch) -> Result<Vec<(Kind, Vec<f64>)>> {
    let samples = |kind| {
        let mut rate = rate(pool, move |_, rounds| probe::compute(isa, kind, rounds));
        Ok((kind, (0..repeat).map(|_| watch.poll().map(|()| rate())).collect::<Result<_>>()?))
    };
    probe::kinds(isa).map(samples).collect()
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
