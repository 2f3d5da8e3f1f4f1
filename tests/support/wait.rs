//! Polling for a condition.

use std::time::{Duration, Instant};

/// Long enough for an emulated machine.
pub const TIMEOUT: Duration = Duration::from_secs(120);

pub fn wait_until<T>(description: &str, mut condition: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(value) = condition() {
            return value;
        }
        assert!(start.elapsed() < TIMEOUT, "timed out after {TIMEOUT:?} waiting for {description}");
        std::thread::sleep(Duration::from_millis(10));
    }
}
