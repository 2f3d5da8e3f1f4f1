//! The compiled plan, and the queries on it.

use super::directory_set::DirectorySet;
use super::error::PlanError;
use super::grant::{DomainGrants, GrantAccess, LandlockGrant};
use super::kernel_features::KernelFeatures;
use super::landlock_ruleset::{self, LandlockRulesets};
use super::strength::RuleStrength;
use super::{brokered, grantable, kernel_only, read_access};
use crate::config::run_paths::RunPaths;
use crate::policy::{
    PathPattern, PathRequest, Policy, Request, Rights, Role, Rule, RuleSubject, UnmatchedMode, Verdict, is_beneath,
};
use std::os::fd::BorrowedFd;
use std::path::{Path, PathBuf};

/// The inputs of a [`Plan`] other than the policy.
#[derive(Clone, Copy, Debug)]
pub struct PlanOptions {
    pub kernel: KernelFeatures,
    /// False under `--kernel-only`.
    pub brokered: bool,
    /// Intercepts read opens even under `kernel_reads`, as `learn` requires.
    pub force_read_interception: bool,
}

impl PlanOptions {
    pub fn new(kernel: KernelFeatures, brokered: bool) -> Self {
        Self { kernel, brokered, force_read_interception: false }
    }
}

/// How one policy chain is enforced on one kernel. It is immutable once compiled.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub struct EnforcementPlan {
    kernel: KernelFeatures,
    brokered: bool,
    domains: Vec<DomainGrants>,
    /// For each element of `domains`, the readable directories of its inner domain that are not replaceable.
    readable_directories: Vec<DirectorySet>,
    /// Additional grants of every outer domain, for the paths that may be granted during the run.
    grantable: Vec<LandlockGrant>,
    intercepts_reads: bool,
    has_exact_read_grants: bool,
    intercepts_exec: bool,
    limitations: Vec<String>,
}

impl EnforcementPlan {
    pub fn compile(policy: &Policy, run_paths: &RunPaths, options: PlanOptions) -> Result<Self, PlanError> {
        let PlanOptions { kernel, brokered, force_read_interception } = options;
        let uses_kernel_reads = policy.iter_chain().all(|policy| policy.settings().kernel_reads);
        let mut plan = Self {
            kernel,
            brokered,
            domains: Vec::new(),
            readable_directories: Vec::new(),
            grantable: Vec::new(),
            intercepts_reads: brokered && (force_read_interception || !uses_kernel_reads),
            has_exact_read_grants: true,
            intercepts_exec: false,
            limitations: Vec::new(),
        };
        for policy in policy.iter_chain() {
            plan.add_policy(policy, run_paths)?;
        }
        // A sub-run that cannot ask may still inherit a runtime grant from the outermost run.
        let outermost = policy.iter_chain().last().unwrap_or(policy);
        if plan.intercepts_reads && outermost.get_unmatched_mode() != UnmatchedMode::Deny {
            plan.grantable = grantable::list_grantable_paths(outermost, run_paths);
        }
        Ok(plan)
    }

    fn add_policy(&mut self, policy: &Policy, run_paths: &RunPaths) -> Result<(), PlanError> {
        let mut domains = if self.brokered {
            let (mut domains, mismatches) = brokered::compile_domains(policy, run_paths);
            if self.intercepts_reads {
                self.has_exact_read_grants &= read_access::adjust_for_interception(policy, &mut domains, &mismatches);
            } else {
                read_access::adjust_for_kernel_reads(policy, run_paths, &mut domains, &mismatches)?;
            }
            self.intercepts_exec |= kernel_only::find_command_restriction(policy).is_some();
            domains
        } else {
            read_access::reject_masks(policy, run_paths, &mut self.limitations)?;
            let domains = kernel_only::compile_domain(policy, run_paths, self.kernel, &mut self.limitations)?;
            read_access::reject_unredacted_files(policy, run_paths, &domains, "--kernel-only")?;
            domains
        };
        domains.remove_redundant_grants();
        let is_stable_read_grant = |grant: &&LandlockGrant| {
            grant.access.includes_access(GrantAccess::Read) && !domains.replaceable.contains(&grant.path)
        };
        self.readable_directories
            .push(domains.inner.iter().filter(is_stable_read_grant).map(|grant| grant.path.as_path()).collect());
        self.domains.push(domains);
        Ok(())
    }

    /// Lets the broker write `directory`. The command gets no right on it.
    pub fn add_broker_directory(&mut self, directory: &Path) {
        for domains in &mut self.domains {
            domains.outer.push(LandlockGrant { path: directory.into(), access: GrantAccess::Write });
        }
    }

    pub fn kernel(&self) -> KernelFeatures {
        self.kernel
    }

    /// False under `--kernel-only`.
    pub fn is_brokered(&self) -> bool {
        self.brokered
    }

    /// One element for each policy of the chain. The kernel intersects them.
    pub fn domains(&self) -> &[DomainGrants] {
        &self.domains
    }

    /// Whether read-only opens and `execve` are intercepted.
    pub fn intercepts_reads(&self) -> bool {
        self.intercepts_reads
    }

    /// Whether `execve` is intercepted to evaluate command rules.
    pub fn intercepts_exec(&self) -> bool {
        self.intercepts_exec
    }

