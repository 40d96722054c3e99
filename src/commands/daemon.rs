//! The `daemon` command.

use std::io::{self, Write};
use std::net::{SocketAddr, ToSocketAddrs};
use std::path::PathBuf;
use std::time::Duration;
use std::{env, fs};

use clap::{Args, Subcommand};
use midwatch_api::listener::{Listen, Port, TOKEN_VARIABLE, Tls};
use midwatch_api::ops::{self, DaemonStatus, DaemonStop};
use midwatch_api::{Code, Result};
use midwatch_client::Client;
use midwatch_config::Home;
use midwatch_redact::get_redactor;
use serde::Serialize;
use serde_json::json;

use super::service;
use crate::connection::Connection;
use crate::exit::Exit;
use crate::paths;
use crate::ui::Format;

const STOP_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Subcommand)]
#[command(defer = true)]
pub enum Daemon {
    /// Start it, unless it runs
    Start(PortArgs),
    /// Stop it; turns continue
    Stop,
    /// Stop it and start it again, as after an upgrade; turns continue
    Restart,
    /// Say whether it runs, without starting it
    Status,
    /// Save all that can be read of a damaged database, and reindex the logs; turns continue
    Repair,
    /// Have systemd or launchd start it at login, so that schedules and wakes continue after a reboot
    Install(service::Install),
    /// Undo `install`; turns continue
    Uninstall,
    /// Run it in the foreground
    Run {
        /// Print one line of JSON that says whether it listens
        #[arg(long, hide = true)]
        announce: bool,
        #[command(flatten)]
        port: PortArgs,
    },
}

#[derive(Args)]
#[expect(clippy::doc_markdown, reason = "this is help text")]
pub struct PortArgs {
    /// Also serve HTTP and A2A on TCP, to callers with the token: $MIDWATCH_TOKEN, else a new one
    #[arg(long, value_name = "ADDR", value_parser = parse_address)]
    listen: Option<SocketAddr>,
    /// The URL at which callers reach that port
    #[arg(long, value_name = "URL", requires = "listen")]
    public_url: Option<String>,
    /// Serve TLS with this certificate chain, in PEM
    #[arg(long, value_name = "FILE", requires_all = ["listen", "tls_key"])]
    tls_cert: Option<PathBuf>,
    /// The certificate's private key, in PEM
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// Allow an address beyond loopback, as a proxy in front provides TLS
    #[arg(long, requires = "listen")]
    behind_proxy: bool,
}

fn parse_address(text: &str) -> Result<SocketAddr, &'static str> {
    let address =
        text.to_socket_addrs().ok().and_then(|addresses| addresses.min_by_key(SocketAddr::is_ipv6));
    address.ok_or("an address is a host and a port, such as 127.0.0.1:7410")
}

impl PortArgs {
    fn into_listen_request(self) -> Result<Option<Listen>> {
        let Self { listen: Some(address), public_url, tls_cert, tls_key, behind_proxy } = self
        else {
            return Ok(None);
        };
        let tls = match tls_cert.zip(tls_key) {
            Some((chain, key)) => Some(Tls {
                certificate: paths::make_absolute(chain)?,
                key: paths::make_absolute(key)?,
            }),
            None => None,
        };
        let token = env::var_os(TOKEN_VARIABLE).filter(|token| !token.is_empty());
        let token = token.map(|token| token.to_string_lossy().into_owned());
        Ok(Some(Listen { port: Some(Port { address, public_url, tls, behind_proxy }), token }))
    }
}

#[derive(Serialize)]
struct StartedDaemon {
    #[serde(flatten)]
    daemon: ops::DaemonInfo,
    #[serde(skip_serializing_if = "Option::is_none")]
    token: Option<String>,
}

