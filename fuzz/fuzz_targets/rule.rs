//! A rule, a line break, and a target to evaluate. Serializing the policy changes no verdict.
#![no_main]

use sandrun::internals::config::dialect::Dialect;
use sandrun::internals::config::pattern_warnings::find_pattern_warning;
use sandrun::internals::config::rule_parser::RuleParser;
use sandrun::internals::policy::command::invocation::list_script_invocations;
use sandrun::internals::policy::http::{HttpRequest, RefUpdate};
use sandrun::internals::policy::tool::ToolCall;
use sandrun::internals::policy::{
    Invocation, Layer, PathRequest, Policy, Request, Rights, Role, Rule, RuleSource, Verdict, normalize_path,
};
use std::collections::BTreeMap;
use std::ffi::OsString;

fn list_verdicts(policy: &Policy, target: &str) -> Vec<Verdict> {
    let path = normalize_path(&sandrun_fuzz::create_run_paths().workspace.join(target));
    let words: Vec<OsString> = target.split(' ').map(Into::into).collect();
    let (command, script) =
        (Invocation::new(&[&words[0]], &words[1..], true), list_script_invocations(target, |_| Vec::new()));
    let arguments = [("p".into(), target.into())].into_iter().collect();
    let call =
        ToolCall::from_qualified_name(target, None).or(ToolCall::from_qualified_name("mcp__a__b", Some(arguments)));
    let endpoint = target.parse().ok();
    let http_request =
        target.parse().ok().zip("a.test".parse().ok()).map(|(path, host)| HttpRequest::new("POST", host, path));
    let update = http_request.clone().and_then(|request| RefUpdate::new(request, "refs/heads/a".into(), false));
    let requests = [
        Request::Path(PathRequest::new(Rights::WRITE, &path, false)),
        Request::Run(&command),
        Request::Env { name: target.as_bytes(), is_credential: true },
        Request::AgentTool(target),
    ];
    let requests = requests
        .into_iter()
        .chain(script.iter().map(Request::Run))
        .chain(endpoint.iter().map(Request::Net))
        .chain(http_request.iter().map(Request::Http))
        .chain(update.iter().map(Request::GitPush))
        .chain(call.iter().map(Request::Tool));
    requests.map(|request| policy.decide(request).verdict).collect()
}

libfuzzer_sys::fuzz_target!(|input: &str| {
    let (text, target) = input.split_once('\n').unwrap_or((input, "a"));
    let (run_paths, vars) = (sandrun_fuzz::create_run_paths(), BTreeMap::from([("V".into(), "a*".into())]));
    find_pattern_warning(text, false);
    for (dialect, verdict) in [(Dialect::Native, Verdict::Allow), (Dialect::Claude, Verdict::Deny)] {
        let context = RuleParser { dialect, ..RuleParser::new_native(verdict, &run_paths, Some(&vars)) };
        let Ok(subject) = context.parse(text) else { continue };
        let source = RuleSource::new(Layer::User, "fuzz");
        let rule = Rule::new(text.into(), verdict, subject, source, Role::Plain, 0);
        assert!(!rule.to_citation().rule.contains(char::is_control));
        let policy = Policy::new(vec![rule], Default::default());
        policy.decide_literal_subject(&policy.rules()[0].subject);
        let sent = serde_json::from_slice(&serde_json::to_vec(&policy).unwrap()).unwrap();
        assert_eq!(list_verdicts(&policy, target), list_verdicts(&sent, target));
    }
});
