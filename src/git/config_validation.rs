//! Decides whether a change to a repository's configuration consists of inert settings only.

use crate::git::config::{Setting, parse_config};
use crate::git::repository::is_submodule_worktree;
use crate::policy::credentials::redact_value;
use crate::sys::paths::normalize_path;
use crate::sys::symlinks::has_no_symlinks;
use serde::Deserialize;
use std::collections::{HashMap, HashSet};
use std::path::{Component, Path};
use std::sync::LazyLock;

static ALLOWLIST: LazyLock<SettingAllowlist> = LazyLock::new(|| {
    toml::from_str(include_str!("../../policies/git-settings.toml")).expect("policies/git-settings.toml is valid")
});

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct SettingAllowlist {
    write_once: HashSet<String>,
    inert: HashMap<String, ValueConstraint>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum ValueConstraint {
    OneOf(Vec<String>),
    Type(ValueType),
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "snake_case")]
enum ValueType {
    Boolean,
    /// A keyword or a number.
    Word,
    /// A ref name, refspec or object filter.
    Ref,
    /// One line that is not an option.
    Line,
    /// Any text without terminal control characters.
    Text,
    /// A path, or a URL of a transport that is built into git.
    Url,
    /// A `Url` whose remote name does not capture pushes that went elsewhere before.
    RemoteUrl,
    /// `.`, or a remote that satisfies [`SettingValidator::is_trusted_remote`].
    TrustedRemote,
    /// A boolean on a trusted remote: git fetches from a promisor remote implicitly.
    PromisorFlag,
    /// A boolean on a new remote of a bare repository: a push to a mirror deletes refs.
    MirrorFlag,
    /// A submodule's own checkout.
    SubmoduleWorktree,
}

/// Why a change needs approval. Each `String` is a dotted key, without credentials or control characters.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum UnsafeChange {
    #[error("the git configuration has a syntax error")]
    Syntax,
    #[error("{0} is not a known inert git setting")]
    UnknownKey(String),
    #[error("the new value of {0} is not known to be inert")]
    UnsafeValue(String),
    #[error("{0} is changed, reordered or removed")]
    Modified(String),
    #[error("{0} would send pushes to another repository")]
    RedirectedPush(String),
}

/// The inputs of the validation besides the old and the new contents.
#[derive(Clone, Copy, Debug, Default)]
pub struct ChangeContext<'a> {
    /// The real path of the directory that contains the file. Without it, a new `core.worktree` needs approval.
    pub git_directory: Option<&'a Path>,
    /// The file before the run first changed it, empty for a repository that the run created. Without it, every
    /// remote of `old` is trusted.
    pub initial: Option<&'a [u8]>,
    /// Whether the file is a `config.worktree`, in which a remote's URL would be added to those in `config`.
    pub is_worktree_config: bool,
}

/// [`validate_change_in`] with no context.
#[cfg(any(test, feature = "internals"))]
pub fn validate_change(old: &[u8], new: &[u8]) -> Result<(), UnsafeChange> {
    validate_change_in(ChangeContext::default(), old, new)
}

