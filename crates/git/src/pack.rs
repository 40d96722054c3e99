//! Moving objects between repositories as packs.

use std::fs::File;
use std::io::Seek;
use std::path::Path;

use midwatch_api::{Context, Result, TreeId};

use crate::Git;

impl Git {
    /// Returns a temporary file with a pack of `revisions`, in the syntax of `pack-objects --revs`.
    pub async fn create_pack(&self, revisions: &str) -> Result<File> {
        self.create_pack_with(&[], revisions).await
    }

    async fn create_pack_with(&self, options: &[&str], revisions: &str) -> Result<File> {
        let mut pack = tempfile::tempfile().context("create a temporary file")?;
        let output = pack.try_clone().context("create a temporary file")?;
        let command = self.command(["pack-objects", "--revs", "--stdout", "--quiet"]).args(options);
        command.input(revisions).output_file(output).run().await?;
        pack.rewind().context("read a pack").map(|()| pack)
    }

    /// Stores a pack that an agent may have made, after checking each object in it.
    pub async fn store_untrusted_pack(&self, pack: File) -> Result<()> {
        self.command(["index-pack", "--stdin", "--strict"]).input_file(pack).run().await
    }

    /// Stores a pack whose commits may lack their parents.
    pub async fn store_shallow_pack(&self, pack: File) -> Result<()> {
        self.command(["index-pack", "--stdin"]).input_file(pack).run().await
    }

    /// Like [`create_snapshot`](Self::create_snapshot), for a runner in a sandbox that cannot write
    /// to the repository. New objects go to `scratch_directory`, and `receiver` stores them.
    pub async fn create_sandboxed_snapshot(
        &self,
        scratch_directory: &Path,
        receiver: &Self,
    ) -> Result<TreeId> {
        let git = self
            .clone()
            .with_variable("GIT_ALTERNATE_OBJECT_DIRECTORIES", self.get_git_path("objects").await?)
            .with_variable("GIT_OBJECT_DIRECTORY", scratch_directory);
        let tree = git.create_snapshot().await?;
        let pack = git.create_pack_with(&["--local"], &format!("{tree}\n")).await?;
        // If an agent created the repository, a lazy fetch would run a transport that it chose.
        let receiver = receiver.clone().with_variable("GIT_ALLOW_PROTOCOL", "");
        receiver.command(["unpack-objects", "-q", "--strict"]).input_file(pack).run().await?;
        Ok(tree)
    }
}
