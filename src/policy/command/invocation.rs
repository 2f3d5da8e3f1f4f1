//! Program invocations, in each form that a command rule can match.

use crate::policy::command::script::NormalizedScripts;
use crate::policy::command::shell_lexer::{is_assignment, parse_here_document, parse_script};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

const SHELLS: &[&str] = &["sh", "bash", "dash", "zsh", "ksh", "mksh", "ash", "fish"];

/// Programs that execute their arguments, each with its options that take a value.
const WRAPPERS: &[(&str, &[&str])] = &[
    ("env", &["-u", "--unset", "-C", "--chdir"]),
    ("sudo", &["-u", "-g", "-C", "-D", "--user", "--group"]),
    ("doas", &["-u"]),
    ("nice", &["-n", "--adjustment"]),
    ("ionice", &["-c", "-n"]),
    ("timeout", &["-s", "-k", "--signal", "--kill-after"]),
    (
        "xargs",
        &["-n", "-P", "-I", "-d", "-L", "-a", "-E", "-s", "--max-args", "--max-procs", "--delimiter", "--arg-file"],
    ),
    ("stdbuf", &["-i", "-o", "-e"]),
    ("time", &["-f", "-o"]),
    ("nohup", &[]),
    ("setsid", &[]),
    ("command", &[]),
    ("exec", &[]),
    ("busybox", &[]),
];

const GIT_OPTIONS_WITH_VALUE: &[&str] =
    &["-C", "-c", "--git-dir", "--work-tree", "--namespace", "--config-env", "--attr-source", "--super-prefix"];

/// Programs whose children are never agent-initiated, even if the program is the run's first command.
const BUILD_TOOLS: &[&str] = &[
    "make", "gmake", "ninja", "cmake", "meson", "cargo", "go", "npm", "npx", "pnpm", "yarn", "bun", "mvn", "gradle",
    "pip", "pip3", "uv", "tox", "pytest", "just", "rake", "bazel", "git",
];

/// Programs whose children are agent-initiated, whatever their own ancestors are.
const AGENTS: &[&str] = &["claude", "codex", "gemini", "opencode", "aider", "copilot", "owlcoda"];

/// The maximum nesting of `sh -c`, `eval` and here-documents that [`list_script_invocations`] follows.
const MAX_SCRIPT_DEPTH: usize = 4;

/// Bounds the unwrapping of one command line. A wrapper's own exec is intercepted too, so a few levels suffice.
const MAX_UNWRAP_COST: usize = 32;
const WRAPPER_COST: usize = 4;
const ASSIGNMENT_COST: usize = 1;

/// A program that is about to be executed.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Invocation {
    /// Equivalent command lines: with and without the program's directory, wrappers and git's global options.
    command_lines: Vec<String>,
    /// The `-c` arguments of the shells among those command lines.
    scripts: Vec<String>,
    /// The agent started the program, and not a script or a build tool.
    pub is_agent_initiated: bool,
    #[serde(skip)]
    normalized_scripts: OnceLock<NormalizedScripts>,
}

impl Invocation {
    /// `program_names` are the aliases of one executable: as given, and with symlinks resolved.
    pub fn new(program_names: &[&OsStr], arguments: &[OsString], is_agent_initiated: bool) -> Self {
        let arguments = Vec::from_iter(arguments.iter().map(|argument| argument.to_string_lossy()));
        let arguments = Vec::from_iter(arguments.iter().map(|argument| &**argument));
        let mut invocation = Self { is_agent_initiated, ..Self::default() };
        for program in program_names {
            invocation.add_command_lines(&program.to_string_lossy(), &arguments, 0);
        }
        invocation
    }

    /// An invocation that only rules with shell syntax can match.
    fn from_script(script: &str) -> Self {
        Self { scripts: vec![script.into()], is_agent_initiated: true, ..Self::default() }
    }

    pub(super) fn command_lines(&self) -> &[String] {
        &self.command_lines
    }

    pub fn scripts(&self) -> &[String] {
        &self.scripts
    }

    pub(super) fn get_normalized_scripts(&self) -> &NormalizedScripts {
        self.normalized_scripts.get_or_init(|| NormalizedScripts::new(&self.scripts))
    }

    /// The program name and its arguments, separated by spaces.
    pub fn to_command_line(&self) -> &str {
        self.command_lines.first().or(self.scripts.first()).map_or("", String::as_str)
    }