/// Succeeds if `new` differs from `old` only by inert settings. `old` is empty for a new file.
pub fn validate_change_in(context: ChangeContext, old: &[u8], new: &[u8]) -> Result<(), UnsafeChange> {
    // git truncates names and values at a NUL.
    let (Some(old), Some(new), false) = (parse_config(old), parse_config(new), new.contains(&0)) else {
        return Err(UnsafeChange::Syntax);
    };
    let initial = context.initial.map(|bytes| parse_config(bytes).ok_or(UnsafeChange::Syntax)).transpose()?;
    let validator = SettingValidator {
        git_directory: context.git_directory,
        is_worktree_config: context.is_worktree_config,
        initial_remotes: initial.as_deref().map(collect_remotes),
        old_remotes: collect_remotes(&old),
        new_remotes: collect_remotes(&new),
        old_settings: &old,
        old_worktree: old.iter().rfind(|setting| setting.has_key("core", "worktree")),
        is_bare: new
            .iter()
            .rfind(|setting| setting.has_key("core", "bare"))
            .is_some_and(|bare| bare.get_value() == "true"),
    };
    // Every value of a frozen key must stay, in order, because an inert value can override one that is not.
    let is_write_once = |setting: &Setting| {
        ALLOWLIST.write_once.contains(&format_pattern(setting)) && !validator.is_editable_remote(setting)
    };
    let frozen_keys: HashSet<_> =
        old.iter().filter(|setting| is_write_once(setting) || !validator.is_inert(setting)).map(get_key).collect();
    let is_frozen = |setting: &&Setting| frozen_keys.contains(&get_key(setting));
    if let Some(added) = new.iter().find(|setting| !is_frozen(setting) && !validator.is_inert(setting)) {
        let name = format_safe_name(added);
        let is_known = find_constraint(added).is_some();
        return Err(if is_known { UnsafeChange::UnsafeValue(name) } else { UnsafeChange::UnknownKey(name) });
    }
    let (mut old_frozen, mut new_frozen) = (old.iter().filter(is_frozen), new.iter().filter(is_frozen));
    loop {
        match (old_frozen.next(), new_frozen.next()) {
            (None, None) => return validator.validate_remotes(&new),
            (before, after) if before == after => {}
            (_, Some(added)) if !old.contains(added) => return Err(UnsafeChange::Modified(format_safe_name(added))),
            (Some(setting), _) | (_, Some(setting)) => return Err(UnsafeChange::Modified(format_safe_name(setting))),
        }
    }
}

fn get_key(setting: &Setting) -> (&str, Option<&[u8]>, &str) {
    (&setting.section, setting.subsection.as_deref(), &setting.key)
}

/// The key of `setting` in the format of `git-settings.toml`.
fn format_pattern(setting: &Setting) -> String {
    format!("{}.{}{}", setting.section, if setting.subsection.is_some() { "*." } else { "" }, setting.key)
}

fn format_safe_name(setting: &Setting) -> String {
    let name = setting.format_name().into_bytes();
    redact_value(b"", &name).unwrap_or(name).escape_ascii().to_string()
}

fn find_constraint(setting: &Setting) -> Option<&'static ValueConstraint> {
    let find_section_constraint = || ALLOWLIST.inert.get(&format!("{}.*", setting.section));
    ALLOWLIST
        .inert
        .get(&format_pattern(setting))
        .or_else(|| find_section_constraint().filter(|_| setting.subsection.is_none()))
}

/// For each remote's name, its `url` and `pushurl` keys with their normalized values.
type RemoteTable<'a> = HashMap<&'a [u8], Vec<(&'a str, Vec<u8>)>>;

fn collect_remotes(settings: &[Setting]) -> RemoteTable<'_> {
    let mut remotes = RemoteTable::new();
    for setting in settings.iter().filter(|setting| setting.section == "remote") {
        if let (Some(name), "url" | "pushurl") = (setting.subsection.as_deref(), &*setting.key) {
            let url = setting.value.as_deref().unwrap_or_default();
            let url = normalize_hosted_url(url).map_or_else(|| url.to_vec(), String::into_bytes);
            remotes.entry(name).or_default().push((&setting.key, url));
        }
    }
    remotes.retain(|_, urls| urls.iter().any(|(key, _)| *key == "url"));
    remotes
}

/// Returns one spelling for the HTTPS and SSH URLs of a hosted repository. `None` if `url` has a port, a credential or
/// any other form.
fn normalize_hosted_url(url: &[u8]) -> Option<String> {
    let url = str::from_utf8(url).ok()?;
    let (host, path) = match url.strip_prefix("https://").or(url.strip_prefix("ssh://git@")) {
        Some(address) => address.split_once('/')?,
        None => url.strip_prefix("git@")?.split_once(':')?,
    };
    (is_word(host.as_bytes(), b"-.") && is_word(path.as_bytes(), b"-._/"))
        .then(|| format!("https://{host}/{}", path.strip_suffix(".git").unwrap_or(path)))
}

