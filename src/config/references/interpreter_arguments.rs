//! Finds the code that an interpreter's command line loads.

use super::tables::Interpreter;

/// The words are not expanded.
#[derive(Debug, PartialEq)]
pub(super) enum InterpreterInput<'a> {
    /// The operand of a shell's `-c`.
    InlineScript(&'a str),
    /// A dotted module name, as after `python -m`.
    Module(&'a str),
    /// A script operand, or the value of a preload option.
    File { word: &'a str, arguments: &'a [String] },
}

/// The inputs in `arguments`, in the order in which `interpreter` loads them.
pub(super) fn list_inputs<'a>(interpreter: &Interpreter, arguments: &'a [String]) -> Vec<InterpreterInput<'a>> {
    let mut inputs = Vec::new();
    let mut words = arguments.iter();
    while let Some(word) = words.next().map(String::as_str) {
        let attached_module = interpreter.module_options.iter().find_map(|option| word.strip_prefix(option));
        let is_short_option = word.starts_with('-') && !word.starts_with("--");
        if interpreter.stop_options.contains(&word) {
            break;
        } else if interpreter.is_shell && is_short_option && word.contains('c') {
            let script = words.find(|word| !word.starts_with('-')).map_or("", String::as_str);
            inputs.push(InterpreterInput::InlineScript(script));
            break;
        } else if let Some(attached) = attached_module {
            let module = if attached.is_empty() { words.next().map_or("", String::as_str) } else { attached };
            inputs.push(InterpreterInput::Module(module));
            break;
        } else if interpreter.value_options.contains(&word) {
            words.next();
        } else if interpreter.preload_options.contains(&word) {
            inputs.push(InterpreterInput::File { word: words.next().map_or("", String::as_str), arguments: &[] });
        } else if !word.starts_with(['-', '+']) {
            inputs.push(InterpreterInput::File { word, arguments: words.as_slice() });
            break;
        }
    }
    inputs
}

#[cfg(test)]
mod tests {
    use super::InterpreterInput::{File, InlineScript, Module};
    use super::*;
    use crate::config::references::tables::find_interpreter;

    #[track_caller]
    fn assert_inputs(command: &str, expected: &[InterpreterInput]) {
        let words = Vec::from_iter(command.split(' ').map(String::from));
        assert_eq!(list_inputs(find_interpreter(&words[0]).unwrap(), &words[1..]), expected);
    }

    #[test]
    fn options_select_the_inputs() {
        assert_inputs("bash -ec make a.sh", &[InlineScript("make")]);
        assert_inputs("python3.13 -mlint a.py", &[Module("lint")]);
        assert_inputs("sh -n a.sh", &[]);
        assert_inputs(
            "node -r a.js b.js c.js",
            &[File { word: "a.js", arguments: &[] }, File { word: "b.js", arguments: &["c.js".into()] }],
        );
    }
}
