//! A parsed rule, independent of the file format that it came from.

use crate::policy::command::pattern::CommandPattern;
use crate::policy::host::HostPattern;
use crate::policy::http::pattern::{GitPushPattern, HttpPattern};
use crate::policy::path::pattern::PathPattern;
use crate::policy::rights::Rights;
use crate::policy::tool::ToolPattern;
use crate::text::{Escaped, escape};
use serde::{Deserialize, Serialize};
use std::fmt;
use std::sync::Arc;

/// The result of evaluating a request, ordered from the most permissive to the most restrictive.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    /// The request is allowed.
    Allow,
    /// The request blocks until it is approved or rejected.
    Ask,
    /// The request is denied.
    Deny,
}

impl Verdict {
    /// `allow`, `ask` or `deny`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Allow => "allow",
            Self::Ask => "ask",
            Self::Deny => "deny",
        }
    }
}

/// The configuration layer that a rule comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Layer {
    Managed,
    User,
    Project,
    Local,
    CommandLine,
    /// A runtime rule, added to one live run.
    Run,
    BuiltIn,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct RuleSource {
    pub layer: Layer,
    /// The display path: relative to the workspace or to `~` where possible.
    pub file: Arc<str>,
    /// The 1-based line number, or 0 if the source has no lines.
    pub line: u32,
}

impl RuleSource {
    pub fn new(layer: Layer, file: &str) -> Self {
        Self { layer, file: file.into(), line: 0 }
    }
}

impl fmt::Display for RuleSource {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        Escaped(&*self.file).fmt(formatter)?;
        if self.line > 0 { write!(formatter, ":{}", self.line) } else { Ok(()) }
    }
}

/// The syntax of a file whose credentials are redacted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum ConfigFormat {
    Git,
    /// As `Git`, if the contents start with a repository header. Any directory can be a bare repository.
    PossiblyGit,
    /// Any key-value syntax: TOML, INI, YAML, XML or shell.
    KeyValue,
}

/// What created a rule. Code that treats a rule specially tests this, never `Rule::text`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum RuleKind {
    /// From a policy file, an imported settings file, a flag or a runtime command.
    Configured,
    /// The negation that an `unprotect` entry adds.
    Unprotect,
    /// The negation that exempts the system certificate stores from an unanchored restriction.
    CertificateExemption,
    /// From `base.toml`; `unprotect` cannot override it.
    Base,
    /// The deny that keeps a run from modifying its own policy files.
    PolicyFiles,
    /// The deny that keeps a run from modifying the repository from which `--policy-from` reads.
    PolicyRevision,
    /// From `protected.toml`.
    Protection,
    /// From `git.toml`.
    GitProtection,
    /// The ask on the hooks and programs that git executes.
    GitPrograms,
    /// The deny on user git configuration files that contain a credential.
    GitCredentials,
    /// A preset's read grant on the files that the user's agent settings reference.
    AgentReferences,
    /// A write ask on files that are read with placeholders for their values, or a negation of one.
    Mask,
    /// A preset's ask on the settings files whose changes the broker validates.
    AgentSettings,
    /// A preset's write grant on `$STORE`.
    AgentStore,
    /// A profile's grant on `$WORKSPACE`.
    WorkspaceGrant,
    /// A deny that keeps an agent's tools from what only the agent needs.
    ToolRestriction,
    /// Any other rule of a profile, a rule set or a preset.
    BuiltIn,
}

/// How the source text of a path rule anchors its pattern.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum PatternAnchor {
    /// The pattern starts with `/`, `~` or a variable.
    Explicit,
    /// The pattern starts with `**/`.
    AnyDepth,
    /// Any other pattern, or a rule that has none.
    Implicit,
}

impl PatternAnchor {
    fn from_rule_text(text: &str) -> Self {
        let pattern = text.split_once('(').map_or("", |(_, pattern)| pattern).trim_start_matches([' ', '!']);
        if pattern.starts_with(['/', '~', '$']) {
            Self::Explicit
        } else if pattern.starts_with("**/") {
            Self::AnyDepth
        } else {
            Self::Implicit
        }
    }
}

/// Identifies a rule across the policies of a run and its sub-runs, where its index differs.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct RuleKey {
    text: String,
    source: RuleSource,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum RuleSubject {
    Path {
        rights: Rights,
        patterns: Vec<PathPattern>,
        /// The pattern starts with `!`, and exempts its paths from earlier rules of the same list.
        negated: bool,
    },
    Command(CommandPattern),
    Net(HostPattern),
    Http(HttpPattern),
    GitPush(GitPushPattern),
    /// `None` is every port.
    Listen(Option<u16>),
    /// An environment variable name, with `*` as a wildcard.
    Env(String),
    Mcp(ToolPattern),
    /// The name of a tool that is built into the agent. `Rule::text` is the pattern.
    AgentTool(String),
}