/// Returns the name of the remote that `setting` configures or selects.
fn find_referenced_remote(setting: &Setting) -> Option<&[u8]> {
    match &*setting.key {
        _ if setting.section == "remote" && setting.subsection.is_some() => setting.subsection.as_deref(),
        "remote" | "pushremote" | "pushdefault" | "defaultremote" | "partialclone" => setting.value.as_deref(),
        _ => None,
    }
}

struct SettingValidator<'a> {
    git_directory: Option<&'a Path>,
    is_worktree_config: bool,
    initial_remotes: Option<RemoteTable<'a>>,
    old_remotes: RemoteTable<'a>,
    new_remotes: RemoteTable<'a>,
    old_settings: &'a [Setting],
    old_worktree: Option<&'a Setting>,
    is_bare: bool,
}

impl SettingValidator<'_> {
    /// The remotes that the user configured, as far as is known.
    fn get_user_remotes(&self) -> &RemoteTable<'_> {
        self.initial_remotes.as_ref().unwrap_or(&self.old_remotes)
    }

    /// Whether `name` has the URLs that the user gave it, or is a new name for one of the user's remotes.
    fn is_user_remote(&self, name: &[u8]) -> bool {
        let user_remotes = self.get_user_remotes();
        self.new_remotes.get(name).is_some_and(|urls| match user_remotes.get(name) {
            // The old URLs differ from the initial ones only after an approval, or a change outside the run.
            Some(user_urls) => urls == user_urls || self.old_remotes.get(name) == Some(urls),
            None => user_remotes.values().any(|user_urls| user_urls == urls),
        })
    }

    /// Whether `setting` belongs to a remote that can be removed. git looks for a missing remote in `remotes` and
    /// `branches`, which are protected only in a directory named `.git`.
    fn is_editable_remote(&self, setting: &Setting) -> bool {
        let name = setting.subsection.as_deref().filter(|_| setting.section == "remote");
        name.zip(self.initial_remotes.as_ref()).is_some_and(|(name, remotes)| {
            !remotes.contains_key(name) || self.git_directory.is_some_and(|directory| directory.ends_with(".git"))
        })
    }

    /// Fails if a change to the remotes gives an unchanged setting in `new`, or git's default, another destination.
    fn validate_remotes(&self, new: &[Setting]) -> Result<(), UnsafeChange> {
        let is_redirected =
            |name: &[u8]| self.new_remotes.get(name).is_some_and(|urls| self.old_remotes.get(name) != Some(urls));
        // git pushes to a repository's only remote by default.
        let lacks_trusted_remote =
            self.new_remotes != self.old_remotes && !self.new_remotes.keys().any(|name| self.is_trusted_remote(name));
        let redirected_setting = new.iter().find(|setting| {
            find_referenced_remote(setting).is_some_and(is_redirected) && !self.is_inert(setting)
                || lacks_trusted_remote && setting.has_key("remote", "url")
        });
        redirected_setting.map_or(Ok(()), |setting| Err(UnsafeChange::RedirectedPush(format_safe_name(setting))))
    }

    /// Whether `name` is one of the user's remotes, or any remote of a repository in which the user has none.
    /// git reads a name that is not a remote as a path or a URL.
    fn is_trusted_remote(&self, name: &[u8]) -> bool {
        self.is_user_remote(name) || self.new_remotes.contains_key(name) && self.get_user_remotes().is_empty()
    }

    fn is_inert(&self, setting: &Setting) -> bool {
        let value = setting.value.as_deref().unwrap_or(b"true");
        let remote = setting.subsection.as_deref().unwrap_or_default();
        let value_type = match find_constraint(setting) {
            None => return false,
            Some(_) if self.is_worktree_config && setting.section == "remote" => return false,
            Some(ValueConstraint::OneOf(words)) => return words.iter().any(|word| word.as_bytes() == value),
            Some(ValueConstraint::Type(value_type)) => *value_type,
        };
        let is_removed = |name: &[u8]| !self.new_remotes.contains_key(name);
        match value_type {
            ValueType::Boolean => is_boolean(value),
            ValueType::Word => is_word(value, b"-"),
            // Without a value, git rejects the file.
            _ if setting.value.is_none() => false,
            ValueType::Ref => is_line(value) && !value.contains(&b' '),
            ValueType::Line => is_line(value),
            ValueType::Text => !value.iter().any(|byte| byte.is_ascii_control() && !b"\n\t".contains(byte)),
            ValueType::Url => is_inert_url(value),
            ValueType::RemoteUrl => {
                // A remote named like a URL or a path replaces it, and `origin` is the default for every branch.
                let is_new_name = remote != b"origin" && !self.get_user_remotes().contains_key(remote);
                is_plain_name(remote)
                    && (is_new_name || is_removed(remote) || self.is_trusted_remote(remote))
                    && is_inert_url(value)
            }
            ValueType::TrustedRemote => {
                // `git remote rename` updates the branches after the remote's section.
                let is_dangling = is_plain_name(value) && is_removed(value) && self.old_settings.contains(setting);
                value == b"." || is_dangling || self.is_trusted_remote(value)
            }
            ValueType::PromisorFlag => is_boolean(value) && self.is_trusted_remote(remote),
            ValueType::MirrorFlag => {
                let is_initial = self.initial_remotes.as_ref().is_some_and(|remotes| remotes.contains_key(remote));
                let is_renamed = !self.get_user_remotes().contains_key(remote) && self.is_user_remote(remote);
                is_boolean(value) && self.is_bare && !is_initial && !is_renamed
            }
            ValueType::SubmoduleWorktree => self.git_directory.is_some_and(|git_directory| {
                // `git submodule deinit` and `git mv` remove the checkout before they remove the old value.
                let is_submodule = git_directory.iter().any(|name| name == "modules");
                let is_old_value = self.old_worktree == Some(setting);
                let worktree = Path::new(setting.get_value());
                // `cp` and `tar` can write the config before the checkout's gitfile.
                let is_checkout =
                    || is_nested_checkout(git_directory, worktree) || is_submodule_worktree(git_directory, worktree);
                is_submodule && (is_old_value || is_checkout())
            }),
        }
    }
}

