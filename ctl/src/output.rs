//! What reaches the terminal: JSON or text, and tables.

use std::io::{self, Write};

use console::{Alignment, measure_text_width, pad_str, style};
use serde::Serialize;
use serde_json::json;

/// Why a command fails, which decides the exit code.
#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error("{0}")]
    Refused(String),
    #[error("{0}")]
    NoDaemon(String),
    #[error(transparent)]
    Terminal(#[from] io::Error),
}

#[derive(Clone, Copy)]
pub struct Output {
    pub json: bool,
}

impl Output {
    /// Prints a command's result, as JSON or as `draw` has it.
    pub fn show<T: Serialize + ?Sized>(
        self,
        result: &T,
        draw: impl FnOnce(&T) -> String,
    ) -> io::Result<()> {
        let text = if self.json {
            serde_json::to_string_pretty(result)?
        } else {
            draw(result)
        };
        writeln!(io::stdout(), "{}", text.trim_end())
    }

    /// A program that asked for JSON gets the failure as JSON too.
    pub fn failure(self, message: &str) {
        if self.json {
            let body = json!({ "error": { "message": message } });
            let _ = writeln!(io::stdout(), "{body}");
        }
        let label = style("error:").for_stderr().red().bold();
        let _ = writeln!(io::stderr(), "{label} {}", plain(message));
    }
}

/// Text from a file, a hub or a model, without the characters that would command a terminal.
pub fn plain(text: &str) -> String {
    let commands = |c: char| c.is_control() && !matches!(c, '\n' | '\t');
    text.replace('\r', "").replace(commands, "\u{fffd}")
}

/// Columns as wide as their widest cell. Every line ends in a newline.
pub fn table<const N: usize>(
    heads: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    let heads = heads.map(|head| style(head).dim().to_string());
    let rows: Vec<_> = [heads].into_iter().chain(rows).collect();
    let width = |column: usize| {
        rows.iter()
            .map(|row| measure_text_width(&row[column]))
            .max()
            .unwrap_or(0)
    };
    let widths: [usize; N] = std::array::from_fn(width);
    let line = |row: &[String; N]| {
        let cells = row
            .iter()
            .zip(widths)
            .map(|(cell, width)| pad_str(cell, width, Alignment::Left, None));
        format!("{}\n", cells.collect::<Vec<_>>().join("  ").trim_end())
    };
    rows.iter().map(line).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_cannot_command_the_terminal() {
        assert_eq!(
            plain("a\u{1b}[2J\r\n\tb\u{9b}é"),
            "a\u{fffd}[2J\n\tb\u{fffd}é"
        );
    }

    #[test]
    fn columns_line_up_by_what_is_shown() {
        let rows = [["模型".into(), "1".into()], ["a".into(), String::new()]];
        assert_eq!(
            console::strip_ansi_codes(&table(["N", "X"], rows)),
            "N     X\n模型  1\na\n"
        );
    }
}
