//! The protocol between the daemon and a container's init process.
//!
//! The daemon sends an [`InitRequest`], and the init process responds with a `Result`. Each is a
//! line of JSON followed by its attachments, each an 8-byte length and the content.

use std::fmt::Display;
use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::path::PathBuf;
use std::time::Duration;

use midwatch_api::ops::Environment;
use midwatch_api::{Code, CommitId, Error, Result, Seq, TreeId, limits};
use midwatch_auth::Token;
use midwatch_config::Provider;
use midwatch_session::link::{MAX_LINE_BYTES, WorkerConfig, encode_message};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader, BufWriter};
use tokio::time::timeout;

use super::checkout::GitSettings;
use crate::Connection;

const CHUNK_BYTES: usize = 64 * 1024;
/// How long the peer may be inactive, for example while it packs a large repository.
const IO_TIMEOUT: Duration = Duration::from_mins(10);

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum InitRequest {
    /// The first request on every channel.
    #[serde(rename = "greet")]
    Authenticate(Token),
    /// Starts the worker. The attachments are the log, then the files of the request's fields in
    /// order.
    #[serde(rename = "begin")]
    Start(Box<StartRequest>),
    /// Asks whether the worker is running. If it is, the channel becomes a connection to the
    /// worker.
    #[serde(rename = "link")]
    Connect,
    /// Requests a file with a batch of the log lines after this sequence number.
    #[serde(rename = "log")]
    ReadLog(Seq),
    /// Requests a [`PackedChanges`], and a pack of its objects that this snapshot does not have.
    Pack(CommitId),
    /// Requests a pack of the tree's objects that this snapshot does not have.
    PackTree(TreeId, CommitId),
    /// Applies the changes from the first snapshot to the second, whose pack is attached.
    Unpack(CommitId, CommitId),
}

#[derive(Serialize, Deserialize)]
pub(super) struct StartRequest {
    #[serde(rename = "assignment")]
    pub worker_config: WorkerConfig,
    /// The init process derives the launch command from this, inside the container.
    pub provider: Provider,
    pub environment: Environment,
    /// Whether the scripted agent's script is attached.
    pub has_script: bool,
    pub files: Option<InitialFiles>,
    /// The attached files that git ignores, as paths relative to the checkout's root.
    #[serde(rename = "extras")]
    pub copied_files: Vec<PathBuf>,
}

impl StartRequest {
    pub fn count_attachments(&self) -> usize {
        1 + usize::from(self.has_script)
            + usize::from(self.files.is_some())
            + self.copied_files.len()
    }
}

#[derive(Serialize, Deserialize)]
pub(super) struct InitialFiles {
    pub snapshot: CommitId,
    #[serde(rename = "identity")]
    pub git_settings: GitSettings,
    /// The session's working directory, relative to the checkout's root.
    #[serde(rename = "folder")]
    pub working_directory: PathBuf,
}

/// A connection that carries the init protocol. Every I/O error is a [`Code::WorkerUnreachable`].
pub(super) struct Channel(BufReader<Box<dyn Connection>>);

impl Channel {
    pub fn new(connection: Box<dyn Connection>) -> Self {
        Self(BufReader::new(connection))
    }

    pub fn into_connection(self) -> Box<dyn Connection> {
        Box::new(self.0)
    }

    pub async fn send_request<T: DeserializeOwned>(
        &mut self,
        request: &InitRequest,
        files: &mut [File],
    ) -> Result<T> {
        files.iter().try_for_each(check_size)?;
        self.send(request, files).await?;
        timeout(IO_TIMEOUT, self.receive()).await.map_err(to_connection_error)??
    }

    pub async fn reply<T: Serialize>(&mut self, reply: Result<T>) -> Result<()> {
        self.send(&reply, &mut []).await
    }

    pub async fn reply_with_file<T: Serialize>(&mut self, reply: Result<(T, File)>) -> Result<()> {
        match reply.and_then(|(value, file)| check_size(&file).map(|()| (value, file))) {
            Ok((value, file)) => self.send(&Result::<T>::Ok(value), &mut [file]).await,
            Err(error) => self.reply::<T>(Err(error)).await,
        }
    }

