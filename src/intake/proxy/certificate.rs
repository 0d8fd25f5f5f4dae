//! The port's certificate, read again when its files change.

use std::sync::{Arc, Mutex};
use std::time::SystemTime;

use rustls::ServerConfig;
use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::CertifiedKey;
use tokio_rustls::TlsAcceptor;

use crate::amqp::tls::{Identity, TlsError, provider};

type Versions = [Option<(SystemTime, u64)>; 2];

#[derive(Debug)]
struct Reloading {
    files: Identity,
    current: Mutex<(Versions, Arc<CertifiedKey>)>,
}

pub fn acceptor(files: Identity) -> Result<TlsAcceptor, TlsError> {
    let current = Mutex::new((versions(&files), load(&files)?));
    let builder = ServerConfig::builder_with_provider(provider()).with_safe_default_protocol_versions()?;
    Ok(Arc::new(builder.with_no_client_auth().with_cert_resolver(Arc::new(Reloading { files, current }))).into())
}

fn versions(files: &Identity) -> Versions {
    [&files.cert_file, &files.key_file]
        .map(|path| path.metadata().and_then(|file| Ok((file.modified()?, file.len()))).ok())
}

fn load(files: &Identity) -> Result<Arc<CertifiedKey>, TlsError> {
    let (chain, key) = files.load()?;
    Ok(Arc::new(CertifiedKey::from_der(chain, key, &provider())?))
}

impl ResolvesServerCert for Reloading {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        let (seen, certificate) = &mut *self.current.lock().expect("no holder panics");
        if std::mem::replace(seen, versions(&self.files)) != *seen {
            // The two files do not change at one instant, so the old pair serves until they match.
            match load(&self.files) {
                Ok(renewed) => *certificate = renewed,
                Err(error) => tracing::warn!(%error, "the AMQP port keeps its previous certificate"),
            }
        }
        Some(certificate.clone())
    }
}
