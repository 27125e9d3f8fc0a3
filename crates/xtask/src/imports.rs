//! Checks that imports between the top-level modules of each process run one way. A feature that imports one of
//! the crate's root items closes a circle too, because the root imports every feature.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::Path,
};

use anyhow::{Context, Result, anyhow, bail};
use lab::workspace;
use proc_macro2::{Delimiter, TokenStream, TokenTree};

const CRATES: [&str; 3] = ["agent", "controller", "mountwright"];
/// Stands for lib.rs or main.rs.
const ROOT: &str = "the crate's root";

/// The top-level modules that each one imports.
type Graph = BTreeMap<String, BTreeSet<String>>;

pub fn check() -> Result<()> {
    for name in CRATES {
        let mut files = Vec::new();
        read_modules(&workspace::root().join("crates").join(name).join("src"), &[], &mut files)?;
        if let Some(circle) = find_circle(&graph_of(&files)?) {
            bail!(
                "in crates/{name}, imports run in a circle: {}; make one of them a listener or a trait",
                circle.join(" -> ")
            );
        }
    }
    Ok(())
}

/// Adds each source file's module path and text.
fn read_modules(directory: &Path, module: &[String], files: &mut Vec<(Vec<String>, String)>) -> Result<()> {
    for entry in fs::read_dir(directory)? {
        let path = entry?.path();
        let name = path.file_stem().unwrap_or_default().to_string_lossy().into_owned();
        let inner = [module, std::slice::from_ref(&name)].concat();
        if path.is_dir() {
            read_modules(&path, &inner, files)?;
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            let is_parent = name == "mod" || (module.is_empty() && ["lib", "main"].contains(&name.as_str()));
            let text = fs::read_to_string(&path).with_context(|| format!("cannot read {}", path.display()))?;
            files.push((if is_parent { module.to_vec() } else { inner }, text));
        }
    }
    Ok(())
}

fn graph_of(files: &[(Vec<String>, String)]) -> Result<Graph> {
    let modules = BTreeSet::from_iter(files.iter().filter_map(|(module, _)| module.first().cloned()));
    let mut graph = Graph::from([(ROOT.into(), modules.clone())]);
    for (module, text) in files {
        let Some(own) = module.first() else { continue };
        let tokens = text.parse().map_err(|error| anyhow!("cannot read the module {}: {error}", module.join("::")))?;
        let mut names = Vec::new();
        collect_root_names(tokens, module.len(), &mut names);
        let imported = names.into_iter().map(|name| if modules.contains(&name) { name } else { ROOT.into() });
        graph.entry(own.clone()).or_default().extend(imported.filter(|name| name != own));
    }
    Ok(graph)
}

/// Adds the first name of each path that starts from the crate's root, or climbs to it. `depth` is how many
/// modules lie between the tokens and the root.
fn collect_root_names(tokens: TokenStream, depth: usize, names: &mut Vec<String>) {
    let tokens = Vec::from_iter(tokens);
    let is_word =
        |position: usize, word: &str| matches!(tokens.get(position), Some(TokenTree::Ident(found)) if found == word);
    let is_followed_by_colons =
        |position: usize| matches!(tokens.get(position + 1), Some(TokenTree::Punct(found)) if found.as_char() == ':');
    let mut position = 0;
    while position < tokens.len() {
        if let TokenTree::Group(group) = &tokens[position] {
            let is_inline_module = position >= 2 && is_word(position - 2, "mod");
            collect_root_names(group.stream(), depth + usize::from(is_inline_module), names);
        }
        // Each step of a path is a word and two colons.
        let start = position;
        while (is_word(position, "super") || is_word(position, "crate")) && is_followed_by_colons(position) {
            position += 3;
        }
        let steps = (position - start) / 3;
        if steps == 0 {
            position += 1;
        } else if is_word(start, "crate") || steps == depth {
            names.extend(tokens.get(position).map(first_names).unwrap_or_default());
        }
    }
}

/// The name itself, or the first name of each path in a list in braces.
fn first_names(token: &TokenTree) -> Vec<String> {
    match token {
        TokenTree::Group(list) if list.delimiter() == Delimiter::Brace => {
            let tokens = Vec::from_iter(list.stream());
            let paths = tokens.split(|token| matches!(token, TokenTree::Punct(found) if found.as_char() == ','));
            paths.filter_map(<[TokenTree]>::first).flat_map(first_names).collect()
        }
        name => vec![name.to_string()],
    }
}

/// The modules on a circle, with the first one again at the end.
fn find_circle(graph: &Graph) -> Option<Vec<String>> {
    fn search<'a>(
        graph: &'a Graph,
        module: &'a str,
        path: &mut Vec<&'a str>,
        clear: &mut BTreeSet<&'a str>,
    ) -> Option<Vec<String>> {
        if let Some(start) = path.iter().position(|earlier| *earlier == module) {
            return Some(path[start..].iter().chain([&module]).map(ToString::to_string).collect());
        }
        if clear.contains(module) {
            return None;
        }
        path.push(module);
        let circle = graph.get(module).into_iter().flatten().find_map(|next| search(graph, next, path, clear));
        path.pop();
        clear.insert(module);
        circle
    }
    search(graph, ROOT, &mut Vec::new(), &mut BTreeSet::new())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_circle_is_found_however_its_last_import_is_written() {
        for (module, text, circle) in [
            ("b", "use crate::a::Thing;", "a b a"),
            ("b", "use crate::{b::Own, a::{One, Two}};", "a b a"),
            ("b", "fn f() { crate::a::g(); }", "a b a"),
            ("b", "use super::a;", "a b a"),
            ("b::inner", "use super::super::a;", "a b a"),
            ("b", "mod tests { use super::super::a; }", "a b a"),
            ("b", "use crate::Controller;", "the crate's root a b the crate's root"),
            ("b::inner", "use super::a;", ""),
            ("b", "mod tests { use super::*; }", ""),
            ("b", "pub(crate) fn f() { \"crate::a\" } // crate::a", ""),
            ("c", "use crate::{a, b};", ""),
        ] {
            let file = |module: &str, text: &str| (module.split("::").map(String::from).collect(), text.to_owned());
            let graph = graph_of(&[file("a", "use crate::b::Thing;"), file("b", ""), file(module, text)]).unwrap();
            assert_eq!(find_circle(&graph).unwrap_or_default().join(" "), circle, "{module}: {text}");
        }
    }
}
