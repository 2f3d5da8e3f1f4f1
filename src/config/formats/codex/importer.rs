//! Converts Codex's requirements and merged configuration to the rules, locks and profile of a document.

use super::config::{CodexConfig, ConfigSetting, ConfigValue};
use super::filesystem::{FilesystemRestriction, convert_filesystem, resolve_path};
use crate::config::dialect::{Dialect, ListKind};
use crate::config::document::{Lock, LockKind, PolicyDocument};
use crate::config::error::ConfigError;
use crate::config::formats::error::ImportError;
use crate::config::run_paths::RunPaths;
use crate::config::source_text::RuleEntry;
use crate::policy::path::pattern::escape_pattern;
use crate::policy::{Layer, RuleSource, Verdict};

/// Keys of a `network` table that are imported or restrict nothing that sandrun would allow.
const KNOWN_NETWORK_KEYS: &str = "enabled domains allowed_domains denied_domains managed_allowed_domains_only \
    unix_sockets allow_unix_sockets allow_local_binding allow_upstream_proxy proxy_url socks_url http_port socks_port \
    enable_socks5 enable_socks5_udp transparent_tcp dangerously_allow_non_loopback_proxy \
    dangerously_allow_all_unix_sockets danger_full_access_denylist_only credentials credential_broker";

pub(super) struct CodexImporter<'a> {
    run_paths: &'a RunPaths,
    document: PolicyDocument,
    requirements: &'a CodexConfig,
}

impl<'a> CodexImporter<'a> {
    pub fn new(run_paths: &'a RunPaths, requirements: &'a CodexConfig) -> Self {
        let document = PolicyDocument::new(RuleSource::new(Layer::User, "Codex's configuration"), Dialect::Codex);
        Self { run_paths, document, requirements }
    }

    pub fn into_document(self) -> PolicyDocument {
        self.document
    }

    /// Adds `entries`, a rule followed by its negations, unless the document already has an identical list.
    fn add_rule(&mut self, verdict: Verdict, entries: Vec<RuleEntry>) {
        let get_texts = |entries: &[RuleEntry]| Vec::from_iter(entries.iter().map(|entry| entry.text.clone()));
        let mut lists = self.document.main.lists.iter();
        if !lists.any(|list| list.verdict == verdict && get_texts(&list.entries) == get_texts(&entries)) {
            self.document.add_list(ListKind::Sandbox, verdict, entries);
        }
    }

    fn add_deny(&mut self, text: String, source: &RuleSource) {
        self.add_rule(Verdict::Deny, vec![RuleEntry { text, source: source.clone() }]);
    }

    fn add_unsupported_key(&mut self, key: String, source: &RuleSource) {
        self.document.imported.unsupported.push(RuleEntry { text: key, source: source.clone() });
    }

    fn set_read_only(&mut self, source: &RuleSource) {
        self.document.main.profile = Some(RuleEntry { text: "read-only".into(), source: source.clone() });
    }

    pub fn import_requirements(&mut self) -> Result<(), ConfigError> {
        let requirements = self.requirements;
        for (path, setting) in requirements.get_table(&["permissions", "filesystem"]).iter_values() {
            if path != ["deny_read"] {
                self.add_unsupported_key(format!("permissions.filesystem.{}", path[0]), &setting.source);
            }
        }
        for RuleEntry { text, source } in
            requirements.get_list(&["permissions", "filesystem", "deny_read"])?.unwrap_or_default()
        {
            // A relative path starts at the directory of the requirements file.
            let prefix = if text.starts_with(['/', '~']) { "" } else { "/etc/codex/" };
            self.add_deny(format!("Read({prefix}{text})"), &source);
        }
        if let Some(modes) = requirements.get_list(&["allowed_sandbox_modes"])?
            && let Some(first) = modes.first()
            && modes.iter().all(|mode| mode.text == "read-only")
        {
            self.set_read_only(&first.source);
        }
        if let Some(setting) = requirements.get_setting(&["remote_sandbox_config"]) {
            self.add_unsupported_key("remote_sandbox_config".into(), &setting.source);
        }
        let network = requirements.get_table(&["experimental_network"]);
        if let Some(setting) = network.find_boolean(&["managed_allowed_domains_only"], true) {
            self.document.imported.locks.push(Lock { kind: LockKind::ManagedHosts, setting });
            // The lock disables the host grants of every other layer, so import the administrator's allowlist.
            self.import_domains(&network, Verdict::Allow)?;
        }
        self.import_network(&network, "experimental_network")
    }

    /// The permission profile in effect, within the limits of the requirements.
    fn select_profile(&self, config: &CodexConfig) -> Result<Option<RuleEntry>, ConfigError> {
        let default = self.requirements.get_text(&["default_permissions"])?;
        let selected = config.get_text(&["default_permissions"])?.or(default.clone());
        let Some(allowlist) = self.requirements.get_setting(&["allowed_permission_profiles"]) else {
            return Ok(selected);
        };
        let is_allowed =
            |name: &str| self.requirements.find_boolean(&["allowed_permission_profiles", name], true).is_some();
        let fallback = if is_allowed(":workspace") { ":workspace" } else { ":read-only" };
        let fallback = RuleEntry { text: fallback.into(), source: allowlist.source.clone() };
        Ok(selected.filter(|name| is_allowed(&name.text)).or(default).or(Some(fallback)))
    }

