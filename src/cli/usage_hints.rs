//! Parses the command line with clap, and adds a hint to its error for an unexpected positional argument.

use super::args::Cli;
use crate::config::diagnostics::suggest_spelling;
use crate::text::Escaped;
use clap::error::{ContextKind, ContextValue, ErrorKind};
use clap::{CommandFactory, Parser};
use std::ffi::OsString;

pub(super) fn parse_with_hints(argv: &[OsString]) -> Result<Cli, clap::Error> {
    Cli::try_parse_from(argv).map_err(|mut error| {
        if let Some(hint) = find_hint(&error, argv) {
            error.insert(ContextKind::Suggested, ContextValue::StyledStrs(vec![hint.into()]));
        }
        error
    })
}

fn find_hint(error: &clap::Error, argv: &[OsString]) -> Option<String> {
    let ContextValue::String(unexpected) = error.get(ContextKind::InvalidArg)? else { return None };
    if error.kind() != ErrorKind::UnknownArgument || unexpected.starts_with('-') {
        return None;
    }
    let first_argument = argv.get(1)?.to_string_lossy();
    if first_argument == "why" {
        return Some("put a command line in quotes".into());
    }
    let command = Cli::command();
    let subcommand_names = Vec::from_iter(command.get_subcommands().map(clap::Command::get_name));
    if subcommand_names.contains(&&*first_argument) {
        return None;
    }
    Some(match suggest_spelling(&first_argument, subcommand_names) {
        Some(name) => format!("did you mean `sandrun {name}`?"),
        None => format!("a command follows `--`, as in `sandrun -- {}`", Escaped(unexpected)),
    })
}