impl Daemon {
    pub fn run(self, format: Format) -> Result<Exit> {
        let home = Home::locate()?;
        let status = match self {
            Self::Run { announce, port } => {
                return run_daemon(home, port.into_listen_request()?, announce)
                    .map(|()| Exit::Done);
            }
            Self::Start(port) => return start_daemon(home, port, format).map(|()| Exit::Done),
            Self::Repair => {
                return super::repair::repair_database(home, format).map(|()| Exit::Done);
            }
            Self::Install(install) => return install.run(&home, format),
            Self::Uninstall => return service::uninstall_service(&home, format),
            Self::Stop => {
                let text = if stop_daemon(&home)? {
                    "is stopped; turns continue"
                } else {
                    "was not running"
                };
                // The listener file exists only if the daemon had a TCP port.
                let _ = fs::remove_file(home.listener_path());
                format
                    .print_result(&json!({ "running": false }), |_| format!("the daemon {text}"))?;
                return Ok(Exit::Done);
            }
            Self::Status => get_status(&home).ok_or_else(|| {
                let hint = "It starts by itself when it is needed.";
                Code::DaemonUnreachable.with_message("the daemon is not running").hint(hint)
            })?,
            Self::Restart => {
                stop_daemon(&home).and_then(|_| Connection::new(home).call(&DaemonStatus {}))?
            }
        };
        format.print_result(&status, describe_daemon).map(|()| Exit::Done)
    }
}

fn start_daemon(home: Home, port: PortArgs, format: Format) -> Result<()> {
    let mut daemon = Connection::new(home);
    let token = match port.into_listen_request()? {
        Some(listen) => listen.token.is_none().then_some(daemon.call(&listen)?.token),
        None => None,
    };
    format.print_result(
        &StartedDaemon { daemon: daemon.call(&DaemonStatus {})?, token },
        |started| {
            let token = started.token.as_ref().map(|token| format!("\nits bearer token: {token}"));
            describe_daemon(&started.daemon) + &token.unwrap_or_default()
        },
    )
}

pub fn get_status(home: &Home) -> Option<ops::DaemonInfo> {
    Client::connect(&home.daemon_socket()).ok()?.call(&DaemonStatus {}).ok()
}

pub fn describe_daemon(daemon: &ops::DaemonInfo) -> String {
    let (pid, version, home) = (daemon.process.pid(), &daemon.version, daemon.home.display());
    let url = daemon.url.as_ref().map_or_default(|url| format!(", at {url}"));
    format!("the daemon runs: pid {pid}, version {version}, home {home}{url}")
}

/// Stops the daemon of `home`, and returns whether one was running.
pub fn stop_daemon(home: &Home) -> Result<bool> {
    let Ok(mut client) = Client::connect(&home.daemon_socket()) else { return Ok(false) };
    let process = client.call(&DaemonStatus {})?.process;
    match client.call(&DaemonStop {}) {
        // The daemon may exit before it sends the reply, so ignore `DaemonUnreachable`.
        Err(error) if error.code != Code::DaemonUnreachable => Err(error),
        _ if process.wait_for_exit(STOP_TIMEOUT) => Ok(true),
        _ => Err(Code::DaemonRunning
            .with_message(format!("the daemon, pid {}, did not stop", process.pid()))),
    }
}

/// Standard error, without secrets. The log's formatter writes each line in one call.
struct RedactedStderr;

impl Write for RedactedStderr {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let text = String::from_utf8_lossy(line);
        io::stderr().write_all(get_redactor().redact(&text).as_bytes()).map(|()| line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        io::stderr().flush()
    }
}

fn run_daemon(home: Home, listen: Option<Listen>, announce: bool) -> Result<()> {
    let log = home.daemon_log_path();
    let writer = move || {
        // In the foreground, the log file may not exist.
        let _ = midwatch_daemon::rotate_log(&log);
        RedactedStderr
    };
    tracing_subscriber::fmt().with_writer(writer).with_target(false).init();
    let announce_outcome = |outcome: Result<(), &midwatch_api::Error>| {
        // After the reaper restarts the daemon, stdout has no reader, so the write may fail.
        let _ = announce.then(|| writeln!(io::stdout(), "{}", json!(outcome)));
    };
    midwatch_daemon::run_daemon(home, listen, || announce_outcome(Ok(())))
        .inspect_err(|error| announce_outcome(Err(error)))
}
