//! Repeats the resume command that an agent prints at exit, with sandrun in front. As printed, it would run unconfined.

use crate::config::approval_data::list_resume_commands;
use crate::text::format_command_line;
use std::ffi::OsString;
use std::path::Path;

const SESSION_ID_LENGTHS: std::ops::RangeInclusive<usize> = 8..=64;
/// Codex exits with this line at a `!COMMAND` if it has no `local` environment, and prints no resume command.
const CODEX_SHELL_ERROR: &str = "thread/shellCommand failed in TUI";
const CODEX_SHELL_EXPLANATION: &str =
    "Codex exits at `!COMMAND`, which it cannot run apart from its login; ask the model, or use another terminal";

/// The lines to print at exit. The parameters are those of `format_resume_hint`.
pub(super) fn list_exit_hints(launcher_arguments: &[OsString], output_tail: &[u8]) -> Vec<String> {
    let output = String::from_utf8_lossy(output_tail);
    if !output.trim_end().lines().next_back().is_some_and(|line| line.contains(CODEX_SHELL_ERROR)) {
        return Vec::from_iter(format_resume_hint(launcher_arguments, output_tail));
    }
    let prefix = split_at_program(launcher_arguments).filter(|(_, program_name)| *program_name == "codex");
    let hint = prefix.map(|(prefix, _)| format!("to resume in the sandbox: {prefix} resume --last"));
    [CODEX_SHELL_EXPLANATION.into()].into_iter().chain(hint).collect()
}

/// Returns the command line up to the program, and the program's file name.
fn split_at_program(launcher_arguments: &[OsString]) -> Option<(String, &str)> {
    let program_index = launcher_arguments.iter().position(|argument| argument == "--")? + 1;
    let program_name = Path::new(launcher_arguments.get(program_index)?).file_name()?.to_str()?;
    Some((format_command_line(&launcher_arguments[..=program_index]), program_name))
}

/// `launcher_arguments` is sandrun's own command line, and `output_tail` the end of the command's terminal output.
fn format_resume_hint(launcher_arguments: &[OsString], output_tail: &[u8]) -> Option<String> {
    let (prefix, program_name) = split_at_program(launcher_arguments)?;
    let output = String::from_utf8_lossy(output_tail);
    let mut commands = list_resume_commands().iter();
    let (command, option) =
        commands.find_map(|command| Some((command, command.strip_prefix(program_name)?.strip_prefix(' ')?)))?;
    // Codex follows the command with a second one, `codex resume --all`.
    let mut remainders = output.rmatch_indices(command.as_str()).map(|(offset, _)| &output[offset + command.len()..]);
    let session_argument = remainders.find_map(parse_session_argument)?;
    Some(format!("to resume in the sandbox: {prefix} {option}{session_argument}"))
}

/// Returns the separator and the session id that `text` starts with. The sandbox wrote the id, and the user will paste
/// it into a shell.
fn parse_session_argument(text: &str) -> Option<&str> {
    let is_id_character = |character: char| character.is_ascii_alphanumeric() || "-_".contains(character);
    let session_id = text.strip_prefix([' ', '='])?.split(|character| !is_id_character(character)).next()?;
    let is_valid = SESSION_ID_LENGTHS.contains(&session_id.len()) && !session_id.starts_with('-');
    is_valid.then(|| &text[..=session_id.len()])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_plain_id_after_the_resume_command_of_the_program_is_repeated() {
        let arguments = ["sandrun", "--deny", "Read(a)", "--", "/bin/claude", "prompt"].map(OsString::from);
        let format_hint = |output: &str| format_resume_hint(&arguments, output.as_bytes());
        assert_eq!(
            format_hint("\x1b[2mclaude --resume 0123-abcd\x1b[22m; rm file\r\n").unwrap(),
            "to resume in the sandbox: sandrun --deny 'Read(a)' -- /bin/claude --resume 0123-abcd"
        );
        for output in ["codex resume 0123-abcd", "claude --resume --dangerous-flag", "claude --resume $(command)"] {
            assert_eq!(format_hint(output), None, "{output}");
        }
    }
}
