//! The life of `holdover run`: open the store, bind the ports, serve, and drain under a deadline.

mod vhosts;

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use self::vhosts::Vhosts;
use crate::admin::{self, Admin, TokenError};
use crate::clock::Clock;
use crate::config::{Config, RunFlags};
use crate::context::Context;
use crate::intake::Entrances;
use crate::intake::proxy::{Listen, Port, PortFlags};
use crate::message::Ids;
use crate::release::{self, Pace};
use crate::status::{Health, Metrics};
use crate::store::local::{self, LocalStore, Sizes};
use crate::store::postgres::PostgresStore;
use crate::store::{Store, StoreError};

#[derive(Debug, thiserror::Error)]
pub enum RunError {
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error(transparent)]
    Token(#[from] TokenError),
    #[error("cannot listen on {address}: {source}; choose another address with {flag}")]
    Listen { address: SocketAddr, flag: &'static str, source: io::Error },
}

/// Runs until `stop` is cancelled.
pub async fn run(config: Config, clock: Clock, stop: CancellationToken) -> Result<(), RunError> {
    let Config { flags, broker, management, port_tls, postgres, plans } = config;
    let (metrics, health) = (Arc::new(Metrics::default()), Health::default());
    let store = match postgres {
        Some(address) => {
            let check = health.check(broker.default_vhost(), "store");
            Arc::new(PostgresStore::open(address, metrics.clone(), check).await?)
        }
        None => open_local_store(&flags, metrics.clone())?,
    };
    metrics.store_shared.set(store.is_shared().into());
    let instance = instance_name(&flags, &*store).await?;
    tracing::info!(version = env!("CARGO_PKG_VERSION"), instance, "starting");
    let context = Arc::new(Context {
        instance,
        broker,
        management,
        store,
        clock,
        ids: Ids::new(rand::random()),
        metrics,
        health,
    });

    let token = flags.token.find_or_generate(&flags.data_dir)?;
    let http = listen("http", flags.http_listen, "--http-listen").await?;
    let amqp = listen_for_clients(&flags).await?;
    let tasks = TaskTracker::new();
    let entrances = Arc::new(Entrances::new(context.clone(), plans, tasks.clone(), stop.clone()));
    let release =
        release::Settings { redeclare_grace: flags.redeclare_grace, pace: Arc::new(Pace::new(flags.max_release_rate)) };
    let mut vhosts = Vhosts::new(context.clone(), entrances.clone(), release, tasks.clone());
    vhosts.start_missing().await?;
    if let Some(listener) = amqp {
        let port = Port::new(context.clone(), entrances.clone(), flags.port.clone(), port_tls, stop.clone());
        tasks.spawn(port.serve(listener, tasks.clone()));
    }

    // Health and metrics are served to the end, so that the drain can be watched.
    let http = tokio::spawn(admin::serve(http, admin::router(Admin { context: context.clone(), entrances }, token)));
    let served = tokio::select! {
        () = stop.cancelled() => Ok(()),
        () = release::drop_old_unroutable(&context, flags.unroutable_retention) => Ok(()),
        error = vhosts.follow_store() => Err(error),
    };

    tracing::info!("stopping");
    stop.cancel();
    tasks.close();
    if tokio::time::timeout(flags.shutdown_timeout, tasks.wait()).await.is_err() {
        tracing::warn!("the shutdown timeout has passed; what was in flight will be repeated");
    }
    http.abort();
    served?;
    context.store.close().await?;
    tracing::info!("stopped");
    Ok(())
}

fn open_local_store(flags: &RunFlags, metrics: Arc<Metrics>) -> Result<Arc<dyn Store>, StoreError> {
    let settings = local::Settings {
        folder: flags.data_dir.clone(),
        min_free_disk: flags.min_free_disk.0,
        sizes: Sizes::default(),
    };
    Ok(Arc::new(LocalStore::open(settings, metrics)?))
}

/// The name is kept in a local store, since a container's host name changes while its volume stays.
async fn instance_name(flags: &RunFlags, store: &dyn Store) -> Result<String, StoreError> {
    let host = || rustix::system::uname().nodename().to_string_lossy().into_owned();
    if store.is_shared() {
        return Ok(flags.instance.clone().unwrap_or_else(host));
    }
    let kept = store.note("instance").await?;
    let name = flags.instance.clone().or(kept.clone()).unwrap_or_else(host);
    if kept.as_ref() != Some(&name) {
        store.set_note("instance", Some(&name)).await?;
    }
    Ok(name)
}

async fn listen_for_clients(flags: &RunFlags) -> Result<Option<TcpListener>, RunError> {
    match flags.port.proxy_listen {
        Some(Listen::Off) => Ok(None),
        Some(Listen::On(address)) => listen("amqp", address, "--proxy-listen").await.map(Some),
        // Whoever has not asked for the port should not be stopped by it: a second broker node often has that address.
        None => {
            let listening = listen("amqp", PortFlags::DEFAULT_ADDRESS, "--proxy-listen").await;
            Ok(listening.inspect_err(|error| tracing::warn!(%error, "running without the AMQP port")).ok())
        }
    }
}

async fn listen(service: &str, address: SocketAddr, flag: &'static str) -> Result<TcpListener, RunError> {
    let failed = |source| RunError::Listen { address, flag, source };
    let listener = TcpListener::bind(address).await.map_err(failed)?;
    tracing::info!(service, address = %listener.local_addr().map_err(failed)?, "listening");
    Ok(listener)
}