impl RuleSubject {
    /// The hosts of an `Http` or `GitPush` rule.
    pub fn as_http_host(&self) -> Option<&HostPattern> {
        match self {
            Self::Http(pattern) => Some(&pattern.host),
            Self::GitPush(pattern) => Some(&pattern.host),
            _ => None,
        }
    }

    /// The hosts of a `Net`, `Http` or `GitPush` rule.
    pub fn as_host_pattern(&self) -> Option<&HostPattern> {
        if let Self::Net(pattern) = self { Some(pattern) } else { self.as_http_host() }
    }
}

/// How a matching rule contributes to a decision, in addition to its verdict.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Role {
    /// A rule with no special treatment.
    Plain,
    /// An ask that grants nothing: it applies only to requests that another rule allows.
    RestrictOnly,
    /// An allow from the profiles in this bit mask. A request needs one from every profile of the run.
    Profile(u8),
    /// As `Profile`, but only for directory entries that the run created.
    CreatedByRun(u8),
    /// An allow from every profile, for world-readable files only.
    WorldReadable,
    /// Grants nothing. Reads of a matching file return its contents with credentials redacted.
    Redacted(ConfigFormat),
    /// Grants nothing. Sets `Decision::suppress_report` on a matching denial.
    Unreported,
    /// A runtime rule that approves every matching ask.
    Approval,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Rule {
    /// The source text, for display.
    pub text: String,
    pub verdict: Verdict,
    pub subject: RuleSubject,
    pub source: RuleSource,
    pub role: Role,
    /// The rule list that contains the rule. A negation affects only its own list.
    pub list_id: u32,
    pub kind: RuleKind,
    pub anchor: PatternAnchor,
}

impl Rule {
    pub fn is_negation(&self) -> bool {
        matches!(self.subject, RuleSubject::Path { negated: true, .. })
    }

    /// `kind` is `BuiltIn` or `Configured`, according to the layer of `source`.
    pub fn new(
        text: String,
        verdict: Verdict,
        subject: RuleSubject,
        source: RuleSource,
        role: Role,
        list: u32,
    ) -> Self {
        let kind = if source.layer == Layer::BuiltIn { RuleKind::BuiltIn } else { RuleKind::Configured };
        let anchor = PatternAnchor::from_rule_text(&text);
        Self { text, verdict, subject, source, role, list_id: list, kind, anchor }
    }

    pub fn to_key(&self) -> RuleKey {
        RuleKey { text: self.text.clone(), source: self.source.clone() }
    }

    pub fn has_key(&self, key: &RuleKey) -> bool {
        self.text == key.text && self.source == key.source
    }

    /// Whether the rule restricts what it matches: a deny, an ask, or a marker such as `Role::Redacted`.
    pub fn is_restriction(&self) -> bool {
        let is_marker = !self.is_grant() && !matches!(self.role, Role::Plain | Role::Unreported | Role::Approval);
        self.verdict != Verdict::Allow || is_marker
    }

    /// Whether the rule is a built-in ask on a file that is executed automatically.
    pub fn is_protection(&self) -> bool {
        self.is_git_protection()
            || self.verdict == Verdict::Ask && matches!(self.kind, RuleKind::Protection | RuleKind::AgentSettings)
    }

    pub fn is_git_protection(&self) -> bool {
        self.verdict == Verdict::Ask && matches!(self.kind, RuleKind::GitProtection | RuleKind::GitPrograms)
    }

    pub fn to_citation(&self) -> Citation {
        Citation { rule: escape(&self.text), source: self.source.to_string() }
    }

    /// Whether the rule can grant a request that would otherwise be denied by default.
    pub fn is_grant(&self) -> bool {
        let is_negation = self.is_negation();
        let is_granting_role =
            matches!(self.role, Role::Plain | Role::Profile(_) | Role::CreatedByRun(_) | Role::WorldReadable);
        self.verdict != Verdict::Deny && is_granting_role && !is_negation
    }

    /// The rights and patterns of a path rule that is not a negation.
    pub fn as_path_rule(&self) -> Option<(Rights, &[PathPattern])> {
        match &self.subject {
            RuleSubject::Path { rights, patterns, negated: false } => Some((*rights, patterns)),
            _ => None,
        }
    }
}

/// A rule's text and source, both escaped for display.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Citation {
    pub rule: String,
    pub source: String,
}

impl fmt::Display for Citation {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let preposition =
            if self.source.starts_with(['-']) || self.source.starts_with("built-in") { "from" } else { "at" };
        write!(formatter, "{} {preposition} {}", self.rule, self.source)
    }
}
