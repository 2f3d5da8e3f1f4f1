//! What the machine that runs the tests supports, and how a test reports a missing prerequisite.

use std::io::Write;

pub const NOBODY: u32 = 65534;

pub fn is_root() -> bool {
    nix::unistd::geteuid().is_root()
}

fn print_skip(reason: &str) {
    // Writing to the descriptor bypasses the test runner's output capture.
    _ = writeln!(std::io::stderr(), "skipped in {}: {reason}", std::thread::current().name().unwrap_or("a test"));
}

/// Reports that a test, or a part of one, cannot run here. With `SANDRUN_TEST_REQUIRE_ALL` set, that fails the test.
pub fn report_skip(reason: &str) {
    assert!(
        std::env::var_os("SANDRUN_TEST_REQUIRE_ALL").is_none(),
        "SANDRUN_TEST_REQUIRE_ALL forbids a skip: {reason}"
    );
    print_skip(reason);
}

/// Reports that a test needs the guest of `scripts/test-vm`. In that guest, a skip fails the test.
pub fn report_guest_only(reason: &str) {
    assert!(!is_emulated(), "the guest lacks a prerequisite: {reason}");
    print_skip(reason);
}

/// Whether the tests run under the software emulation of `scripts/test-vm`.
pub fn is_emulated() -> bool {
    std::env::var_os("SANDRUN_TEST_EMULATED").is_some()
}

/// Returns `native_count`, or a twentieth of it under emulation.
pub fn scale_count(native_count: usize) -> usize {
    if is_emulated() { native_count.div_ceil(20) } else { native_count }
}

/// The Landlock ABI that the runs of this test use.
pub fn get_landlock_abi() -> u32 {
    sandrun::internals::plan::KernelFeatures::probe_kernel(&std::env::vars_os().collect()).unwrap().abi
}

pub fn list_test_users() -> Vec<u32> {
    if is_root() {
        return vec![NOBODY, 0];
    }
    report_skip("running a test as root needs uid 0");
    vec![nix::unistd::geteuid().as_raw()]
}