/// Whether `worktree`, a value of `core.worktree` in `git_directory`, ascends exactly to the superproject's top level
/// and descends from there through no symlink. It then stays in the superproject wherever that is moved.
pub fn is_nested_checkout(git_directory: &Path, worktree: &Path) -> bool {
    let Some(depth) = git_directory.iter().rev().position(|name| name == ".git") else { return false };
    let components = Vec::from_iter(worktree.components());
    let Some((ascent, descent)) = components.split_at_checked(depth + 1) else { return false };
    git_directory.ancestors().take(depth).last().is_some_and(|directory| directory.ends_with("modules"))
        && ascent.iter().all(|component| *component == Component::ParentDir)
        && !descent.is_empty()
        && descent.iter().all(|name| matches!(name, Component::Normal(name) if !name.eq_ignore_ascii_case(".git")))
        && has_no_symlinks(&normalize_path(&git_directory.join(worktree)))
}

/// Whether `name` is neither a URL nor a path with several components.
fn is_plain_name(name: &[u8]) -> bool {
    is_word(name, b"-_.+@") && !name.starts_with(b".")
}

fn is_boolean(value: &[u8]) -> bool {
    ["true", "false", "yes", "no", "on", "off", "1", "0"].iter().any(|word| value.eq_ignore_ascii_case(word.as_bytes()))
}

/// Whether `value` consists of letters, digits and `punctuation`, and is neither empty nor an option.
fn is_word(value: &[u8], punctuation: &[u8]) -> bool {
    value.first().is_some_and(|first| *first != b'-')
        && value.iter().all(|byte| byte.is_ascii_alphanumeric() || punctuation.contains(byte))
}

fn is_line(value: &[u8]) -> bool {
    !value.starts_with(b"-") && !value.iter().any(u8::is_ascii_control)
}

