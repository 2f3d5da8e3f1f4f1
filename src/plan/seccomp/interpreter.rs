//! A classic BPF interpreter for tests. It uses the kernel's `seccomp_data` layout, and no constant of the assembler.

use libc::*;

/// `AUDIT_ARCH_X86_64` or `AUDIT_ARCH_AARCH64`: the ELF machine, with the 64-bit and little-endian flags.
pub(super) const NATIVE_ARCH: u32 =
    0xc000_0000 | if cfg!(target_arch = "x86_64") { EM_X86_64 } else { EM_AARCH64 } as u32;

/// Returns the action of `program` for one syscall.
pub(super) fn run_program(program: &[sock_filter], arch: u32, number: u32, args: [u64; 6]) -> u32 {
    let load_word = |offset: u32| match offset as usize {
        offset if offset == std::mem::offset_of!(seccomp_data, nr) => number,
        offset if offset == std::mem::offset_of!(seccomp_data, arch) => arch,
        offset => {
            let args_offset = offset - std::mem::offset_of!(seccomp_data, args);
            (args[args_offset / 8] >> (args_offset % 8 * 8)) as u32
        }
    };
    let mut program_counter = 0;
    let mut accumulator = 0;
    loop {
        let sock_filter { code, jt, jf, k } = program[program_counter];
        let get_jump_offset = |is_true| usize::from(if is_true { jt } else { jf });
        program_counter += 1;
        match u32::from(code) {
            code if code == BPF_RET | BPF_K => return k,
            code if code == BPF_LD | BPF_W | BPF_ABS => accumulator = load_word(k),
            code if code == BPF_ALU | BPF_AND | BPF_K => accumulator &= k,
            code if code == BPF_JMP | BPF_JA => program_counter += k as usize,
            code if code == BPF_JMP | BPF_JEQ | BPF_K => program_counter += get_jump_offset(accumulator == k),
            code if code == BPF_JMP | BPF_JGE | BPF_K => program_counter += get_jump_offset(accumulator >= k),
            code => panic!("unsupported BPF opcode {code:#x}"),
        }
    }
}
