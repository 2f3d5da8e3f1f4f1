//! Makes the programs of a run trust its CA, through files in its TMPDIR and variables. The machine's store is unchanged.

use crate::config::environment::Environment;
use crate::config::run_config::RunConfig;
use crate::plan::open_path_fd;
use crate::protocol::channel::Channel;
use crate::sys::get_proc_fd_path;
use crate::sys::paths::read_bounded_file;
use base64::prelude::{BASE64_STANDARD, Engine};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use serde::Deserialize;
use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd};
use yasna::models::ObjectIdentifier;
use yasna::{DERWriter, Tag};

/// Neither name has an extension, because policies often deny `*.pem` and `*.p12`.
const BUNDLE_FILE: &str = ".ca-bundle";
const TRUST_STORE_FILE: &str = ".ca-trust-store";
const PEM_LINE_BYTES: usize = 48;

const OID_DATA: &[u64] = &[1, 2, 840, 113549, 1, 7, 1];
const OID_CERTIFICATE_BAG: &[u64] = &[1, 2, 840, 113549, 1, 12, 10, 1, 3];
const OID_X509_CERTIFICATE: &[u64] = &[1, 2, 840, 113549, 1, 9, 22, 1];
/// Java ignores a certificate that has no private key, unless it has this attribute.
const OID_JAVA_TRUSTED_USAGE: &[u64] = &[2, 16, 840, 1, 113894, 746875, 1, 1];
const OID_ANY_EXTENDED_USAGE: &[u64] = &[2, 5, 29, 37, 0];

/// `policies/certificates.toml`.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct CertificateSettings {
    bundle_variables: Vec<String>,
    trust_store_options: BTreeMap<String, String>,
}

/// Calls `request_authority` with the channel on which the proxy must send the CA's certificate, writes the files and
/// sets the variables. They keep what the system and the same variables in `environments` trust.
pub(in crate::launcher) fn install_run_authority(
    run_config: &mut RunConfig,
    environments: &[&Environment],
    request_authority: impl FnOnce(BorrowedFd) -> io::Result<()>,
) -> io::Result<()> {
    let settings: CertificateSettings =
        toml::from_str(include_str!("../../../policies/certificates.toml")).map_err(io::Error::other)?;
    let (channel, reply_channel) = Channel::create_pair()?;
    request_authority(reply_channel.as_fd())?;
    drop(reply_channel);
    let mut certificates = load_trusted_certificates(&settings, environments);
    let (authority, _) =
        channel.receive::<Vec<u8>>().map_err(|_| io::Error::other("the proxy has failed; see SANDRUN_DEBUG=1"))?;
    certificates.insert(authority);

    // A sub-run's TMPDIR is under the control of its outer run, so no symlink is followed.
    let temp_directory = run_config.run_paths().tmp.clone();
    let directory_fd = open_path_fd(&temp_directory)?;
    for (name, contents) in [(BUNDLE_FILE, encode_pem(&certificates)), (TRUST_STORE_FILE, encode_pkcs12(&certificates))]
    {
        File::create_new(get_proc_fd_path(directory_fd.as_fd()).join(name))?.write_all(&contents)?;
    }
    let environment = run_config.environment_mut();
    for name in &settings.bundle_variables {
        // npm reads its variables in either case.
        environment.retain(|other_name, _| !other_name.eq_ignore_ascii_case(name));
        environment.set(name, temp_directory.join(BUNDLE_FILE));
    }
    for (name, template) in &settings.trust_store_options {
        let mut value = environment
            .get(name)
            .map(|value| [value, " ".as_ref()].into_iter().collect::<std::ffi::OsString>())
            .unwrap_or_default();
        value.push(template.replace("{}", &temp_directory.join(TRUST_STORE_FILE).to_string_lossy()));
        environment.set(name, value);
    }
    Ok(())
}

/// Only certificates are copied, so a private key in the same file stays outside.
fn load_trusted_certificates(settings: &CertificateSettings, environments: &[&Environment]) -> BTreeSet<Vec<u8>> {
    let variables = environments.iter().flat_map(|environment| environment.iter());
    let bundle_variables =
        variables.filter(|(name, _)| settings.bundle_variables.iter().any(|known| name.eq_ignore_ascii_case(known)));
    let mut certificates = rustls_native_certs::load_native_certs().certs;
    for path in BTreeSet::from_iter(bundle_variables.map(|(_, value)| value)) {
        let contents = read_bounded_file(path.as_ref()).ok().flatten().unwrap_or_default();
        certificates.extend(CertificateDer::pem_slice_iter(&contents).map_while(Result::ok));
    }
    certificates.iter().map(|certificate| certificate.to_vec()).collect()
}

fn encode_pem(certificates: &BTreeSet<Vec<u8>>) -> Vec<u8> {
    let mut text = String::new();
    for certificate in certificates {
        text += "-----BEGIN CERTIFICATE-----\n";
        for line in certificate.chunks(PEM_LINE_BYTES) {
            BASE64_STANDARD.encode_string(line, &mut text);
            text.push('\n');
        }
        text += "-----END CERTIFICATE-----\n";
    }
    text.into_bytes()
}

/// Encodes a PKCS #12 file (RFC 7292) without encryption or a MAC, which Java opens with any password.
fn encode_pkcs12(certificates: &BTreeSet<Vec<u8>>) -> Vec<u8> {
    const PFX_VERSION: u8 = 3;
    let write_typed_bytes = |writer: DERWriter, oid: &[u64], bytes: &[u8]| {
        writer.write_sequence(|writer| {
            writer.next().write_oid(&ObjectIdentifier::from_slice(oid));
            writer.next().write_tagged(Tag::context(0), |writer| writer.write_bytes(bytes));
        });
    };
    let write_trust_attribute = |writer: DERWriter| {
        writer.write_sequence(|writer| {
            writer.next().write_oid(&ObjectIdentifier::from_slice(OID_JAVA_TRUSTED_USAGE));
            writer
                .next()
                .write_set(|writer| writer.next().write_oid(&ObjectIdentifier::from_slice(OID_ANY_EXTENDED_USAGE)));
        });
    };
    let safe_contents = yasna::construct_der(|writer| {
        writer.write_sequence(|bags| {
            for certificate in certificates {
                bags.next().write_sequence(|bag| {
                    bag.next().write_oid(&ObjectIdentifier::from_slice(OID_CERTIFICATE_BAG));
                    bag.next().write_tagged(Tag::context(0), |writer| {
                        write_typed_bytes(writer, OID_X509_CERTIFICATE, certificate)
                    });
                    bag.next().write_set(|attributes| write_trust_attribute(attributes.next()));
                });
            }
        });
    });
    let authenticated_safe = yasna::construct_der(|writer| {
        writer.write_sequence(|writer| write_typed_bytes(writer.next(), OID_DATA, &safe_contents))
    });
    yasna::construct_der(|writer| {
        writer.write_sequence(|writer| {
            writer.next().write_u8(PFX_VERSION);
            write_typed_bytes(writer.next(), OID_DATA, &authenticated_safe);
        });
    })
}
