//! TLS configuration and handshakes, with a specific message for each common failure.

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::{AlertDescription, CertificateError, ClientConfig, RootCertStore};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use tunnel_types::{Error, ErrorKind, Result, error, format_name};

use super::options::ConnectOptions;

/// How long to wait after the handshake for an alert that rejects the client certificate.
const ALERT_TIMEOUT: Duration = Duration::from_secs(1);

/// rustls reads 4 KiB at a time, which would be a system call each.
const READ_BUFFER_BYTES: usize = 64 << 10;

pub(super) fn build_connector(options: &ConnectOptions) -> Result<TlsConnector> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(match &options.ca_cert {
        Some(path) => read_certificates(path)?,
        None => rustls_native_certs::load_native_certs().certs,
    });
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let builder = ClientConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .map_err(|cause| Error::from_source(ErrorKind::Tls, "cannot configure TLS", cause))?
        .with_root_certificates(roots);
    let mut config = match &options.identity {
        None => builder.with_no_client_auth(),
        Some((cert_path, key_path)) => {
            // The parser's error is dropped, since it may quote a line of the key.
            let key = PrivateKeyDer::from_pem_file(key_path).map_err(|_| {
                error!(
                    Tls,
                    "{} holds no unencrypted PEM private key",
                    format_name(key_path.display())
                )
            })?;
            builder
                .with_client_auth_cert(read_certificates(cert_path)?, key)
                .map_err(|cause| {
                    let context = format!(
                        "{} and {} do not make a pair",
                        cert_path.display(),
                        key_path.display()
                    );
                    Error::from_source(ErrorKind::Tls, context, cause)
                })?
        }
    };
    config.alpn_protocols = vec![b"h2".to_vec()];
    Ok(Arc::new(config).into())
}

fn read_certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let pem = std::fs::read(path).map_err(|cause| Error::io(path.display(), cause))?;
    let build_error = || {
        error!(
            Tls,
            "{} holds no PEM certificate",
            format_name(path.display())
        )
    };
    match CertificateDer::pem_slice_iter(&pem).collect::<Result<Vec<_>, _>>() {
        Ok(certificates) if certificates.is_empty() => Err(build_error()),
        Ok(certificates) => Ok(certificates),
        Err(cause) => Err(build_error().with_source(cause)),
    }
}

pub(super) async fn start_tls(
    connector: &TlsConnector,
    host: &str,
    socket: TcpStream,
) -> Result<TlsStream<BufReader<TcpStream>>> {
    let server_name = ServerName::try_from(host.to_owned())
        .map_err(|cause| error!(Invalid, "{host} is not a host name").with_source(cause))?;
    let to_error = |cause| classify_handshake_error(&cause, host).with_source(cause);
    let mut stream = connector
        .connect(
            server_name,
            BufReader::with_capacity(READ_BUFFER_BYTES, socket),
        )
        .await
        .map_err(to_error)?;
    // In TLS 1.3, a server rejects a client certificate only after the handshake, with its first bytes.
    if let Ok(Err(cause)) = tokio::time::timeout(ALERT_TIMEOUT, stream.fill_buf()).await {
        return Err(to_error(cause));
    }
    Ok(stream)
}

fn classify_handshake_error(cause: &io::Error, host: &str) -> Error {
    use CertificateError::{
        BadSignature, Expired, ExpiredContext, NotValidForName, NotValidForNameContext, Other,
        UnknownIssuer,
    };
    use rustls::Error::{AlertReceived, InvalidCertificate, InvalidMessage};

    let Some(tls_error) = cause
        .get_ref()
        .and_then(|inner| inner.downcast_ref::<rustls::Error>())
    else {
        return error!(
            Unavailable,
            "the TLS handshake was interrupted ({cause}); if the server has no TLS, write the endpoint with http://"
        );
    };
    match tls_error {
        InvalidCertificate(UnknownIssuer | BadSignature) => error!(
            Tls,
            "the server's certificate has an unknown issuer; pass the CA's certificate as `ca_cert`"
        ),
        InvalidCertificate(reason @ (NotValidForName | NotValidForNameContext { .. })) => error!(
            Tls,
            "the server's certificate is for the wrong name ({reason}); connect by a name that it lists, or issue one for {host}"
        ),
        InvalidCertificate(Expired | ExpiredContext { .. }) => error!(
            Tls,
            "the server's certificate has expired; renew it, or check this machine's clock"
        ),
        // rustls has no variant for this webpki error.
        InvalidCertificate(Other(reason))
            if format!("{reason:?}").contains("CaUsedAsEndEntity") =>
        {
            error!(
                Tls,
                "the server's certificate is a CA certificate; issue the server one with basicConstraints=CA:FALSE"
            )
        }
        InvalidMessage(_) => error!(
            Tls,
            "the server does not speak TLS; write the endpoint with http://"
        ),
        AlertReceived(AlertDescription::CertificateRequired) => error!(
            Tls,
            "the server requires a client certificate; pass `client_cert` and `client_key`"
        ),
        AlertReceived(alert) => error!(
            Tls,
            "the server refused the connection ({alert:?}); check `client_cert`, its issuer and its validity period"
        ),
        other => error!(Tls, "TLS failed: {other}"),
    }
}
