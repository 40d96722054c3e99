//! A worker's home and files inside its container.

use std::fs::{self, File};
use std::io::{self, Write};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::slice;

use midwatch_api::event::{Event, Record};
use midwatch_api::ops::Environment;
use midwatch_api::session::SessionSpec;
use midwatch_api::{Code, CommitId, Context, Result, Seq, SessionId};
use midwatch_config::Home;
use midwatch_journal::Reader;
use midwatch_session::{Follower, State};

use crate::container::checkout::Checkout;
use crate::container::protocol::{InitialFiles, PackedChanges, StartRequest};
use crate::local::LocalBackend;
use crate::{Backend, Connection};

/// A directory under `/tmp`, which is writable by any user in any image.
const BASE_DIRECTORY: &str = "/tmp/midwatch";
/// The approximate size of one batch of log lines.
const LOG_BATCH_BYTES: usize = 1 << 20;

pub(super) struct ContainerWorkspace {
    home: Home,
    session: SessionId,
    /// The address of the worker's A2A endpoint, if it has one.
    pub a2a_address: Option<SocketAddr>,
}

fn resolve_path(name: &str) -> PathBuf {
    Path::new(BASE_DIRECTORY).join(name)
}

impl ContainerWorkspace {
    /// Unpacks what the daemon sent, and starts the worker.
    pub async fn prepare(request: StartRequest, attachments: Vec<File>) -> Result<Self> {
        let StartRequest {
            mut worker_config,
            provider,
            environment,
            files,
            copied_files,
            has_script,
        } = request;
        let (home, session, root) =
            (Home::open(&resolve_path("home"))?, worker_config.session, resolve_path("work"));
        let mut attachments = attachments.into_iter();
        let mut next_attachment = || {
            attachments
                .next()
                .ok_or_else(|| Code::Io.with_message("the start request is missing an attachment"))
        };

        write_file(next_attachment()?, &resolve_path("log.jsonl"))?;
        if has_script {
            write_file(next_attachment()?, &resolve_path("script.toml"))?;
        }
        let directory = files.as_ref().map_or(root.clone(), |files| {
            root.join(&files.working_directory).components().collect()
        });
        fs::create_dir_all(&directory).context(format_args!("create {}", directory.display()))?;
        if let Some(InitialFiles { snapshot, git_settings, .. }) = files {
            let checkout = Checkout::init(&root, &git_settings, &snapshot).await;
            let checkout =
                checkout.map_err(|error| error.hint("The image needs git, 2.30 or newer."))?;
            checkout.unpack_shallow(next_attachment()?, &snapshot).await?;
            checkout.apply_snapshot(None, &snapshot).await?;
        }
        for path in copied_files {
            write_file(next_attachment()?, &root.join(path))?;
        }
        let state = install_log(&home, session, |spec| {
            (spec.directory, spec.workspace) = (directory, root);
            spec.script = has_script.then(|| resolve_path("script.toml"));
        })?;

        worker_config.lacks_history = state.get_conversation_to_reload().is_some();
        let (spec, environment) = (state.spec, build_environment(environment)?);
        worker_config.launch =
            provider.build_launch_config(&home, &spec, &worker_config.tools, &environment)?;
        worker_config.launch.program.find_executable().map_err(|error| {
            error.hint("That is the container's PATH. Add the program to the image.")
        })?;
        let a2a_address =
            LocalBackend::new(&home).launch(&spec, &worker_config, &environment).await?;
        Ok(Self { home, session, a2a_address })
    }

    pub async fn connect(&self) -> Result<Option<Box<dyn Connection>>> {
        LocalBackend::new(&self.home).connect(self.session).await
    }
}

pub(super) fn get_checkout() -> Checkout {
    Checkout::from_root(&resolve_path("work"))
}

pub(super) async fn pack_changes(shared: &CommitId) -> Result<(PackedChanges, File)> {
    let (snapshot, unmerged_commits) = (
        get_checkout().create_snapshot(Some(shared)).await?,
        get_checkout().list_unmerged_tips().await?,
    );
    let pack = get_checkout()
        .pack_commits(&[&unmerged_commits, slice::from_ref(&snapshot)].concat(), shared)
        .await?;
    Ok((PackedChanges { snapshot, unmerged_commits }, pack))
}

pub(super) async fn apply_changes(
    pack: File,
    shared: &CommitId,
    snapshot: &CommitId,
) -> Result<()> {
    get_checkout().unpack_shallow(pack, snapshot).await?;
    get_checkout().apply_snapshot(Some(shared), snapshot).await
}

/// Returns a file with the next batch of log lines after `after`. It is empty if no worker has been
/// started.
pub(super) fn read_log_lines(workspace: Option<&ContainerWorkspace>, after: Seq) -> Result<File> {
    let copy = || -> io::Result<File> {
        let (mut file, mut lines) = (tempfile::tempfile()?, Vec::new());
        if let Some(ContainerWorkspace { home, session, .. }) = workspace {
            let mut reader = Reader::open(&home.session_log_path(*session))?;
            reader.skip_while(|record: &Record| record.seq <= after)?;
            while lines.len() < LOG_BATCH_BYTES
                && let Some(line) = reader.next_line()?
            {
                lines.extend_from_slice(line);
            }
        }
        file.write_all(&lines).map(|()| file)
    };
    copy().context("read the container's log")
}

/// Installs the daemon's log in `home`, with the spec changed by `relocate`. The daemon fetches
/// only later lines, so it never sees that spec.
fn install_log(
    home: &Home,
    session: SessionId,
    relocate: impl FnOnce(&mut SessionSpec),
) -> Result<State> {
    let mut follower = Follower::open(&resolve_path("log.jsonl"))?;
    while follower.apply_next_record()?.is_some() {}
    let mut state = follower.state().clone();
    relocate(&mut state.spec);

    home.create_session_directory(session)?;
    let path = home.session_log_path(session);
    let copy = || -> io::Result<()> {
        let (mut reader, mut log) =
            (Reader::open(&resolve_path("log.jsonl"))?, io::BufWriter::new(File::create(&path)?));
        let mut first: Record = reader.next_record()?.ok_or(io::ErrorKind::UnexpectedEof)?;
        if let Event::SessionOpened { spec: old, .. } = &mut first.event {
            **old = state.spec.clone();
        }
        log.write_all(&midwatch_session::link::encode_message(&first))?;
        while let Some(line) = reader.next_line()? {
            log.write_all(line)?;
        }
        log.flush()
    };
    copy().context("store the log").map(|()| state)
}

/// Returns the image's environment merged with `overrides`, with a writable `HOME`.
fn build_environment(overrides: Environment) -> Result<Environment> {
    let mut environment = Environment::from_process();
    environment.0.extend(overrides.0);
    // An engine sets `HOME=/` for a user who has no entry in the image.
    if environment.get("HOME").is_none_or(|home| home == "/") {
        fs::create_dir_all(resolve_path("user")).context("create the user's home")?;
        environment.0.insert("HOME".into(), format!("{BASE_DIRECTORY}/user"));
    }
    Ok(environment)
}

fn write_file(mut content: File, path: &Path) -> Result<()> {
    let stored = path.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| File::create(path));
    let stored = stored.and_then(|mut file| io::copy(&mut content, &mut file));
    stored.map(drop).context(format_args!("write {}", path.display()))
}
