//! Builds the import graph of `src/`. It relies on rustfmt's layout instead of parsing Rust.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

/// The components of a path after `crate::`.
pub type ModulePath = Vec<String>;

pub struct SourceModule {
    /// The text without comments and unit tests.
    pub code: String,
    /// The modules that define the items which this one names.
    pub imports: BTreeSet<ModulePath>,
}

impl SourceModule {
    /// Returns the type name of each inherent `impl` block.
    pub fn list_implemented_types(&self) -> impl Iterator<Item = &str> {
        let headers =
            self.code.lines().filter_map(|line| line.strip_prefix("impl")).filter(|line| !line.contains(" for "));
        headers.filter_map(|header| {
            let after_generics = if header.starts_with('<') { header.split_once("> ")?.1 } else { header.trim_start() };
            after_generics.split(['<', ' ']).next()
        })
    }
}

pub struct ModuleGraph {
    /// The top-level modules, in the order in which `lib.rs` declares them.
    pub layers: Vec<String>,
    pub modules: BTreeMap<ModulePath, SourceModule>,
}

impl ModuleGraph {
    pub fn load() -> Self {
        let source_directory = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
        let root_code = read_code(&source_directory.join("lib.rs"));
        let layers = Vec::from_iter(list_child_modules(&root_code));
        let mut sources = BTreeMap::new();
        let mut pending = Vec::from_iter(layers.iter().map(|layer| vec![layer.clone()]));
        while let Some(module) = pending.pop() {
            let stem = source_directory.join(module.join("/"));
            let code = read_code(&if stem.is_dir() { stem.join("mod.rs") } else { stem.with_extension("rs") });
            pending.extend(list_child_modules(&code).map(|child| [module.clone(), vec![child]].concat()));
            sources.insert(module, code);
        }
        let resolver = PathResolver::new(&sources);
        let modules = sources.iter().map(|(module, code)| {
            let paths = list_paths(code).into_iter().filter_map(|path| resolver.make_absolute(module, &path));
            let imports = paths.filter_map(|path| resolver.find_defining_module(&path));
            let imports = imports.filter(|import| import != module).collect();
            (module.clone(), SourceModule { code: code.clone(), imports })
        });
        Self { layers, modules: modules.collect() }
    }
}

struct PathResolver<'a> {
    sources: &'a BTreeMap<ModulePath, String>,
    /// Maps the path of each re-export to the path that it names.
    reexports: BTreeMap<ModulePath, ModulePath>,
}

impl<'a> PathResolver<'a> {
    fn new(sources: &'a BTreeMap<ModulePath, String>) -> Self {
        let mut resolver = Self { sources, reexports: BTreeMap::new() };
        for (module, code) in sources {
            for path in list_use_declarations(code).filter(|(is_public, _)| *is_public).flat_map(|(_, paths)| paths) {
                if let Some(target) = resolver.make_absolute(module, &path) {
                    resolver.reexports.insert([&module[..], &path[path.len() - 1..]].concat(), target);
                }
            }
        }
        resolver
    }

    /// Returns None for a path that starts in another crate or at an imported name.
    fn make_absolute(&self, module: &ModulePath, path: &[String]) -> Option<ModulePath> {
        let parent_count = path.iter().take_while(|name| *name == "super").count();
        let absolute = match path.first()?.as_str() {
            "crate" => path[1..].to_vec(),
            "super" => [&module[..module.len() - parent_count], &path[parent_count..]].concat(),
            "self" => [module, &path[1..]].concat(),
            _ => self.sources.contains_key(&[module, &path[..1]].concat()).then(|| [module, path].concat())?,
        };
        Some(absolute.into_iter().filter(|name| name != "self").collect())
    }

    fn find_defining_module(&self, path: &[String]) -> Option<ModulePath> {
        (1..=path.len()).rev().map(|length| &path[..length]).find_map(|prefix| {
            let reexported = || self.find_defining_module(self.reexports.get(prefix)?);
            self.sources.contains_key(prefix).then(|| prefix.to_vec()).or_else(reexported)
        })
    }
}

fn read_code(file: &Path) -> String {
    let text = std::fs::read_to_string(file).unwrap_or_else(|error| panic!("{}: {error}", file.display()));
    let production_code = text.split("#[cfg(test)]\nmod tests").next().unwrap_or_default();
    let mut lines = production_code.lines().filter(|line| !line.trim_start().starts_with("//"));
    let mut code = String::new();
    while let Some(line) = lines.next() {
        if line == "#[cfg(test)]" {
            lines.next();
        } else {
            code.extend([line, "\n"]);
        }
    }
    code
}

fn list_child_modules(code: &str) -> impl Iterator<Item = String> {
    let declarations = code.lines().filter(|line| line.starts_with("mod ") || line.starts_with("pub"));
    declarations.filter_map(|line| Some(line.split_once("mod ")?.1.strip_suffix(';')?.to_owned()))
}

/// Returns, for each `use` declaration, whether it is a re-export, and its paths.
fn list_use_declarations(code: &str) -> impl Iterator<Item = (bool, Vec<ModulePath>)> {
    code.match_indices("use ").filter_map(|(index, keyword)| {
        let visibility = code[..index].rsplit('\n').next()?.trim();
        let is_declaration = visibility.is_empty() || visibility.starts_with("pub") && !visibility.contains(' ');
        let tree = code[index + keyword.len()..].split(';').next().filter(|_| is_declaration)?;
        Some((!visibility.is_empty(), expand_use_tree(tree)))
    })
}

fn split_path(text: &str) -> ModulePath {
    text.split("::").filter(|name| !name.is_empty()).map(String::from).collect()
}

fn expand_use_tree(tree: &str) -> Vec<ModulePath> {
    let mut paths = Vec::new();
    let mut prefixes = vec![ModulePath::new()];
    for piece in tree.split_inclusive(['{', ',', '}']) {
        let names = split_path(piece.trim_end_matches(['{', ',', '}']).split_whitespace().next().unwrap_or_default());
        let path = [&prefixes[prefixes.len() - 1], &names[..]].concat();
        if piece.ends_with('{') {
            prefixes.push(path);
        } else if !names.is_empty() {
            paths.push(path);
        }
        if piece.ends_with('}') {
            prefixes.pop();
        }
    }
    paths
}

/// Returns the paths of `use` declarations, and the qualified paths in the rest of `code`.
fn list_paths(code: &str) -> Vec<ModulePath> {
    // A visibility is not an import.
    let code = &code.replace("(in crate::", "(in ");
    let words = code.split(|character: char| !character.is_alphanumeric() && !"_:".contains(character));
    // A word that ends in `::` is the prefix of a `use` group.
    let qualified = words.filter(|word| word.contains("::") && !word.ends_with("::")).map(split_path);
    qualified.chain(list_use_declarations(code).flat_map(|(_, paths)| paths)).collect()
}
