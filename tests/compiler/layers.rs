//! Imports go one way: see "Layers" in ARCHITECTURE.md.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use proc_macro2::{Delimiter, TokenStream, TokenTree};

/// Each may import those in the rows before its own.
const LAYERS: [&[&str]; 6] = [
    &["core"],
    &["checkpoint"],
    &["graph"],
    &["exec"],
    &["cpu", "cuda"],
    &["front"],
];

/// A module, and a path that it names, both from the crate's root.
type Import = (Vec<String>, Vec<String>);

fn source(package: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join(package)
        .join("src")
}

fn imports_under(path: &Path, module: &[String]) -> Vec<Import> {
    if path.extension().is_some_and(|extension| extension == "rs") {
        return imports_in(fs::read_to_string(path).unwrap().parse().unwrap(), module);
    }
    let mut imports = Vec::new();
    for entry in fs::read_dir(path).into_iter().flatten() {
        let path = entry.unwrap().path();
        let name = path.file_stem().unwrap().to_string_lossy().into_owned();
        match name.as_str() {
            "tests" => {}
            "lib" | "mod" => imports.extend(imports_under(&path, module)),
            _ => imports.extend(imports_under(&path, &[module, &[name]].concat())),
        }
    }
    imports
}

/// Every path that starts with `crate` or `super`, in a `use`, an expression or a macro. Unit tests are exempt.
fn imports_in(tokens: TokenStream, module: &[String]) -> Vec<Import> {
    let tokens = Vec::from_iter(tokens);
    let mut imports = Vec::new();
    for (at, token) in tokens.iter().enumerate() {
        let follows = |text: &str| at > 0 && tokens[at - 1].to_string() == text;
        match token {
            TokenTree::Group(group) if !follows("tests") && !follows("pub") => {
                imports.extend(imports_in(group.stream(), module));
            }
            // An exported macro has to go through the public names.
            TokenTree::Ident(_) if follows("$") => {}
            TokenTree::Ident(name) if name == "crate" || name == "super" && !follows(":") => {
                let paths = paths(&tokens[at..], module.to_vec());
                imports.extend(paths.into_iter().map(|path| (module.to_vec(), path)));
            }
            _ => {}
        }
    }
    imports
}

/// The paths that start at the first token, such as both of `a::{b, c}`.
fn paths(tokens: &[TokenTree], mut prefix: Vec<String>) -> Vec<Vec<String>> {
    let is = |token: &TokenTree, text| token.to_string() == text;
    match tokens {
        [TokenTree::Group(group), ..] if group.delimiter() == Delimiter::Brace => {
            let tokens = Vec::from_iter(group.stream());
            let items = tokens
                .split(|token| is(token, ","))
                .filter(|item| !item.is_empty());
            return items.flat_map(|item| paths(item, prefix.clone())).collect();
        }
        [name, ..] if is(name, "crate") => prefix.clear(),
        [name, ..] if is(name, "super") => drop(prefix.pop()),
        [name, ..] => prefix.push(name.to_string()),
        [] => {}
    }
    match tokens {
        [_, a, b, rest @ ..] if is(a, ":") && is(b, ":") => paths(rest, prefix),
        _ => vec![prefix],
    }
}

/// The imports of the runtime that lead to a later layer, or to another in the same row.
fn against_the_layers(imports: &[Import]) -> Vec<String> {
    let row = |path: &[String]| {
        let is_in = |row: &&[&str]| {
            path.first()
                .is_some_and(|name| row.contains(&name.as_str()))
        };
        LAYERS.iter().position(is_in).unwrap_or(LAYERS.len())
    };
    let wrong = imports.iter().filter(|(from, to)| {
        !from.is_empty() && from.first() != to.first() && row(to) >= row(from)
    });
    wrong
        .map(|(from, to)| format!("{} imports {}", from.join("::"), to.join("::")))
        .collect()
}

/// The modules that import a sibling which leads back to them, among those that `counts`.
fn in_circles(imports: &[Import], counts: impl Fn(&str) -> bool) -> Vec<String> {
    let mut edges = BTreeMap::<String, BTreeSet<String>>::new();
    for (from, to) in imports {
        if let Some(fork) = from.iter().zip(to).position(|(a, b)| a != b) {
            let [from, to] = [from, to].map(|path| path[..=fork].join("/"));
            if counts(&from) && counts(&to) {
                edges.entry(from).or_default().insert(to);
            }
        }
    }
    let returns = |start: &&String| {
        let (mut seen, mut next) = (BTreeSet::new(), vec![*start]);
        while let Some(module) = next.pop() {
            next.extend(
                edges
                    .get(module)
                    .into_iter()
                    .flatten()
                    .filter(|&to| seen.insert(to)),
            );
        }
        seen.contains(start)
    };
    edges.keys().filter(returns).cloned().collect()
}

fn runtime_faults(imports: &[Import]) -> [Vec<String>; 2] {
    let is_folder = |module: &str| source("runtime").join(module).is_dir();
    [against_the_layers(imports), in_circles(imports, is_folder)]
}

#[test]
fn the_runtime_imports_one_way() {
    let faults = runtime_faults(&imports_under(&source("runtime"), &[]));
    assert!(faults.iter().all(Vec::is_empty), "{faults:#?}");
}

#[test]
fn the_compiler_imports_one_way() {
    for package in ["dsl", "codegen"] {
        let circles = in_circles(&imports_under(&source(package), &[]), |module| {
            !module.contains('/')
        });
        assert!(circles.is_empty(), "{package}: {circles:?}");
    }
}

#[test]
fn an_import_the_other_way_is_found() {
    let with = |module: &str, code: &str| {
        let module = Vec::from_iter(module.split("::").map(String::from));
        let mut imports = imports_under(&source("runtime"), &[]);
        imports.extend(imports_in(code.parse().unwrap(), &module));
        runtime_faults(&imports)
    };
    let [wrong, circles] = with("core::error", "use crate::{core::Dtype, graph::Record};");
    assert_eq!(wrong, ["core::error imports graph::Record"]);
    assert_eq!(circles, ["checkpoint", "core", "graph"]);

    let [wrong, _] = with(
        "cpu::gemm",
        "fn f() { super::super::cuda::doctor(); crate::Engine::load() }",
    );
    assert_eq!(
        wrong,
        [
            "cpu::gemm imports cuda::doctor",
            "cpu::gemm imports Engine::load"
        ]
    );

    let [_, circles] = with("cuda::lower::step", "use crate::cuda::ops::matmul;");
    assert_eq!(circles, ["cuda/lower", "cuda/ops"]);
}
