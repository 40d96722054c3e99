//! `daemon install` and `daemon uninstall`: the daemon as a user service.
//!
//! By default, systemd and launchd kill all of a service's processes when it stops. Each service
//! file tells them to kill only the daemon, so that workers keep running.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, io};

use clap::{Args, ValueEnum};
use midwatch_api::{Code, Context, Result};
use midwatch_auth::require_operator;
use midwatch_config::{Home, write_private};
use serde_json::json;

use crate::exit::Exit;
use crate::ui::{self, Format};

const UNIT: &str = "midwatch.service";
const LABEL: &str = "midwatch.daemon";

#[derive(Clone, Copy, ValueEnum)]
pub enum ServiceManager {
    Systemd,
    Launchd,
}

const DEFAULT_MANAGER: ServiceManager =
    if cfg!(target_os = "macos") { ServiceManager::Launchd } else { ServiceManager::Systemd };

#[derive(Args)]
pub struct Install {
    /// Print the service's file, and change nothing
    #[arg(long)]
    print: bool,
    /// Whose file to print [default: this system's]
    #[arg(long, requires = "print")]
    manager: Option<ServiceManager>,
}

impl Install {
    pub fn run(self, home: &Home, format: Format) -> Result<Exit> {
        let program = midwatch_process::find_own_executable().context("find this program")?;
        let text = self.manager.unwrap_or(DEFAULT_MANAGER).render_service_file(program, home)?;
        if self.print {
            ui::write_stdout_plain(&text);
            return Ok(Exit::Done);
        }
        require_operator(home, "install the daemon")?;
        let file = DEFAULT_MANAGER.get_service_file_path()?;
        let directory = file.parent().unwrap_or(&file);
        fs::create_dir_all(directory).context(format_args!("create {}", directory.display()))?;
        write_private(&file, text.as_bytes())?;
        // Stop any auto-started daemon, because it holds the home's lock.
        super::daemon::stop_daemon(home)?;
        DEFAULT_MANAGER.start_service(&file)?;
        format
            .print_result(&json!({ "file": file }), |_| format!("installed {}", file.display()))?;
        Ok(Exit::Done)
    }
}

pub fn uninstall_service(home: &Home, format: Format) -> Result<Exit> {
    require_operator(home, "uninstall the daemon")?;
    let file = DEFAULT_MANAGER.get_service_file_path()?;
    if file.exists() {
        DEFAULT_MANAGER.stop_service(&file)?;
        fs::remove_file(&file).context(format_args!("remove {}", file.display()))?;
    }
    format.print_result(&json!({ "file": file }), |_| {
        "the daemon is no service; turns continue".into()
    })?;
    Ok(Exit::Done)
}

impl ServiceManager {
    fn get_service_file_path(self) -> Result<PathBuf> {
        let user_home =
            env::home_dir().ok_or_else(|| Code::InvalidHome.with_message("HOME is not set"))?;
        let config = env::var_os("XDG_CONFIG_HOME").filter(|directory| !directory.is_empty());
        Ok(match self {
            Self::Systemd => config
                .map_or(user_home.join(".config"), PathBuf::from)
                .join("systemd/user")
                .join(UNIT),
            Self::Launchd => user_home.join(format!("Library/LaunchAgents/{LABEL}.plist")),
        })
    }

    fn render_service_file(self, program: &Path, home: &Home) -> Result<String> {
        let log = home.daemon_log_path();
        let paths = [program, home.path(), &log].map(Path::to_string_lossy);
        if let Some(invalid_path) = paths.iter().find(|path| path.contains(char::is_control)) {
            let message = format!(
                "a service cannot use `{invalid_path}`, which contains a control character"
            );
            return Err(Code::Usage.with_message(message));
        }
        let paths = paths.each_ref().map(AsRef::as_ref);
        Ok(match self {
            Self::Systemd => render_systemd_unit(paths),
            Self::Launchd => render_launchd_plist(paths),
        })
    }

    fn start_service(self, file: &Path) -> Result<()> {
        match self {
            Self::Systemd => {
                run_command(&["systemctl", "--user", "daemon-reload"])?;
                run_command(&["systemctl", "--user", "enable", "--now", UNIT])
            }
            Self::Launchd => {
                // Ignore the error: the service is loaded only if it was installed before.
                let _ = self.stop_service(file);
                run_command(&[
                    "launchctl",
                    "bootstrap",
                    &get_launchd_domain(),
                    &file.to_string_lossy(),
                ])
            }
        }
    }

    fn stop_service(self, file: &Path) -> Result<()> {
        match self {
            Self::Systemd => run_command(&["systemctl", "--user", "disable", "--now", UNIT]),
            Self::Launchd => run_command(&[
                "launchctl",
                "bootout",
                &get_launchd_domain(),
                &file.to_string_lossy(),
            ]),
        }
    }
}

fn get_launchd_domain() -> String {
    format!("gui/{}", rustix::process::getuid().as_raw())
}

fn run_command(argv: &[&str]) -> Result<()> {
    let action = format!("run `{}`", argv.join(" "));
    let status = Command::new(argv[0]).args(&argv[1..]).stdout(io::stderr()).status();
    let status = status.context(&action)?;
    status.success().then_some(()).ok_or(status).context(action)
}

fn render_systemd_unit([program, home, log]: [&str; 3]) -> String {
    let [program, home, log] = [program, home, log].map(|path| path.replace('%', "%%"));
    let [program, home] =
        [program, home].map(|path| path.replace('\\', r"\\").replace('"', "\\\""));
    let variable = Home::VARIABLE;
    format!(
        r#"[Unit]
Description=Midwatch

[Service]
ExecStart="{program}" daemon run
Environment="{variable}={home}"
StandardError=append:{log}
Restart=on-failure
RestartSec=1
KillMode=process
OOMPolicy=continue

[Install]
WantedBy=default.target
"#
    )
}

fn render_launchd_plist(paths: [&str; 3]) -> String {
    let [program, home, log] = paths.map(|path| path.replace('&', "&amp;").replace('<', "&lt;"));
    let variable = Home::VARIABLE;
    format!(
        r#"<?xml version="1.0" encoding="UTF-8"?>
<plist version="1.0">
<dict>
  <key>Label</key><string>{LABEL}</string>
  <key>ProgramArguments</key>
  <array><string>{program}</string><string>daemon</string><string>run</string></array>
  <key>EnvironmentVariables</key><dict><key>{variable}</key><string>{home}</string></dict>
  <key>StandardErrorPath</key><string>{log}</string>
  <key>RunAtLoad</key><true/>
  <key>KeepAlive</key><dict><key>SuccessfulExit</key><false/></dict>
  <key>AbandonProcessGroup</key><true/>
</dict>
</plist>
"#
    )
}
