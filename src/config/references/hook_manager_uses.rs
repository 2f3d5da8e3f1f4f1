//! Detects the hook managers that a script starts.

use super::tables::{HOOK_MANAGERS, HookManager};
use std::rc::Rc;

#[derive(Clone, Eq, Ord, PartialEq, PartialOrd)]
pub(super) struct HookManagerUse {
    /// An index into `HOOK_MANAGERS`.
    index: usize,
    /// The value of a `--config` option on the same line.
    config_file: Option<Rc<str>>,
}

impl HookManagerUse {
    pub fn get_manager(&self) -> &'static HookManager {
        &HOOK_MANAGERS[self.index]
    }

    pub fn config_file(&self) -> Option<&str> {
        self.config_file.as_deref()
    }
}

/// Searches `text` for each manager's markers. The search is textual, because managers are often started by a variable.
pub(super) fn find_manager_uses(text: &str) -> Vec<HookManagerUse> {
    let mut uses = Vec::new();
    for (index, manager) in HOOK_MANAGERS.iter().enumerate() {
        let has_marker = |text: &&str| manager.markers.iter().any(|marker| text.contains(marker));
        if !has_marker(&text) {
            continue;
        }
        uses.push(HookManagerUse { index, config_file: None });
        for line in text.lines().filter(has_marker).filter(|_| !manager.files.is_empty()) {
            let mut words = line.split([' ', '=', '"', '\'', ')', ';']).filter(|word| !word.is_empty());
            let config_file = words.find(|word| matches!(*word, "--config" | "-c")).and_then(|_| words.next());
            uses.extend(
                config_file
                    .filter(|file| file.contains('.'))
                    .map(|file| HookManagerUse { index, config_file: Some(file.into()) }),
            );
        }
    }
    uses
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn config_option_adds_a_second_use() {
        let uses = find_manager_uses("lefthook run --config=ci/lint.json\nmake -c other.json");
        assert_eq!(Vec::from_iter(uses.iter().map(HookManagerUse::config_file)), [None, Some("ci/lint.json")]);
    }
}