    /// Whether the run's first process is executing an agent, directly or through an interpreter. The agent's own rules
    /// do not apply to that invocation. `ancestors` is as for [`is_agent_initiated`].
    pub fn is_agent_launch(&self, ancestors: &[Vec<OsString>]) -> bool {
        let is_agent = |word: &str| AGENTS.contains(&get_program_name(word).as_str());
        let mut words = self.to_command_line().split(' ');
        let program = words.next().unwrap_or_default();
        ancestors.len() <= 1 && (is_agent(program) || is_interpreter(program) && words.next().is_some_and(is_agent))
    }

    fn add_command_lines(&mut self, program: &str, arguments: &[&str], unwrap_cost: usize) {
        let name = get_program_name(program);
        self.push_command_line(&name, arguments);
        self.push_command_line(program, arguments);
        if name == "git" {
            self.push_command_line("git", skip_options(arguments, |option| GIT_OPTIONS_WITH_VALUE.contains(&option)));
        } else if let Some(subcommand) = name.strip_prefix("git-") {
            self.push_command_line(&format!("git {subcommand}"), arguments);
        }
        if SHELLS.contains(&name.as_str()) {
            self.scripts.extend(find_script_argument(arguments).map(String::from));
        }
        let wrapped_command = match WRAPPERS.iter().find(|(wrapper, _)| *wrapper == name) {
            _ if name == "command" && matches!(arguments.first(), Some(&"-v" | &"-V")) => None,
            Some((_, options_with_value)) => {
                let operands = skip_options(arguments, |option| options_with_value.contains(&option));
                // The first operand of `timeout` is the duration.
                operands.get(usize::from(name == "timeout")..)
            }
            None => is_assignment(program).then_some(arguments),
        };
        if let Some([program, arguments @ ..]) = wrapped_command
            && unwrap_cost < MAX_UNWRAP_COST
        {
            let cost = if is_assignment(program) { ASSIGNMENT_COST } else { WRAPPER_COST };
            self.add_command_lines(program, arguments, unwrap_cost + cost);
        }
    }

    fn push_command_line(&mut self, program: &str, arguments: &[&str]) {
        let command_line = [&[program], arguments].concat().join(" ");
        if !self.command_lines.contains(&command_line) {
            self.command_lines.push(command_line);
        }
    }
}

/// `script` itself, for rules with shell syntax, and then each simple command in it and in its nested scripts.
///
/// `resolve_program` returns the paths of the executable that a program word names. It is called once for each word.
pub fn list_script_invocations(script: &str, resolve_program: impl Fn(&OsStr) -> Vec<PathBuf>) -> Vec<Invocation> {
    enum PendingText {
        Script(String),
        HereDocument(String),
    }
    let mut invocations = vec![Invocation::from_script(script)];
    let mut pending_texts = vec![PendingText::Script(script.into())];
    let mut resolved_programs = FxHashMap::default();
    for _ in 0..MAX_SCRIPT_DEPTH {
        for text in std::mem::take(&mut pending_texts) {
            let parsed = match &text {
                PendingText::Script(script) => parse_script(script),
                PendingText::HereDocument(body) => parse_here_document(body),
            };
            pending_texts.extend(parsed.here_documents.iter().map(|&body| PendingText::HereDocument(body.into())));
            for words in &parsed.commands {
                let [program, arguments @ ..] = &words[..] else { continue };
                let paths =
                    resolved_programs.entry(program.clone()).or_insert_with(|| resolve_program(program.as_ref()));
                let names =
                    Vec::from_iter([program.as_ref()].into_iter().chain(paths.iter().map(|path| path.as_os_str())));
                let invocation = Invocation::new(&names, &Vec::from_iter(arguments.iter().map(OsString::from)), true);
                let evaluated_text = (program == "eval").then(|| arguments.join(" "));
                pending_texts.extend(invocation.scripts.first().cloned().or(evaluated_text).map(PendingText::Script));
                invocations.push(invocation);
            }
        }
    }
    invocations
}