    pub fn import_config(&mut self, mut config: CodexConfig) -> Result<(), ConfigError> {
        config.apply_legacy_profile()?;
        let mode = config.get_text(&["sandbox_mode"])?;
        if let Some(RuleEntry { text, source }) = &mode {
            match text.as_str() {
                "read-only" => self.set_read_only(source),
                "workspace-write" | "danger-full-access" | "external-sandbox" => {}
                _ => return Err(ImportError::UnknownSandboxMode(text.clone()).into_config_error(source)),
            }
        }
        if let Some(setting) = config.find_boolean(&["sandbox_workspace_write", "network_access"], false) {
            self.document.imported.locks.push(Lock { kind: LockKind::NoImportedHosts, setting });
        }
        if let Some(RuleEntry { source, .. }) =
            config.find_boolean(&["sandbox_workspace_write", "exclude_slash_tmp"], true)
        {
            let texts =
                ["Write(/tmp)"].into_iter().chain(self.run_paths.workspace.starts_with("/tmp").then_some("Write(!.)"));
            self.add_rule(
                Verdict::Deny,
                texts.map(|text| RuleEntry { text: text.into(), source: source.clone() }).collect(),
            );
        }
        self.import_network(&config.get_table(&["features", "network_proxy"]), "features.network_proxy")?;

        let Some(name) = self.select_profile(&config)? else { return Ok(()) };
        config.merge_settings(self.requirements, |path| path[0] == "permissions");
        let profile = config.resolve_profile(&name, 0)?;
        let table = format!("permissions.{}", name.text);
        for (path, setting) in profile.iter_values() {
            match path[0].as_str() {
                "description" | "extends" | "filesystem" | "network" => {}
                "workspace_roots" if path.len() == 2 => {
                    if matches!(setting.value, ConfigValue::Boolean(true)) {
                        self.document.imported.extra_anchors.push(resolve_path(&path[1], self.run_paths));
                    }
                }
                _ => self.add_unsupported_key(format!("{table}.{}", path[0]), &setting.source),
            }
        }
        let network = profile.get_table(&["network"]);
        if let Some(setting) = network.find_boolean(&["enabled"], false) {
            self.document.imported.locks.push(Lock { kind: LockKind::NoImportedHosts, setting });
        }
        self.import_network(&network, &format!("{table}.network"))?;
        // In Codex, `sandbox_mode` replaces the profile unless an administrator requires one. Its entries stay in
        // force.
        let is_replaced = mode.is_some() && self.requirements.get_setting(&["allowed_permission_profiles"]).is_none();
        self.import_filesystem(&profile.get_table(&["filesystem"]), &table, (!is_replaced).then_some(&name.source))
    }

    /// Adds the rules for the domains that `network` lists with `verdict`.
    fn import_domains(&mut self, network: &CodexConfig, verdict: Verdict) -> Result<(), ConfigError> {
        let list_key = if verdict == Verdict::Allow { "allowed_domains" } else { "denied_domains" };
        let mut domains = network.get_list(&[list_key])?.unwrap_or_default();
        for (path, ConfigSetting { value, source }) in network.get_table(&["domains"]).iter_values() {
            match value {
                ConfigValue::Text(text) if text == verdict.name() => {
                    domains.push(RuleEntry { text: path.join("."), source: source.clone() })
                }
                ConfigValue::Text(text) if matches!(text.as_str(), "allow" | "deny" | "none") => {}
                _ => return Err(ImportError::InvalidDomainAccess(path.join(".")).into_config_error(source)),
            }
        }
        for RuleEntry { text, source } in domains {
            // `**.` matches the domain as well as its subdomains.
            let hosts =
                text.strip_prefix("**.").map_or(vec![text.clone()], |apex| vec![apex.into(), format!("*.{apex}")]);
            for host in hosts {
                self.add_rule(verdict, vec![RuleEntry { text: format!("Net({host})"), source: source.clone() }]);
            }
        }
        Ok(())
    }

    /// `table` is the key path of `network`, for error messages.
    fn import_network(&mut self, network: &CodexConfig, table: &str) -> Result<(), ConfigError> {
        for (path, setting) in network.iter_values() {
            match (path, &setting.value) {
                ([key, socket], ConfigValue::Text(access)) if key == "unix_sockets" && access != "allow" => {
                    self.add_deny(format!("Socket({})", escape_pattern(socket)), &setting.source);
                }
                ([key], ConfigValue::Text(mode)) if key == "mode" && mode == "full" => {}
                _ if KNOWN_NETWORK_KEYS.split(' ').any(|key| key == path[0]) => {}
                _ => self.add_unsupported_key(format!("{table}.{}", path[0]), &setting.source),
            }
        }
        self.import_domains(network, Verdict::Deny)
    }

    /// `profile_source` is `None` if the profile does not determine the access to paths that no entry covers.
    fn import_filesystem(
        &mut self,
        filesystem: &CodexConfig,
        table: &str,
        profile_source: Option<&RuleSource>,
    ) -> Result<(), ConfigError> {
        for restriction in convert_filesystem(filesystem, profile_source, self.run_paths)? {
            match restriction {
                FilesystemRestriction::Deny(entries) => self.add_rule(Verdict::Deny, entries),
                FilesystemRestriction::ReadOnly(source) => self.set_read_only(&source),
                FilesystemRestriction::Unsupported(key) => {
                    self.add_unsupported_key(format!("{table}.filesystem.{}", key.text), &key.source)
                }
            }
        }
        Ok(())
    }
}