/// Any other scheme, and `NAME::ADDRESS`, makes git execute a remote helper.
fn is_inert_url(url: &[u8]) -> bool {
    let decoded = Vec::from_iter(percent_encoding::percent_decode(url));
    let Some(url) = str::from_utf8(url).ok().filter(|url| !url.is_empty() && is_line(&decoded)) else { return false };
    // ssh substitutes the user and the host into shell commands such as ProxyCommand.
    let is_ssh_authority = |authority: &str| authority.split('@').all(|part| is_ssh_name(part.as_bytes()));
    let Some((prefix, rest)) = url.split_once(':').filter(|(prefix, _)| !prefix.contains('/')) else {
        return !url.contains("://");
    };
    let Some(address) = rest.strip_prefix("//") else {
        return is_ssh_authority(prefix)
            && !rest.starts_with([':', '-'])
            && !rest.contains(['[', ']'])
            && !rest.contains("://");
    };
    let (authority, path) = address.split_once('/').unwrap_or((address, ""));
    match prefix {
        "http" | "https" => is_word(authority.as_bytes(), b"-._~:@%[]+=!*"),
        // git looks for a bracketed host in the whole URL.
        "ssh" | "git+ssh" | "ssh+git" | "git" => is_ssh_authority(authority) && !path.contains(['[', '%']),
        "file" => authority.is_empty(),
        _ => false,
    }
}

/// A user, or a host with an optional port.
fn is_ssh_name(name: &[u8]) -> bool {
    is_word(name.strip_prefix(b"[").unwrap_or(name), b"-._:]")
}

#[cfg(test)]
mod tests {
    use super::*;

    const OLD: &str =
        "[core]\n\tbare = false\n[remote \"origin\"]\n\turl = ../x\n[branch \"main\"]\n\tremote = origin\n";

    fn validate_text(old: &str, new: &str) -> Result<(), UnsafeChange> {
        validate_change(old.as_bytes(), new.as_bytes())
    }

    #[test]
    fn inert_additions_pass() {
        for added in [
            "[branch \"a/b\"]\n\tremote = origin\n\tmerge = refs/heads/a\n",
            "[user]\r\n\tname = Zoë O'Neil\r\n\temail = a@example.com\r\n",
            "[remote \"fork\"]\nurl = git@example.com:a/b.git\nfetch = +refs/heads/*:refs/remotes/fork/*\n",
            "[remote \"a\"] url = https://user:p%40ss@example.com:8443/a%20b\n",
            "[remote \"a\"] url = ssh://git@[::1]:22/~a/b\n",
            "[submodule \"lib/a\"]\nactive = true\nurl = /srv/a b.git\nupdate = rebase\n",
            "[advice] detachedHead = false # comment\n",
        ] {
            assert_eq!(validate_text(OLD, &format!("{OLD}{added}")), Ok(()), "{added}");
        }
        assert_eq!(validate_text("", OLD), Ok(()));
    }

    #[test]
    fn unsafe_additions_are_rejected_by_key() {
        for (added, key) in [
            ("[branch \"a\"] [core] fsmonitor = x", "core.fsmonitor"),
            ("[branch \"a\"]\nmerge = refs/x # \\\n[core]\npager = x", "core.pager"),
            ("[include] path = x", "include.path"),
            ("[core] worktree = ../..", "core.worktree"),
            ("[core] bare = true", "core.bare"),
            ("[branch \"a\"] remote = ./injected", "branch.a.remote"),
            ("[branch \"a\"] merge = --upload-pack=x", "branch.a.merge"),
            ("[remote \"b\"] url = ../y\n[branch \"main\"] pushRemote = b", "branch.main.pushremote"),
            ("[remote \"origin\"] url = ../y", "remote.origin.url"),
            ("[remote.origin] url = ../y", "remote.origin.url"),
            ("[remote \"origin\"] pushurl = ../y", "remote.origin.pushurl"),
            ("[remote \"origin\"] mirror = true", "remote.origin.mirror"),
            ("[remote \".\"] url = ../y", "remote...url"),
            ("[submodule \"a\"] update = !x", "submodule.a.update"),
            ("[color \"\x1b\"] ui = x", "color.\\x1b.ui"),
            ("[url \"https://a:hunter2@h/\"] insteadOf = x", "url.https://a:sandrun-redacted@h/.insteadof"),
        ] {
            let message = validate_text(OLD, &format!("{OLD}{added}\n")).unwrap_err().to_string();
            assert!(message.contains(key), "{added}: {message}");
        }
        for added in ["[branch \"a\n", "[user] name = a\0b\n"] {
            assert_eq!(validate_change(b"", added.as_bytes()), Err(UnsafeChange::Syntax));
        }
    }

