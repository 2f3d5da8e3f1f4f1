//! The dependency rules of `docs/architecture.md`, checked against the source text.

mod imports;

use imports::{ModuleGraph, ModulePath};
use std::collections::BTreeSet;

fn assert_no_violations(violations: impl IntoIterator<Item = String>) {
    let violations = Vec::from_iter(violations);
    assert!(violations.is_empty(), "{}", violations.join("\n"));
}

/// Returns the modules that `start` imports, directly or transitively.
fn find_reachable<'a>(graph: &'a ModuleGraph, start: &'a ModulePath) -> BTreeSet<&'a ModulePath> {
    let mut reachable = BTreeSet::new();
    let mut pending = vec![start];
    while let Some(module) = pending.pop() {
        pending.extend(graph.modules[module].imports.iter().filter(|import| reachable.insert(*import)));
    }
    reachable
}

/// Returns a line for each occurrence of one of `fragments` in a file of one of `layers`.
fn find_fragments(layers: &[&str], fragments: &[&str]) -> Vec<String> {
    let graph = ModuleGraph::load();
    let mut occurrences = Vec::new();
    for (path, module) in graph.modules.iter().filter(|(path, _)| layers.contains(&path[0].as_str())) {
        // This function of `sys` is lexical.
        let code = module.code.replace("crate::sys::paths::normalize_path", "");
        let present = fragments.iter().filter(|fragment| code.contains(**fragment));
        occurrences.extend(present.map(|fragment| format!("{} contains `{fragment}`", path.join("::"))));
    }
    occurrences
}

#[test]
fn graph_resolves_direct_and_reexported_imports() {
    let graph = ModuleGraph::load();
    let import_count: usize = graph.modules.values().map(|module| module.imports.len()).sum();
    assert!(graph.layers.len() > 10 && import_count > 2 * graph.modules.len(), "{import_count} imports");
    let reachable = find_reachable(&graph, graph.modules.keys().find(|path| *path == &["api"]).unwrap());
    assert!(reachable.iter().any(|path| *path == &["policy", "rule"]));
}

#[test]
fn each_layer_imports_only_the_layers_declared_before_it() {
    let graph = ModuleGraph::load();
    let get_rank = |path: &ModulePath| graph.layers.iter().position(|layer| *layer == path[0]).unwrap();
    assert_no_violations(graph.modules.iter().flat_map(|(path, module)| {
        let upward = module.imports.iter().filter(move |import| get_rank(import) > get_rank(path));
        upward.map(move |import| format!("{} imports {}", path.join("::"), import.join("::")))
    }));
}

#[test]
fn no_files_import_each_other_in_a_cycle() {
    let graph = ModuleGraph::load();
    let cyclic = graph.modules.keys().filter(|path| find_reachable(&graph, path).contains(path));
    assert_no_violations(cyclic.map(|path| format!("{} is in an import cycle", path.join("::"))));
}

#[test]
fn each_type_is_implemented_in_the_file_that_defines_it() {
    let graph = ModuleGraph::load();
    assert_no_violations(graph.modules.iter().flat_map(|(path, module)| {
        let is_defined =
            |name: &&str| ["struct", "enum"].iter().any(|kind| module.code.contains(&format!("{kind} {name}")));
        let undefined = module.list_implemented_types().filter(move |name| !is_defined(name));
        undefined.map(move |name| format!("{} has an inherent impl of {name}", path.join("::")))
    }));
}

#[test]
fn policy_performs_no_io() {
    let io_fragments = [
        "std::fs",
        "std::io",
        "std::env",
        "std::process",
        "std::thread",
        " nix::",
        "libc::",
        "crate::sys",
        "crate::output",
        "TcpStream",
        "ToSocketAddrs",
        ".exists()",
        "metadata()",
        ".canonicalize()",
        ".read_dir()",
        ".read_link()",
        ".is_file()",
    ];
    assert_no_violations(find_fragments(&["policy"], &io_fragments));
}

#[test]
fn broker_and_the_layers_below_it_use_no_tokio() {
    let graph = ModuleGraph::load();
    let broker_rank = graph.layers.iter().position(|layer| layer == "broker").unwrap();
    let layers = Vec::from_iter(graph.layers[..=broker_rank].iter().map(String::as_str));
    assert_no_violations(find_fragments(&layers, &["tokio"]));
}
