//! Output helpers for the handlers. `cli::main` reports a failed write to stdout after the handler returns.

use crate::output::print_line;
use std::error::Error;

/// An exit status, or an error that `cli::main` prints as one line.
pub(super) type ExitResult = Result<i32, Box<dyn Error>>;

/// Limits a command line in a table cell.
pub(super) const MAX_COMMAND_LENGTH: usize = 80;
/// A longer cell overflows its column, so that one outlier does not widen every row.
const MAX_COLUMN_WIDTH: usize = 48;

pub(super) fn print_json(value: &impl serde::Serialize) -> Result<(), Box<dyn Error>> {
    print_line(serde_json::to_string_pretty(value)?);
    Ok(())
}

/// Prints `lines` with one write, or nothing if there are none.
pub(super) fn print_lines(lines: impl IntoIterator<Item = String>) {
    let lines = Vec::from_iter(lines);
    if !lines.is_empty() {
        print_line(lines.join("\n"));
    }
}

pub(super) fn print_table<const N: usize>(rows: impl IntoIterator<Item = [String; N]>) {
    print_lines(format_table(&Vec::from_iter(rows)));
}

fn format_table<const N: usize>(rows: &[[String; N]]) -> Vec<String> {
    let column_widths: [usize; N] = std::array::from_fn(|column| {
        let cell_widths = rows.iter().map(|row| row[column].chars().count());
        cell_widths.filter(|width| *width <= MAX_COLUMN_WIDTH).max().unwrap_or(0)
    });
    let format_row = |row: &[String; N]| {
        let line: String = row.iter().zip(column_widths).map(|(cell, width)| format!("{cell:width$}  ")).collect();
        line.trim_end().to_owned()
    };
    rows.iter().map(format_row).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_overlong_cell_does_not_widen_its_column() {
        let long_cell = "x".repeat(MAX_COLUMN_WIDTH + 1);
        let rows = [["é", "1"], ["abc", ""], [&long_cell, "3"]].map(|row| row.map(String::from));
        assert_eq!(format_table(&rows), ["é    1", "abc", &format!("{long_cell}  3")]);
    }
}
