//! Putting a Secret's values into text, and taking them out of text that others will read.

use std::{cmp::Reverse, collections::BTreeMap};

/// Hiding shorter values, such as `1` or `s3`, would only garble the text.
const SHORTEST_HIDDEN: usize = 4;

#[derive(Clone, Default)]
pub struct Secrets(pub BTreeMap<String, String>);

impl Secrets {
    /// A value may be a whole configuration file, so each of its lines is hidden by itself, and so
    /// is what follows an `=` or a `:` there.
    pub fn hide(&self, text: &str) -> String {
        let lines = self.0.values().flat_map(|value| value.lines());
        let parts = lines.flat_map(|line| [line, line.split_once(['=', ':']).map_or("", |(_, value)| value)]);
        let mut hidden: Vec<&str> = parts
            .map(|part| part.trim_matches([' ', '\t', '"', ',', '\u{feff}']))
            .filter(|part| part.len() >= SHORTEST_HIDDEN)
            .collect();
        hidden.sort_by_key(|part| Reverse(part.len()));
        hidden.into_iter().fold(text.to_owned(), |text, part| text.replace(part, "***"))
    }
}

/// Replaces each `$(NAME)` that `lookup` knows. What it puts in is not looked at again.
pub fn expand(word: &str, lookup: impl Fn(&str) -> Option<String>) -> String {
    let mut pieces = word.split("$(");
    let start = pieces.next().unwrap_or_default().to_owned();
    pieces.fold(start, |done, piece| match piece.split_once(')').and_then(|(name, rest)| Some((lookup(name)?, rest))) {
        Some((value, rest)) => done + &value + rest,
        None => done + "$(" + piece,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_and_the_values_inside_files_are_hidden() {
        let pairs = [
            ("KEY", "hunter22\n"),
            ("LONGER", "\u{feff}hunter22andmore"),
            ("TYPE", "s3"),
            ("CONF", "[r]\npass = \"swordfish\""),
        ];
        let secrets = Secrets(pairs.map(|(key, value)| (key.into(), value.into())).into());
        assert_eq!(secrets.hide("s3 refused hunter22andmore, hunter22 and swordfish"), "s3 refused ***, *** and ***");
    }

    #[test]
    fn only_known_names_are_expanded_and_only_once() {
        let lookup = |name: &str| (name == "A").then(|| "$(A)!".to_owned());
        assert_eq!(expand("x$(A)y$(date)$(A$(", lookup), "x$(A)!y$(date)$(A$(");
    }
}
