//! A path pattern, a line break, and a name. Folding case only adds matches, and a quoted path is itself.
#![no_main]

use sandrun::internals::config::rule_parser::RuleParser;
use sandrun::internals::policy::path::pattern::Segment;
use sandrun::internals::policy::{CaseMode, PathPattern, Rights, RuleSubject, Verdict, normalize_path};

libfuzzer_sys::fuzz_target!(|input: &str| {
    let (text, name) = input.split_once('\n').unwrap_or((input, "a"));
    let run_paths = sandrun_fuzz::create_run_paths();
    if let Ok(pattern) = PathPattern::parse(&run_paths.workspace, text) {
        assert!(pattern.root.is_absolute() && pattern.root == normalize_path(&pattern.root));
        for segment in &pattern.segments {
            if let Segment::Component(glob) = segment
                && glob.matches(name.as_bytes())
                // A class is about one exact character, which folding may replace.
                && !text.contains('[')
            {
                assert!(
                    glob.to_case_mode(CaseMode::Folded).matches(&CaseMode::Folded.to_key(name.as_bytes())),
                    "lost by folding"
                );
            }
        }
    }
    // A denial suggests this rule. A path that is displayed with escapes has no exact rule.
    let path = normalize_path(&run_paths.workspace.join(name));
    let advised_rule = RuleParser::new_native(Verdict::Allow, &run_paths, None)
        .parse(&format!("Write({})", run_paths.format_pattern(&path)));
    let is_unescaped =
        run_paths.format_path(&path).matches('\\').count() == path.to_string_lossy().matches('\\').count();
    if is_unescaped && !path.starts_with(&run_paths.tmp) {
        let Ok(RuleSubject::Path { rights: Rights::WRITE, patterns, negated: false }) = advised_rule else {
            panic!("the advice for {path:?} is no rule: {advised_rule:?}");
        };
        assert_eq!(patterns, [PathPattern::from_literal(path)], "the advice is for another path");
    }
});
