//! Extracts the literal names of the files that a script in a language other than shell loads or starts.

use super::script_file::{has_script_extension, has_shell_extension};
use super::tables::SCRIPTS;

#[derive(Debug, PartialEq)]
pub(super) enum ScriptImport<'a> {
    /// A word of a string literal that has a shell script's extension.
    ShellScript(&'a str),
    /// A relative path in an import statement, with or without its extension.
    RelativeModule(&'a str),
    /// The path of a Python module or package, which starts with `./` and has no extension.
    PythonModule(String),
}

/// The imports of the lines of `text` that are not comments, in order.
pub(super) fn list_imports(text: &str) -> impl Iterator<Item = ScriptImport<'_>> {
    let lines = text.lines().map(str::trim).filter(|line| !line.starts_with(['#', '*']) && !line.starts_with("//"));
    lines.flat_map(|line| {
        let quoted_words = line.split(['"', '\'', '`']).skip(1).step_by(2).flat_map(str::split_whitespace);
        let python_modules = list_python_modules(line).into_iter().map(ScriptImport::PythonModule);
        quoted_words.filter_map(move |word| classify_word(word, line)).chain(python_modules)
    })
}

fn classify_word<'a>(word: &'a str, line: &str) -> Option<ScriptImport<'a>> {
    if has_shell_extension(word.as_ref()) {
        return Some(ScriptImport::ShellScript(word));
    }
    let is_relative = word.starts_with("./") || word.starts_with("../") || line.contains("_relative");
    let mut identifiers = line.split(|character: char| !character.is_alphanumeric() && character != '_');
    let is_import = is_relative && identifiers.any(|identifier| SCRIPTS.import_keywords.contains(&identifier));
    is_import.then_some(ScriptImport::RelativeModule(word))
}

/// The file names to which `module`, a [`ScriptImport::RelativeModule`], can resolve, in the order in which to try
/// them.
pub(super) fn list_module_candidates(module: &str) -> impl Iterator<Item = String> {
    let with_extensions = SCRIPTS
        .extensions
        .iter()
        .flat_map(move |extension| [format!("{module}.{extension}"), format!("{module}/index.{extension}")]);
    [module.to_owned()].into_iter().chain(with_extensions).filter(|name| has_script_extension(name.as_ref()))
}

/// The relative path, without an extension, of each module and package that an import statement can load.
fn list_python_modules(line: &str) -> Vec<String> {
    let from_import = line.strip_prefix("from ").and_then(|rest| rest.split_once(" import "));
    let statement = from_import.or_else(|| Some(("", line.strip_prefix("import ")?)));
    let Some((package, names)) = statement.filter(|_| !line.contains(['"', '\''])) else { return Vec::new() };
    let parent_count = package.bytes().take_while(|byte| *byte == b'.').count().saturating_sub(1);
    let mut modules = Vec::new();
    for name in names.split(',').filter_map(|name| name.split_whitespace().next()) {
        let mut path = format!("./{}", "../".repeat(parent_count));
        for part in package.split('.').chain(name.trim_matches(['(', ')']).split('.')).filter(|part| !part.is_empty()) {
            path.push_str(part);
            modules.push(path.clone());
            path.push('/');
        }
    }
    modules
}

#[cfg(test)]
mod tests {
    use super::ScriptImport::{PythonModule, RelativeModule, ShellScript};
    use super::*;

    #[test]
    fn only_import_statements_and_shell_scripts_are_imports() {
        let text = "import a from './a'\nlint('./b.js')\n// require('./c')\nspawn('sh d.sh')\nfrom ..e import f as g";
        let expected = [
            RelativeModule("./a"),
            ShellScript("d.sh"),
            PythonModule("./../e".into()),
            PythonModule("./../e/f".into()),
        ];
        assert_eq!(Vec::from_iter(list_imports(text)), expected);
    }
}
