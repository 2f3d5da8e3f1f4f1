//! The help texts.

use crate::support::{TestEnvironment, list_test_users};

#[test]
fn the_short_help_fits_80_by_24_and_names_every_subcommand() {
    let test_env = TestEnvironment::new(list_test_users()[0]);
    let short_help = test_env.run_cli(&["--help"]).stdout;
    let full_help = test_env.run_cli(&["help"]).stdout;
    assert!(short_help.lines().count() <= 24 && short_help.lines().all(|line| line.len() <= 80), "{short_help}");
    let names = full_help
        .lines()
        .skip_while(|line| *line != "Commands:")
        .skip(1)
        .map_while(|line| line.split_whitespace().next());
    assert!(
        names.inspect(|name| assert!(short_help.contains(name), "{name}")).count() > 15
            && full_help.contains("--fail-on-deny"),
        "{full_help}"
    );
}
