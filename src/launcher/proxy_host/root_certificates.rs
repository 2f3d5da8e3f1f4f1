//! Selects the root certificates against which the proxy verifies servers, and so decides who can receive a secret.

use crate::config::environment::Environment;
use crate::config::write_scope::WriteScope;
use crate::text::Escaped;
use rustls::pki_types::CertificateDer;
use rustls_native_certs::{load_certs_from_paths, load_native_certs};
use std::path::{Path, PathBuf, absolute};

const FILE_VARIABLE: &str = "SSL_CERT_FILE";
const DIRECTORY_VARIABLE: &str = "SSL_CERT_DIR";

/// The files that the launcher's `SSL_CERT_FILE` and `SSL_CERT_DIR` name.
#[derive(Default)]
pub(super) struct RootSources {
    /// If it is empty, the system's roots apply.
    trusted_files: Vec<PathBuf>,
    /// The paths that are ignored, because a run could put its own CA there.
    writable_paths: Vec<PathBuf>,
}

impl RootSources {
    pub fn from_environment(env: &Environment, scope: WriteScope) -> Self {
        let is_writable = |path: &PathBuf| scope.is_writable_by_runs(path) || scope.may_write(path);
        let directories = env.get(DIRECTORY_VARIABLE).into_iter().flat_map(std::env::split_paths);
        let (mut writable_paths, directories): (Vec<_>, Vec<_>) =
            directories.filter_map(|path| absolute(path).ok()).partition(is_writable);
        let entries = directories.iter().filter_map(|directory| directory.read_dir().ok()).flatten().flatten();
        let named_file = env.get(FILE_VARIABLE).and_then(|path| absolute(path).ok());
        let files = entries.map(|entry| entry.path()).filter(|path| path.is_file()).chain(named_file);
        let (writable_files, trusted_files): (Vec<_>, Vec<_>) = files
            .partition(|path| is_writable(path) || path.canonicalize().is_ok_and(|target| scope.may_write(&target)));
        writable_paths.extend(writable_files);
        Self { trusted_files, writable_paths }
    }

    pub fn format_warning(&self) -> Option<String> {
        let path = Escaped(self.writable_paths.first()?);
        Some(format!("the proxy ignores the root certificates in {path}, because a run can modify that path"))
    }

    pub fn load_certificates(&self) -> Vec<CertificateDer<'static>> {
        let load_file = |path: &PathBuf| load_certs_from_paths(Some(path), None).certs;
        let load_directory = |path: &Path| load_certs_from_paths(None, Some(path)).certs;
        let mut certificates = if !self.trusted_files.is_empty() {
            self.trusted_files.iter().flat_map(load_file).collect()
        } else if [FILE_VARIABLE, DIRECTORY_VARIABLE].iter().any(|name| std::env::var_os(name).is_some()) {
            // `load_native_certs` would read these variables.
            openssl_probe::candidate_cert_dirs().flat_map(load_directory).collect()
        } else {
            load_native_certs().certs
        };
        certificates.sort_by(|first, second| first[..].cmp(&second[..]));
        certificates.dedup();
        certificates
    }
}
