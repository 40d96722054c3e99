//! Reading the config. An operation reads the file at most once, so that an edit cannot give its
//! steps different settings.

use std::sync::{Arc, OnceLock};

use midwatch_api::Result;
use midwatch_config::Config;

use crate::Runtime;

tokio::task_local! {
    /// The result of the current operation's first read of the config.
    static SNAPSHOT: Arc<OnceLock<Result<Config>>>;
}

/// Makes all reads of the config by `operation` return the result of the first.
pub(crate) fn with_config_snapshot<F: Future>(operation: F) -> impl Future<Output = F::Output> {
    SNAPSHOT.scope(SNAPSHOT.try_get().unwrap_or_default(), operation)
}

impl Runtime {
    /// Loads the config for new work. Fails if the file is invalid.
    pub fn load_valid_config(&self) -> Result<Config> {
        let read_file = || {
            let config = Config::load(&self.home)?;
            self.last_good_config.lock().clone_from(&config);
            Ok(config)
        };
        SNAPSHOT
            .try_with(|snapshot| snapshot.get_or_init(read_file).clone())
            .unwrap_or_else(|_| read_file())
    }

    /// Loads the config for work in progress. If the file is invalid, returns the last valid
    /// config.
    pub fn load_config(&self) -> Config {
        self.load_valid_config().unwrap_or_else(|error| {
            tracing::warn!("keeping the last good config: {error}");
            self.last_good_config.lock().clone()
        })
    }
}

#[cfg(test)]
mod tests {
    use midwatch_config::Home;

    use super::*;
    use crate::run_uncancellable;

    #[test]
    fn an_edit_during_an_operation_applies_only_to_the_next_one() {
        let directory = tempfile::tempdir().unwrap();
        let runtime = Runtime::open(Home::open(directory.path()).unwrap()).unwrap();
        let write_config = |agent: &str| {
            std::fs::write(runtime.home.config_path(), format!("default_agent = '{agent}'"))
                .unwrap();
        };
        let read_agent = || {
            let runtime = runtime.clone();
            run_uncancellable(async move { Ok(runtime.load_config().default_agent.unwrap()) })
        };
        tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(async {
            write_config("first");
            let operation = async {
                assert_eq!(read_agent().await.unwrap(), "first");
                write_config("second");
                assert_eq!(read_agent().await.unwrap(), "first");
            };
            with_config_snapshot(operation).await;
            assert_eq!(with_config_snapshot(read_agent()).await.unwrap(), "second");
        });
    }
}
