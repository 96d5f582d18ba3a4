//! The checks that protect addresses other than loopback. Nothing here binds or connects.

use tunnel_client::{Client, ConnectOptions, ErrorKind};
use tunnel_server::{Config, TlsConfig};

#[test]
fn client_rejects_a_token_without_tls_off_loopback() {
    let get_error_kind = |endpoint: &str, token: Option<&str>| {
        let options = ConnectOptions {
            endpoints: vec![endpoint.into()],
            token: token.map(Into::into),
            ..Default::default()
        };
        Client::new(&options).err().map(|error| error.kind())
    };
    for endpoint in [
        "http://tunnel.invalid:1",
        "http://127.0.0.1.invalid:1",
        "http://192.0.2.1:1",
    ] {
        assert_eq!(
            get_error_kind(endpoint, Some("secret")),
            Some(ErrorKind::Tls)
        );
        assert_eq!(get_error_kind(endpoint, None), None);
    }
    for endpoint in [
        "http://127.0.0.1:1",
        "http://[::1]:1",
        "http://localhost:1",
        "https://tunnel.invalid:1",
    ] {
        assert_eq!(get_error_kind(endpoint, Some("secret")), None);
    }
}

#[test]
fn server_requires_tls_and_a_token_off_loopback() {
    let check = |config: &Config, address: &str, requires_token| {
        config.check_exposure(address.parse().unwrap(), requires_token)
    };
    let assert_rejected = |result: tunnel_client::Result<()>, expected_message: &str| {
        let error = result.unwrap_err();
        assert!(error.message().contains(expected_message), "{error}");
    };
    let default_config = Config::default();
    let tls_config = Config {
        tls: Some(TlsConfig {
            cert: "c".into(),
            key: "k".into(),
            client_ca: None,
        }),
        ..default_config.clone()
    };
    let short_token_config = Config {
        admin_token: Some("short".into()),
        ..tls_config.clone()
    };
    let insecure_config = Config {
        insecure: true,
        ..default_config.clone()
    };
    assert_rejected(check(&default_config, "0.0.0.0:1", true), "needs TLS");
    assert_rejected(check(&tls_config, "[::]:1", false), "needs a token");
    assert_rejected(
        check(&short_token_config, "0.0.0.0:1", true),
        "16 characters",
    );
    check(&tls_config, "0.0.0.0:1", true).unwrap();
    check(&default_config, "127.0.0.1:1", false).unwrap();
    check(&insecure_config, "0.0.0.0:1", false).unwrap();
}
