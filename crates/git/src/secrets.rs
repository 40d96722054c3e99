//! The secrets in a checkout's files, and the search for secrets in commits.

use std::collections::BTreeMap;
use std::path::Path;

use midwatch_api::{CommitId, Context, Result};
use midwatch_redact::{MAX_SECRET_BYTES, Redactor, Secret, list_dotenv_files, read_file_secrets};
use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncReadExt};

use crate::command::unexpected_output;
use crate::{Git, setup_record};

/// How many new bytes of an object are searched at once.
const WINDOW_BYTES: u64 = 256 * 1024;

/// A search ends after this many distinct secrets that the base lacks.
const MAX_LEAK_COUNT: usize = 20;

/// A secret that a range of commits would publish.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Leak {
    /// Names the variable or the file that has the secret, or the kind of token.
    pub label: String,
    /// The path of a file that has the secret, or else the part of a commit that has it.
    pub location: String,
}

/// Returns the secrets in the files that were copied into the checkout around `directory`, and in the
/// `.env` files from `directory` up to that checkout's root. It blocks the thread.
pub fn read_checkout_secrets(directory: &Path) -> Vec<Secret> {
    let root = directory.ancestors().find(|ancestor| ancestor.join(".git").exists());
    let root = root.unwrap_or(directory);
    let ancestors = directory.ancestors().take_while(|ancestor| ancestor.starts_with(root));
    let copied = setup_record::read_copied_paths(root).into_iter().map(|path| root.join(path));
    read_file_secrets(ancestors.flat_map(list_dotenv_files).chain(copied).collect())
}

impl Git {
    /// Returns the secrets in the commits of `base..tip`: in every version of every file, in the names
    /// of files, and in messages. A secret that the files of `base` have already is no leak.
    pub async fn find_leaks(
        &self,
        base: &CommitId,
        tip: &CommitId,
        redactor: &Redactor,
    ) -> Result<Vec<Leak>> {
        if base == tip {
            return Ok(Vec::new());
        }
        let list = self.command(["rev-list", "--objects"]).arg(format!("{base}..{tip}"));
        let contents =
            self.command(["cat-file", "--buffer", "--batch=%(objecttype) %(objectsize) %(rest)"]);
        let found = contents
            .input(list.read_bytes().await?)
            .read_stream(|output| search_objects(output, redactor))
            .await?;
        let mut leaks = Vec::new();
        for (value, leak) in found {
            if leaks.len() < MAX_LEAK_COUNT
                && !leaks.contains(&leak)
                && !self.has_text(base, value).await?
            {
                leaks.push(leak);
            }
        }
        Ok(leaks)
    }

    /// Returns whether one file of `commit` has all lines of `text`.
    async fn has_text(&self, commit: &CommitId, text: Vec<u8>) -> Result<bool> {
        let search = self.command(["grep", "--quiet", "--fixed-strings", "--all-match", "-f", "-"]);
        // An argument would show the secret to other users.
        search.arg(commit).args(["--", ":/"]).input(text).test().await
    }
}

/// Returns each secret in the output of `cat-file --batch`, with its first location.
async fn search_objects(
    mut output: impl AsyncBufRead + Unpin,
    redactor: &Redactor,
) -> Result<BTreeMap<Vec<u8>, Leak>> {
    let (mut found, mut header) = (BTreeMap::new(), Vec::new());
    while output.read_until(b'\n', &mut header).await.context("read from git")? > 0 {
        let (location, size) = parse_header(&String::from_utf8_lossy(&header))
            .ok_or_else(|| unexpected_output("cat-file"))?;
        let location = redactor.redact(&location).into_owned();
        // A newline follows the content.
        let (mut content, mut window) = ((&mut output).take(size + 1), Vec::new());
        while (&mut content)
            .take(WINDOW_BYTES)
            .read_to_end(&mut window)
            .await
            .context("read from git")?
            > 0
        {
            // A secret that starts in the overlap may be incomplete, so the next window reports it.
            let overlap = if content.limit() == 0 { 0 } else { MAX_SECRET_BYTES };
            let end = window.len().saturating_sub(overlap);
            let occurrences = redactor.find_secrets(&window).into_iter();
            for secret in
                occurrences.filter(|secret| !secret.is_example && secret.range.start < end)
            {
                let create_leak =
                    || Leak { label: secret.label.to_owned(), location: location.clone() };
                found.entry(window[secret.range.clone()].to_owned()).or_insert_with(create_leak);
            }
            window.drain(..end);
        }
        header.clear();
    }
    Ok(found)
}

/// Parses `TYPE SIZE PATH`, and returns the object's location and its size.
fn parse_header(header: &str) -> Option<(String, u64)> {
    let mut fields = header.strip_suffix('\n')?.splitn(3, ' ');
    let (kind, size, path) = (fields.next()?, fields.next()?.parse().ok()?, fields.next()?);
    let location = match kind {
        "commit" => "a commit message",
        "tree" => "the name of a file",
        _ => path,
    };
    Some((location.to_owned(), size))
}