    async fn send(&mut self, message: &impl Serialize, files: &mut [File]) -> Result<()> {
        // Buffer the writes, because a second small write could wait for the ACK of the first.
        let mut output = BufWriter::with_capacity(CHUNK_BYTES, &mut self.0);
        let send = async {
            output.write_all(&encode_message(message)).await?;
            let mut buffer = vec![0; CHUNK_BYTES];
            for file in files {
                let length = file.metadata()?.len();
                output.write_u64(length).await?;
                file.rewind()?;
                let mut content = Read::take(file, length);
                while let read @ 1.. = content.read(&mut buffer)? {
                    timeout(IO_TIMEOUT, output.write_all(&buffer[..read])).await??;
                }
            }
            output.flush().await
        };
        send.await.map_err(to_connection_error)
    }

    pub async fn receive<T: DeserializeOwned>(&mut self) -> Result<T> {
        let mut line = Vec::new();
        (&mut self.0)
            .take(MAX_LINE_BYTES as u64)
            .read_until(b'\n', &mut line)
            .await
            .map_err(to_connection_error)?;
        if !line.ends_with(b"\n") {
            return Err(to_connection_error("the peer closed the connection"));
        }
        serde_json::from_slice(&line).map_err(|cause| {
            let message = format!(
                "the daemon and the image's `midwatch` do not understand each other: {cause}"
            );
            Code::EngineRefused
                .with_message(message)
                .hint("Build the image again, with this version.")
        })
    }

    pub async fn receive_files(&mut self, count: usize) -> Result<Vec<File>> {
        let mut files = Vec::new();
        for _ in 0..count {
            files.push(self.receive_file().await?);
        }
        Ok(files)
    }

    /// Receives an attachment into an anonymous temporary file, positioned at its start.
    pub async fn receive_file(&mut self) -> Result<File> {
        let receive = async {
            let length = timeout(IO_TIMEOUT, self.0.read_u64()).await??;
            if length > limits::TRANSFER.max as u64 {
                return Err(io::Error::other(format!(
                    "the files are over the limit of {}",
                    limits::TRANSFER
                )));
            }
            let (mut file, mut content) = (tempfile::tempfile()?, (&mut self.0).take(length));
            let mut buffer = vec![0; CHUNK_BYTES];
            while content.limit() > 0 {
                match timeout(IO_TIMEOUT, content.read(&mut buffer)).await?? {
                    0 => return Err(io::ErrorKind::UnexpectedEof.into()),
                    read => file.write_all(&buffer[..read])?,
                }
            }
            file.rewind().map(|()| file)
        };
        receive.await.map_err(to_connection_error)
    }
}

/// Checks the size before sending, because the receiver would close the connection without an error
/// message.
fn check_size(file: &File) -> Result<()> {
    let size =
        usize::try_from(file.metadata().map_err(to_connection_error)?.len()).unwrap_or(usize::MAX);
    limits::TRANSFER.check("the transfer of the files", size)
}

fn to_connection_error(cause: impl Display) -> Error {
    Code::WorkerUnreachable.with_message(format!("lost the connection to the container: {cause}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn oversized_files_are_rejected_with_the_cause_in_both_directions() {
        let (daemon_end, init_end) = tokio::io::duplex(CHUNK_BYTES);
        let [mut daemon, mut init] = [daemon_end, init_end].map(|end| Channel::new(Box::new(end)));
        let create_oversized_file = || {
            let file = tempfile::tempfile().unwrap();
            file.set_len(limits::TRANSFER.max as u64 + 1).map(|()| file).unwrap()
        };
        let sent =
            daemon.send_request::<()>(&InitRequest::Connect, &mut [create_oversized_file()]).await;
        init.reply_with_file(Ok(((), create_oversized_file()))).await.unwrap();
        for result in [sent, daemon.send_request(&InitRequest::Connect, &mut []).await] {
            assert!(result.unwrap_err().message.contains("over the limit of 4 GiB"));
        }
    }
}

/// The changes in a container.
#[derive(Serialize, Deserialize)]
pub(super) struct PackedChanges {
    pub snapshot: CommitId,
    /// The commits that `snapshot` does not contain, which would be lost with the container.
    #[serde(rename = "strays")]
    pub unmerged_commits: Vec<CommitId>,
}
