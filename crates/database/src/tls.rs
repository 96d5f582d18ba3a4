//! The TLS configuration of each driver.

use std::sync::Arc;

use mysql_async::SslOpts;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::verify_server_cert_signed_by_trust_anchor;
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme};
use tokio_postgres_rustls::MakeRustlsConnect;
use tunnel_types::{Error, ErrorKind, Result, format_name};

use crate::address::DatabaseAddress;

/// `mysql_async` 0.37 ignores a name mismatch only if the error's text contains `NotValidForName`.
/// That of rustls no longer does, but it quotes the expected name. The chain is verified first, and
/// its errors quote no name.
const UNVERIFIED_HOST_NAME: &str = "NotValidForName.invalid";

/// Returns `None` if TLS is disabled.
pub(crate) fn build_mysql_options(address: &DatabaseAddress) -> Option<SslOpts> {
    let mut options = address.uses_tls.then(SslOpts::default)?;
    if let Some(path) = &address.ca_file {
        options = options
            .with_root_certs(vec![path.clone().into()])
            .with_disable_built_in_roots(true);
    }
    if !address.verifies_host_name {
        options = options
            .with_danger_skip_domain_validation(true)
            .with_danger_tls_hostname_override(Some(UNVERIFIED_HOST_NAME));
    }
    Some(options)
}

pub(crate) fn build_postgres_connector(address: &DatabaseAddress) -> Result<MakeRustlsConnect> {
    let certificates = match &address.ca_file {
        Some(path) => CertificateDer::pem_file_iter(path)
            .and_then(Iterator::collect)
            .map_err(|cause| {
                Error::from_source(ErrorKind::Tls, format_name(path.display()), cause)
            })?,
        None if address.uses_tls => rustls_native_certs::load_native_certs().certs,
        None => Vec::new(),
    };
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(certificates);
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let algorithms = provider.signature_verification_algorithms;
    let builder = ClientConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .map_err(|cause| Error::from_source(ErrorKind::Tls, "cannot configure TLS", cause))?;
    let builder = if address.verifies_host_name {
        builder.with_root_certificates(roots)
    } else {
        let verifier = Arc::new(ChainVerifier { roots, algorithms });
        builder
            .dangerous()
            .with_custom_certificate_verifier(verifier)
    };
    Ok(MakeRustlsConnect::new(builder.with_no_client_auth()))
}

/// Verifies a certificate's chain and the handshake's signature, but not the host name.
#[derive(Debug)]
struct ChainVerifier {
    roots: RootCertStore,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for ChainVerifier {
    fn verify_server_cert(
        &self,
        end_entity: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        _server_name: &ServerName<'_>,
        _ocsp_response: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        verify_server_cert_signed_by_trust_anchor(
            &ParsedCertificate::try_from(end_entity)?,
            &self.roots,
            intermediates,
            now,
            self.algorithms.all,
        )?;
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
