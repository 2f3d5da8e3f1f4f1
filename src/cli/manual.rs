//! The full help, man pages and shell completions, generated from the clap types.

use super::args::Cli;
use super::printing::ExitResult;
use crate::output::{print_line, replace_file};
use crate::text::Escaped;
use clap_complete::Shell;
use clap_mangen::Man;
use std::io;
use std::path::{Path, PathBuf};

/// The roff sections of `sandrun.1` that clap cannot generate.
const MAIN_PAGE_FOOTER: &str = r".SH EXAMPLES
.nf
sandrun \-\- claude
sandrun \-\-deny \(aqRead(.env)\(aq \-\- npm test
sandrun why write package\-lock.json
.fi
.SH EXIT STATUS
The command's own; 128+N for signal N; 124 when a limit ended the run; 125 when sandrun itself failed,
and the command never started; 126 and 127 as in the shell. A failed write to stdout gives 125,
and a failed write of the run log turns 0 into 1.
.SH FILES
.TP
.I /etc/sandrun/policy.toml
The machine's policy.
.TP
.I ~/.config/sandrun/policy.toml
The user's policy.
.TP
.IR sandrun.toml , \ sandrun.local.toml
The project's policy. A deny in any file overrides every allow.
";
const SUBCOMMAND_PAGE_FOOTER: &str = ".SH SEE ALSO\n.BR sandrun (1)\n";

#[derive(Debug, thiserror::Error)]
#[error("cannot write man pages in {}: {error}", Escaped(.directory))]
struct ManPageError {
    directory: PathBuf,
    error: io::Error,
}

pub(super) fn print_full_help() -> ExitResult {
    print_line(Cli::build_documented_command().render_help().to_string().trim_end());
    Ok(0)
}

pub(super) fn print_completions(shell: Shell) -> ExitResult {
    // The script is buffered because the generators panic on a write error, such as EPIPE.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::build_documented_command(), "sandrun", &mut script);
    print_line(String::from_utf8(script)?.trim_end());
    Ok(0)
}

/// Writes `sandrun.1`, and a page for each subcommand.
pub(super) fn write_man_pages(directory: &Path) -> ExitResult {
    let mut command = Cli::build_documented_command();
    command.build();
    let write_all_pages = || {
        std::fs::create_dir_all(directory)?;
        write_man_page(&command, MAIN_PAGE_FOOTER, directory)?;
        command
            .get_subcommands()
            .try_for_each(|subcommand| write_man_page(subcommand, SUBCOMMAND_PAGE_FOOTER, directory))
    };
    write_all_pages().map_err(|error| ManPageError { directory: directory.into(), error })?;
    Ok(0)
}

fn write_man_page(command: &clap::Command, footer: &str, directory: &Path) -> io::Result<()> {
    let man = Man::new(command.clone()).source(concat!("sandrun ", env!("CARGO_PKG_VERSION")));
    let mut page = Vec::new();
    man.render(&mut page)?;
    page.extend(footer.as_bytes());
    replace_file(&directory.join(man.get_filename()), &page)
}
