//! A policy file in each dialect. A byte-order mark and CRLF change neither its rules nor their lines.
#![no_main]

use sandrun::internals::config::dialect::Dialect;
use sandrun::internals::config::policy_file::parse_document;
use sandrun::internals::policy::{Layer, RuleSource, Verdict};

fn parse_rules(dialect: Dialect, bytes: &[u8]) -> Option<Vec<(Verdict, String, u32)>> {
    let document = parse_document(RuleSource::new(Layer::User, "fuzz"), dialect, bytes).ok()?;
    let lists = document.iter_sections().flat_map(|(_, section)| &section.lists);
    let entries = lists.flat_map(|list| list.entries.iter().map(|entry| (list.verdict, entry)));
    Some(entries.map(|(verdict, entry)| (verdict, entry.text.replace('\r', ""), entry.source.line)).collect())
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    for dialect in [Dialect::Native, Dialect::Claude, Dialect::OwlCoda] {
        let Some(clean) = parse_rules(dialect, bytes) else { continue };
        let text = str::from_utf8(bytes).unwrap();
        if !text.contains(['\r', '\u{feff}']) {
            assert_eq!(parse_rules(dialect, format!("\u{feff}{}", text.replace('\n', "\r\n")).as_bytes()), Some(clean));
        }
    }
});
