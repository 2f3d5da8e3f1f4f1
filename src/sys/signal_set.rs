//! Converts a signal set to and from numbers. nix's iterator omits the real-time signals.

use nix::sys::signal::SigSet;

pub fn list_signal_numbers(set: &SigSet) -> Vec<i32> {
    // SAFETY: `set` is initialized, and is only read.
    (1..=libc::SIGRTMAX()).filter(|number| unsafe { libc::sigismember(set.as_ref(), *number) } == 1).collect()
}

/// Ignores a number that is not a valid signal.
pub fn build_signal_set(numbers: &[i32]) -> SigSet {
    let mut set: libc::sigset_t = *SigSet::empty().as_ref();
    for number in numbers {
        // SAFETY: `set` is initialized, and `sigaddset` validates `number`.
        unsafe { libc::sigaddset(&mut set, *number) };
    }
    // SAFETY: `set` was initialized by `sigemptyset`.
    unsafe { SigSet::from_sigset_t_unchecked(set) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn real_time_signals_survive_a_round_trip() {
        let numbers = [libc::SIGHUP, libc::SIGRTMAX()];
        assert_eq!(list_signal_numbers(&build_signal_set(&numbers)), numbers);
    }
}