    #[test]
    fn urls_that_select_a_helper_or_inject_an_option_are_rejected() {
        let urls = "ext::sh fd::3 helper://a HTTPS://a -oProxyCommand=x:a ssh://-oProxyCommand=x/a ssh://%2dx/a a@-b:c \
            ssh://[-x]/a ssh://a`b`/c $(a):b host:-x https://a/%0ahost=b ssh://a/@[-x]/b ssh://a/@%5b-x]/b a:b@[-x]:c ./a://b";
        for url in urls.split(' ').chain([""]) {
            assert!(!is_inert_url(url.as_bytes()), "{url}");
        }
    }

    #[test]
    fn overriding_settings_cannot_be_removed_or_reordered() {
        let [command, none, include] =
            ["[submodule \"a\"] update = !x\n", "[submodule \"a\"] update = none\n", "[include] path = x\n"];
        for (old, new) in [
            ([command, none], [command, ""]),
            ([command, none], [none, command]),
            ([include, none], [none, include]),
            ([include, "[core] hooksPath = /dev/null\n"], [include, ""]),
            ([OLD, ""], ["[core] bare = false\n", ""]),
        ] {
            assert!(
                validate_text(&old.concat(), &new.concat()).unwrap_err().to_string().ends_with("removed"),
                "{new:?}"
            );
        }
        assert_eq!(validate_text(&format!("{include}[branch \"a\"] merge = refs/heads/a\n"), include), Ok(()));
    }

    #[test]
    fn branch_cannot_track_a_remote_that_the_run_added_beside_the_users() {
        let old = format!("{OLD}[remote \"added\"] url = https://example.com/a\n");
        let new = old.replace("remote = origin", "remote = added");
        let validate_from = |initial: &str| {
            let context = ChangeContext { initial: Some(initial.as_bytes()), ..ChangeContext::default() };
            validate_change_in(context, old.as_bytes(), new.as_bytes())
        };
        assert_eq!(validate_from(OLD), Err(UnsafeChange::UnsafeValue("branch.main.remote".into())));
        assert_eq!((validate_from(&old), validate_from("")), (Ok(()), Ok(())));
    }

    #[test]
    fn worktree_must_be_a_directory_of_the_superproject() {
        let directory = tempfile::tempdir().unwrap();
        let root = directory.path().canonicalize().unwrap();
        let git_directory = root.join(".git/modules/a");
        for path in [&git_directory, &root.join("a"), &root.join("b"), &root.join(".git/hooks")] {
            std::fs::create_dir_all(path).unwrap();
        }
        std::fs::write(root.join("a/.git"), "gitdir: ../.git/modules/a\n").unwrap();
        std::fs::write(root.join(".git/hooks/.git"), "gitdir: ../modules/a\n").unwrap();
        std::os::unix::fs::symlink("a", root.join("link")).unwrap();
        let context = ChangeContext { git_directory: Some(&git_directory), ..ChangeContext::default() };
        let is_accepted =
            |value: &str| validate_change_in(context, b"", format!("[core] worktree = {value}").as_bytes()).is_ok();
        assert!(is_accepted("../../../a") && is_accepted("../../../b"));
        for value in ["../../../../b", "../../../link", "../../../b/../a", "../../hooks", "../../..", "/"] {
            assert!(!is_accepted(value), "{value}");
        }
    }
}
