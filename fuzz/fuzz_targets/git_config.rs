//! Text added to a git config. A copy parses identically, an inert change sets no program, and redaction can be undone.
#![no_main]

use sandrun::internals::git::config::parse_config;
use sandrun::internals::git::config_redaction::{redact_config, restore_credentials};
use sandrun::internals::git::config_validation::validate_change;

const OLD: &[u8] = b"[remote \"o\"]\n\turl = https://u:canary51@h/x\n[branch \"a\"]\n";
const EXECUTABLE_KEYS: [&str; 7] =
    ["fsmonitor", "hookspath", "sshcommand", "path", "worktree", "pushurl", "uploadpack"];

libfuzzer_sys::fuzz_target!(|added: &[u8]| {
    if let Some(settings) = parse_config(added) {
        for setting in &settings {
            _ = setting.is_credential();
        }
        let copy = Vec::from_iter(settings.iter().flat_map(|setting| setting.to_bytes()));
        assert_eq!(parse_config(&copy).as_ref(), Some(&settings));
        if let Some(redacted) = redact_config(added) {
            assert_eq!(parse_config(&redacted).unwrap().len(), settings.len());
            assert_eq!(parse_config(&restore_credentials(added, &redacted).unwrap()), Some(settings));
        }
    }
    let new = [OLD, added].concat();
    if validate_change(OLD, &new).is_ok() {
        for setting in &parse_config(&new).unwrap()[1..] {
            let is_preference = ["advice", "color"].contains(&&*setting.section);
            assert!(is_preference || !EXECUTABLE_KEYS.contains(&&*setting.key));
            assert!(!setting.has_key("remote", "url") || setting.subsection.as_deref() != Some(b"o"));
        }
    }
    let has_canary = |bytes: &[u8]| bytes.windows(8).any(|window| window == b"canary51");
    if let Ok(restored) = restore_credentials(OLD, &[&redact_config(OLD).unwrap(), added].concat()) {
        assert!(has_canary(added) || !has_canary(&redact_config(&restored).unwrap()));
    }
});