/// Whether a program that the last of `ancestors` executes was started by the agent, and not by a script or build tool.
/// `ancestors` are argument vectors, starting with that of the run's first command.
pub fn is_agent_initiated(ancestors: &[Vec<OsString>]) -> bool {
    let mut is_initiated = true;
    let mut has_shell_ancestor = false;
    for argument_vector in ancestors {
        let words = Vec::from_iter(argument_vector.iter().map(|word| word.to_string_lossy()));
        let words = Vec::from_iter(words.iter().map(|word| &**word));
        // npm rewrites its argument vector as one word, and a script's name follows its interpreter's.
        let names =
            Vec::from_iter(words.iter().filter_map(|word| word.split(' ').next()).take(2).map(get_program_name));
        let name = names.first().map_or("", String::as_str);
        let is_listed = |programs: &[&str]| {
            names.iter().take(1 + usize::from(is_interpreter(name))).any(|name| programs.contains(&name.as_str()))
        };
        if is_listed(AGENTS) {
            is_initiated = true;
            has_shell_ancestor = false;
        } else if SHELLS.contains(&name) {
            let arguments = words.get(1..).unwrap_or_default();
            has_shell_ancestor = true;
            is_initiated &= find_script_argument(arguments).is_some()
                || skip_options(arguments, is_shell_option_with_value).is_empty();
        } else if name != "find" && name != "sandrun" && WRAPPERS.iter().all(|(wrapper, _)| *wrapper != name) {
            is_initiated &= !has_shell_ancestor && !is_listed(BUILD_TOOLS);
        }
    }
    is_initiated
}

/// The base name of `program`, without the `-` prefix of a login shell.
fn get_program_name(program: &str) -> String {
    Path::new(program).file_name().and_then(OsStr::to_str).unwrap_or(program).trim_start_matches('-').to_owned()
}

fn is_interpreter(program_name: &str) -> bool {
    program_name == "node" || program_name.starts_with("python")
}

fn skip_options<'a>(mut words: &'a [&'a str], takes_value: impl Fn(&str) -> bool) -> &'a [&'a str] {
    while let [option, rest @ ..] = words
        && option.starts_with('-')
    {
        words = rest.get(usize::from(takes_value(option))..).unwrap_or_default();
    }
    words
}

fn is_shell_option_with_value(option: &str) -> bool {
    matches!(option, "--rcfile" | "--init-file") || !option.starts_with("--") && option.ends_with(['o', 'O'])
}

/// The first operand of a shell, if its options include `-c`.
fn find_script_argument<'a>(arguments: &'a [&'a str]) -> Option<&'a str> {
    let operands = skip_options(arguments, is_shell_option_with_value);
    let options = &arguments[..arguments.len() - operands.len()];
    operands.first().copied().filter(|_| options.iter().any(|option| !option.starts_with("--") && option.contains('c')))
}

pub fn is_shell_name(program_name: &str) -> bool {
    SHELLS.contains(&program_name)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn split_line(line: &str) -> Vec<OsString> {
        line.split(' ').map(OsString::from).collect()
    }

    #[test]
    fn command_lines_omit_wrappers_directories_and_git_options() {
        let arguments = split_line("-s KILL 5 env A=1 /usr/bin/git -C repo push");
        let invocation = Invocation::new(&["/usr/bin/timeout".as_ref()], &arguments, true);
        assert_eq!(invocation.to_command_line(), "timeout -s KILL 5 env A=1 /usr/bin/git -C repo push");
        assert!(invocation.command_lines.contains(&"git push".into()), "{invocation:?}");
    }

    #[test]
    fn nested_scripts_and_program_aliases_are_listed() {
        let resolve_program = |program: &OsStr| Vec::from_iter((program == "alias").then(|| "/bin/rm".into()));
        let script = "bash -lc 'eval alias x'; cat <<E\n$(touch y)\nE";
        let invocations = list_script_invocations(script, resolve_program);
        let command_lines = Vec::from_iter(invocations.iter().flat_map(Invocation::command_lines));
        for expected in ["rm x", "touch y"] {
            assert!(command_lines.contains(&&expected.into()), "{expected} is not in {command_lines:?}");
        }
    }

    #[test]
    fn scripts_and_build_tools_are_not_agent_initiated() {
        for (ancestors, expected) in [
            (&["claude", "bash -c x", "env x"][..], true),
            (&["claude", "bash build.sh"], false),
            (&["claude", "bash -c x", "python tool.py"], false),
            (&["make"], false),
            (&["make", "node /opt/codex", "sh -c x"], true),
        ] {
            let argument_vectors = Vec::from_iter(ancestors.iter().map(|line| split_line(line)));
            assert_eq!(is_agent_initiated(&argument_vectors), expected, "{ancestors:?}");
        }
    }
}
