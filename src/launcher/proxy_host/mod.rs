//! The launcher's side of the proxy process: it starts the process, passes connections to it, and answers its calls.

mod calls;
mod host;
mod process;
mod root_certificates;
mod secret_sources;
mod trust_store;

pub(super) use host::ProxyHost;
pub use secret_sources::SecretSourceError;
pub(super) use secret_sources::bind_host_secrets;
pub(super) use trust_store::install_run_authority;
