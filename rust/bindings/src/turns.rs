//! Lets Python threads take turns with a value, and lets a forked child find out that its turn would never come.

use std::process;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError, TryLockError};

use infer_prof_core::{Error, Result};

pub struct Turns<T> {
    value: Mutex<T>,
    /// The last process that was seen to be able to lock it.
    process: AtomicU32,
}

impl<T> Turns<T> {
    pub fn new(value: T) -> Self {
        Self { value: Mutex::new(value), process: AtomicU32::new(process::id()) }
    }

    pub fn is_inherited(&self) -> bool {
        self.process.load(Ordering::Relaxed) != process::id()
    }

    /// Only call this without the GIL: whoever has the turn may be waiting for that, to look for signals.
    pub fn wait(&self) -> Result<MutexGuard<'_, T>> {
        if self.is_inherited() {
            if matches!(self.value.try_lock(), Err(TryLockError::WouldBlock)) && self.is_inherited() {
                return Err(Error::Input(
                    "Another thread was using this session when the process forked. Start a new session.".into(),
                ));
            }
            self.process.store(process::id(), Ordering::Relaxed);
        }
        // What is guarded is scratch, or marks itself as broken.
        Ok(self.value.lock().unwrap_or_else(PoisonError::into_inner))
    }
}
