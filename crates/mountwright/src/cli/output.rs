//! Printing. Colour is stripped where the output is no terminal, or `NO_COLOR` is set.

use std::io::{ErrorKind, Write};

use anstyle::{AnsiColor, Style};
use anyhow::Result;
use api::Bytes;
use clap::{Args, ValueEnum};
use jiff::SignedDuration;
use serde::Serialize;

pub const RED: Style = AnsiColor::Red.on_default();
pub const YELLOW: Style = AnsiColor::Yellow.on_default();
pub const GREEN: Style = AnsiColor::Green.on_default();
pub const BOLD: Style = Style::new().bold();

#[derive(Args)]
pub struct Format {
    /// Print data for programs
    #[arg(short, long, value_name = "FORMAT")]
    output: Option<Encoding>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Encoding {
    Json,
    Yaml,
}

impl Format {
    pub fn is_text(&self) -> bool {
        self.output.is_none()
    }

    pub fn print(&self, data: &impl Serialize, text: impl FnOnce() -> String) -> Result<()> {
        let page = match self.output {
            None => text(),
            Some(Encoding::Json) => serde_json::to_string_pretty(data)? + "\n",
            Some(Encoding::Yaml) => serde_saphyr::to_string(&serde_json::to_value(data)?)?,
        };
        match anstream::stdout().write_all(page.as_bytes()) {
            // `head` has seen enough.
            Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
            outcome => Ok(outcome?),
        }
    }
}

pub fn paint(style: Style, text: impl std::fmt::Display) -> String {
    format!("{style}{text}{style:#}")
}

/// Text from the cluster, which must not steer the terminal.
pub fn plain(text: &str) -> String {
    text.trim().replace(char::is_control, " ")
}

/// Columns as kubectl prints them, or nothing if there are no rows.
pub fn table<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> String {
    let rows: Vec<[String; N]> = std::iter::once(header.map(|title| paint(BOLD, title))).chain(rows).collect();
    let width = |cell: &str| anstream::adapter::strip_str(cell).map(|part| part.chars().count()).sum::<usize>();
    let widths: [usize; N] =
        std::array::from_fn(|column| rows.iter().map(|row| width(&row[column])).max().unwrap_or(0));
    let line = |row: &[String; N]| {
        let cells = row.iter().zip(widths).map(|(cell, full)| format!("{cell}{}", " ".repeat(full - width(cell) + 3)));
        format!("{}\n", cells.collect::<String>().trim_end())
    };
    if rows.len() > 1 { rows.iter().map(line).collect() } else { String::new() }
}

/// Those that are not empty, with a blank line between them.
pub fn sections(all: impl IntoIterator<Item = String>) -> String {
    Vec::from_iter(all.into_iter().filter(|section| !section.is_empty())).join("\n")
}

pub fn size(bytes: Bytes) -> String {
    let power = (bytes.0.max(1).ilog2() / 10) as usize;
    let figure = format!("{:.1}", bytes.0 as f64 / (1u64 << (10 * power)) as f64);
    format!("{}{}", figure.trim_end_matches(".0"), ["", "Ki", "Mi", "Gi", "Ti", "Pi", "Ei"][power])
}

pub fn span(duration: SignedDuration) -> String {
    match duration.as_secs().abs() {
        seconds @ ..120 => format!("{seconds}s"),
        seconds @ ..7200 => format!("{}m", seconds / 60),
        seconds @ ..172_800 => format!("{}h", seconds / 3600),
        seconds => format!("{}d", seconds / 86_400),
    }
}

/// A number and a noun that takes an s.
pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn colour_takes_no_room_in_a_column() {
        let page = table(["A", "B"], [[paint(RED, "red"), "x".into()], ["plain".into(), "y".into()]]);
        assert_eq!(anstream::adapter::strip_str(&page).to_string(), "A       B\nred     x\nplain   y\n");
        assert_eq!(table(["A"], []), "");
    }

    #[test]
    fn sizes_are_short() {
        assert_eq!([0, 64 << 20, 1536 << 20, u64::MAX].map(|bytes| size(Bytes(bytes))), ["0", "64Mi", "1.5Gi", "16Ei"]);
    }
}
