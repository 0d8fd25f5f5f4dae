//! A network path on loopback that can fall silent, as when a cable is pulled.
//!
//! Nothing is reset: both ends see an open socket, and what was sent meanwhile arrives when the path is back.

use std::io;
use std::net::Ipv4Addr;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;

pub struct Cable {
    pub port: u16,
    is_cut: watch::Sender<bool>,
}

impl Cable {
    pub async fn to(target: u16) -> Cable {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.unwrap();
        let port = listener.local_addr().unwrap().port();
        let (is_cut, state) = watch::channel(false);
        tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                tokio::spawn(connect(client, target, state.clone()));
            }
        });
        Cable { port, is_cut }
    }

    pub fn set_cut(&self, is_cut: bool) {
        self.is_cut.send_replace(is_cut);
    }
}

async fn connect(mut client: TcpStream, target: u16, mut is_cut: watch::Receiver<bool>) -> io::Result<((), ())> {
    until_whole(&mut is_cut).await?;
    let mut server = TcpStream::connect((Ipv4Addr::LOCALHOST, target)).await?;
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    let ((from_client, to_client), (from_server, to_server)) = (client.split(), server.split());
    tokio::try_join!(carry(from_client, to_server, is_cut.clone()), carry(from_server, to_client, is_cut))
}

async fn carry(mut from: ReadHalf<'_>, mut to: WriteHalf<'_>, mut is_cut: watch::Receiver<bool>) -> io::Result<()> {
    let mut buffer = vec![0; 64 << 10];
    loop {
        let read = from.read(&mut buffer).await;
        until_whole(&mut is_cut).await?;
        match read? {
            0 => return to.shutdown().await,
            length => to.write_all(&buffer[..length]).await?,
        }
    }
}

async fn until_whole(is_cut: &mut watch::Receiver<bool>) -> io::Result<()> {
    is_cut.wait_for(|is_cut| !is_cut).await.map(drop).map_err(io::Error::other)
}
