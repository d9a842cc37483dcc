//! Keeps a worker off the CPU of the thread that woke it.
//!
//! In a virtual machine Linux takes a halted CPU for a busy one, and wakes a thread beside its waker. The two then
//! take turns on one core until the load balancer notices, which can outlast a whole request.

/// The CPU that this thread runs on, where the system tells.
pub fn current_cpu() -> Option<usize> {
    // SAFETY: the call has no arguments and no effects.
    #[cfg(target_os = "linux")]
    return usize::try_from(unsafe { libc::sched_getcpu() }).ok();
    #[cfg(not(target_os = "linux"))]
    None
}

/// Moves this thread to any other CPU that it may use, and leaves it as free to move as it was.
#[cfg(target_os = "linux")]
pub fn leave(cpu: usize) {
    let size = size_of::<libc::cpu_set_t>();
    // SAFETY: zeros are an empty set, each call gets a whole set with its size, and `cpu` is checked to lie in one.
    unsafe {
        let mut allowed: libc::cpu_set_t = std::mem::zeroed();
        if cpu < 8 * size && libc::sched_getaffinity(0, size, &mut allowed) == 0 {
            let mut others = allowed;
            libc::CPU_CLR(cpu, &mut others);
            if libc::sched_setaffinity(0, size, &others) == 0 {
                libc::sched_setaffinity(0, size, &allowed);
            }
        }
    }
}

#[cfg(not(target_os = "linux"))]
pub fn leave(_cpu: usize) {}
