//! Two shortcuts that keep clap's cost out of a launch. Both give the same result as `parse_with_hints`.

use super::args::{Cli, RunArgs};
use super::usage_hints::parse_with_hints;
use clap::Parser;
use std::ffi::OsString;

/// The arguments of a run without the subcommands, which clap would otherwise construct.
#[derive(Parser)]
#[command(name = "sandrun", override_usage = "sandrun [OPTIONS] -- COMMAND...")]
struct RunOnlyCli {
    #[command(flatten)]
    run: RunArgs,
}

pub(super) fn parse_arguments(argv: &[OsString]) -> Result<Cli, clap::Error> {
    // `sandrun -- COMMAND` has no option to parse.
    if let [_, separator, command @ ..] = argv
        && separator == "--"
        && !command.is_empty()
    {
        return Ok(Cli { subcommand: None, run: RunArgs { command: command.into(), ..RunArgs::default() } });
    }
    parse_with_clap(argv)
}

fn parse_with_clap(argv: &[OsString]) -> Result<Cli, clap::Error> {
    if argv.get(1).is_some_and(|argument| argument.as_encoded_bytes().starts_with(b"--"))
        && let Ok(RunOnlyCli { run }) = RunOnlyCli::try_parse_from(argv)
    {
        return Ok(Cli { subcommand: None, run });
    }
    parse_with_hints(argv)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_shortcuts_agree_with_the_full_parser() {
        for line in ["sandrun -- check --quiet -- x", "sandrun --deny Read(a) --quiet --timeout=1s -- ls -l"] {
            let argv = Vec::from_iter(line.split(' ').map(OsString::from));
            assert!(parse_arguments(&argv).unwrap().run == parse_with_hints(&argv).unwrap().run, "{line}");
        }
    }
}