    /// Whether the inner domains deny every read that the policy denies or redacts, apart from the redacted
    /// files that only a scan of [`Self::list_user_roots`] can find.
    pub fn has_exact_read_grants(&self) -> bool {
        self.has_exact_read_grants
    }

    /// The trees of the user's own files that the inner domain grants, without those beneath another.
    pub fn list_user_roots(&self) -> Vec<PathBuf> {
        let mut roots =
            Vec::from_iter(self.domains.iter().take(1).flat_map(|domains| &domains.user_roots).map(PathBuf::from));
        roots.sort();
        roots.dedup_by(|descendant, ancestor| is_beneath(descendant, ancestor));
        roots
    }

    /// One line for each way in which a `--kernel-only` plan differs from the policy.
    pub fn limitations(&self) -> &[String] {
        &self.limitations
    }

    /// Whether the inner domains permit `request` without the broker.
    pub fn is_granted_by_landlock(&self, request: Request) -> bool {
        let Request::Path(PathRequest { right, path, .. }) = request else {
            return !matches!(request, Request::Net(_) | Request::Http(_) | Request::GitPush(_) | Request::Listen(_));
        };
        self.domains.iter().all(|domains| domains.has_inner_grant(path, GrantAccess::from_right(right)))
    }

    pub fn grantable_paths(&self) -> &[LandlockGrant] {
        &self.grantable
    }

    /// Whether Landlock lets the broker exercise `right` on `path` and its descendants.
    pub fn can_serve_path(&self, right: Rights, path: &Path) -> bool {
        let access = GrantAccess::from_right(right);
        let has_grant = |grants: &[LandlockGrant]| grants.iter().any(|grant| grant.covers_path(path, access));
        has_grant(&self.grantable) || self.domains.iter().all(|domains| has_grant(&domains.outer))
    }

    /// Whether every inner domain has a read grant on a proper ancestor of `path` that is not replaceable.
    pub fn has_directory_grant(&self, path: &Path) -> bool {
        self.readable_directories.iter().all(|directories| directories.contains_ancestor(path))
    }

    /// Creates the Landlock rulesets. The command may reopen each of `inherited_fds` for reading, as `/dev/stdin` does.
    pub fn build_rulesets(&self, inherited_fds: &[BorrowedFd]) -> Result<LandlockRulesets, PlanError> {
        landlock_ruleset::build_rulesets(&self.domains, &self.grantable, self.kernel, self.brokered, inherited_fds)
    }

    pub fn get_rule_strength(&self, rule: &Rule) -> RuleStrength {
        let is_restriction = rule.verdict != Verdict::Allow;
        match &rule.subject {
            RuleSubject::Env(_) => RuleStrength::Launcher,
            RuleSubject::Command(_) if is_restriction && self.intercepts_exec => RuleStrength::Guard,
            RuleSubject::Command(_) | RuleSubject::Mcp(_) | RuleSubject::AgentTool(_) => RuleStrength::NotEnforced,
            RuleSubject::Net(_) | RuleSubject::Http(_) | RuleSubject::GitPush(_) | RuleSubject::Listen(_)
                if rule.verdict != Verdict::Deny && !self.brokered =>
            {
                RuleStrength::NotEnforced
            }
            RuleSubject::Path { rights: Rights::CONNECT, .. } if !self.brokered && !is_restriction => {
                RuleStrength::NotEnforced
            }
            _ if !self.brokered => RuleStrength::Kernel,
            RuleSubject::Net(_) | RuleSubject::Listen(_) => RuleStrength::KernelAndBroker,
            RuleSubject::Http(_) | RuleSubject::GitPush(_) => RuleStrength::Proxy,
            RuleSubject::Path { rights: Rights::CONNECT, .. } if !self.kernel.restricts_socket_paths() => {
                RuleStrength::KernelAndBroker
            }
            RuleSubject::Path { rights, patterns, negated } => {
                let Some(domains) = self.domains.first() else { return RuleStrength::NotEnforced };
                let is_enforced_by_landlock = |pattern: &PathPattern| {
                    if is_restriction {
                        !overlaps_grants(
                            domains.outer.iter().chain(&self.grantable),
                            &pattern.root,
                            GrantAccess::from_right(*rights),
                        )
                    } else {
                        self.has_exact_read_grants
                            && *rights == Rights::READ
                            && domains.has_inner_grant(&pattern.root, GrantAccess::Read)
                    }
                };
                let needs_broker =
                    *negated || matches!(rule.role, Role::CreatedByRun(_) | Role::WorldReadable | Role::Redacted(_));
                if !needs_broker && patterns.iter().all(is_enforced_by_landlock) {
                    RuleStrength::Kernel
                } else {
                    RuleStrength::KernelAndBroker
                }
            }
        }
    }
}

/// Whether one of `grants` has `access` on `root`, or on one of its ancestors or descendants.
fn overlaps_grants<'a>(mut grants: impl Iterator<Item = &'a LandlockGrant>, root: &Path, access: GrantAccess) -> bool {
    grants.any(|grant| {
        (grant.access.includes_access(access)
            || (grant.access, access) == (GrantAccess::Directories, GrantAccess::Write))
            && (is_beneath(root, &grant.path) || is_beneath(&grant.path, root))
    })
}
