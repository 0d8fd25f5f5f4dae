//! Private certificate authorities.

use std::path::Path;
use std::sync::LazyLock;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};

use super::sandbox::{scratch_file, unique_name};

pub struct Authority(CertifiedIssuer<'static, KeyPair>);

impl Authority {
    pub fn generate() -> Authority {
        let mut params = named(&unique_name("authority"));
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let key = KeyPair::generate().unwrap();
        Authority(CertifiedIssuer::self_signed(params, key).unwrap())
    }

    /// Signs every broker's certificate, which names `localhost` only, and is trusted for its clients'.
    pub fn of_brokers() -> &'static Authority {
        static AUTHORITY: LazyLock<Authority> = LazyLock::new(Authority::generate);
        &AUTHORITY
    }

    pub fn ca_file(&self) -> String {
        scratch_file(self.0.pem())
    }

    /// The paths of a new certificate and of its key.
    pub fn client_files(&self) -> (String, String) {
        let (certificate, key) = self.issue("client");
        (scratch_file(certificate), scratch_file(key))
    }

    pub(super) fn write_server_files(&self, dir: &Path) {
        let (certificate, key) = self.issue("localhost");
        std::fs::create_dir_all(dir).unwrap();
        std::fs::write(dir.join("ca.pem"), self.0.pem()).unwrap();
        std::fs::write(dir.join("server.pem"), certificate).unwrap();
        std::fs::write(dir.join("server.key"), key).unwrap();
    }

    /// A new certificate for this host name, and its key.
    pub fn issue(&self, name: &str) -> (String, String) {
        let key = KeyPair::generate().unwrap();
        let certificate = named(name).signed_by(&key, &self.0).unwrap();
        (certificate.pem(), key.serialize_pem())
    }
}

fn named(name: &str) -> CertificateParams {
    let mut params = CertificateParams::new([name.to_owned()]).unwrap();
    params.distinguished_name.push(DnType::CommonName, name);
    params
}
