//! The report of `sandrun check`.

use super::lint::find_warnings;
use super::show::{RuleRow, list_rule_rows};
use crate::config::diagnostics::Diagnostic;
use crate::config::environment::Environment;
use crate::config::run_config::RunConfig;
use crate::plan::{EnforcementPlan, LandlockGrant};
use crate::text::escape;
use serde::Serialize;
use serde_json::{Value, json};

const JSON_VERSION: u32 = 1;

/// A resource limit, and the mechanism that enforces it on this machine.
#[derive(Serialize)]
pub struct LimitRow {
    pub limit: String,
    #[serde(rename = "held_by")]
    pub mechanism: String,
}

pub struct CheckReport {
    pub run_config: RunConfig,
    pub plan: EnforcementPlan,
    pub rules: Vec<RuleRow>,
    pub limits: Vec<LimitRow>,
    lint_warnings: Vec<Diagnostic>,
}

impl CheckReport {
    pub fn new(
        run_config: RunConfig,
        plan: EnforcementPlan,
        limits: Vec<LimitRow>,
        env: &Environment,
        include_built_in: bool,
    ) -> Self {
        let rules = list_rule_rows(&run_config, &plan, env, include_built_in);
        let lint_warnings = find_warnings(&run_config, &plan, env);
        Self { run_config, plan, rules, limits, lint_warnings }
    }

    pub fn profiles(&self) -> &[String] {
        &self.run_config.policy().settings().profiles
    }

    /// The loader's diagnostics, followed by the lint warnings.
    pub fn list_diagnostics(&self) -> impl Iterator<Item = &Diagnostic> {
        self.run_config.diagnostics().iter().chain(&self.lint_warnings)
    }

    /// For `check --show --json`. It omits all that depends on the machine, so that it can be committed.
    pub fn to_portable_json(&self) -> Value {
        let limits = Vec::from_iter(self.limits.iter().map(|row| &row.limit));
        json!({"version": JSON_VERSION, "profiles": self.profiles(), "rules": self.rules, "limits": limits})
    }

    pub fn to_json(&self) -> Value {
        let diagnostics = self
            .list_diagnostics()
            .map(|diagnostic| json!({"kind": diagnostic.kind, "message": diagnostic.to_string()}));
        let domains = &self.plan.domains()[0];
        json!({
            "version": JSON_VERSION,
            "profiles": self.profiles(),
            "abi": self.plan.kernel().abi,
            "rules": self.rules,
            "limits": self.limits,
            "notes": Vec::from_iter(diagnostics),
            "untrusted": self.run_config.untrusted_entries(),
            "withheld": Vec::from_iter(self.run_config.withheld_names().iter().map(escape)),
            "plan": {
                "brokered": self.plan.is_brokered(),
                "reads_routed": self.plan.intercepts_reads(),
                "exec_routed": self.plan.intercepts_exec(),
                "outer": self.serialize_grants(&domains.outer),
                "grantable": self.serialize_grants(self.plan.grantable_paths()),
                "inner": self.serialize_grants(&domains.inner),
                "stricter": self.plan.limitations(),
            },
        })
    }

    fn serialize_grants(&self, grants: &[LandlockGrant]) -> Vec<Value> {
        let run_paths = self.run_config.run_paths();
        grants.iter().map(|grant| json!({"path": run_paths.format_path(&grant.path), "access": grant.access})).collect()
    }
}
