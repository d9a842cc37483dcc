use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use crate::pool::Pool;

#[test]
fn every_task_runs_once_whether_workers_spin_or_sleep() {
    for threads in [1, 2, 5] {
        let pool = Pool::new(threads).unwrap();
        for tasks in 0..200 {
            let mut counts = vec![0; tasks];
            pool.for_chunks(&mut counts, 1, |index, count| count[0] += index + 1);
            assert!(counts.into_iter().eq(1..=tasks));
            if tasks % 50 == 0 {
                std::thread::sleep(Duration::from_millis(5));
            }
        }
    }
}

#[test]
fn a_panic_reaches_the_caller_and_the_pool_lives_on() {
    let pool = Pool::new(3).unwrap();
    for bad in [0, 29] {
        assert!(catch_unwind(AssertUnwindSafe(|| pool.run(30, |task| assert_ne!(task, bad)))).is_err());
    }
    let mut done = [false; 30];
    pool.for_chunks(&mut done, 4, |_, done| done.fill(true));
    assert_eq!(done, [true; 30]);
}

#[test]
fn the_other_threads_do_the_share_of_a_slow_one() {
    let (pool, done) = (Pool::new(2).unwrap(), AtomicUsize::new(0));
    for slow in [0, 20] {
        done.store(0, Ordering::SeqCst);
        pool.run(40, |task| {
            // The first task of a thread's share ends only after all others. Giving up keeps a failure from hanging.
            let start = Instant::now();
            while task == slow && done.load(Ordering::SeqCst) < 39 {
                assert!(start.elapsed() < Duration::from_secs(60), "the rest of its share was left to wait");
                std::thread::yield_now();
            }
            done.fetch_add(1, Ordering::SeqCst);
        });
        assert_eq!(done.load(Ordering::SeqCst), 40);
    }
}
