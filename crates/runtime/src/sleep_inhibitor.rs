//! Prevents idle sleep of the machine while a run can make progress.

use std::collections::HashSet;
use std::convert::Infallible;
use std::time::Duration;

use tokio::process::Command;
use tokio::time::timeout;

use crate::Runtime;

/// No inhibitor process is started for work that ends within this delay.
const START_DELAY: Duration = Duration::from_secs(1);

impl Runtime {
    /// Prevents idle sleep while any run is busy, unless `keep_awake` is off.
    pub async fn inhibit_sleep(&self) -> Infallible {
        // The runtime owns the sender, so none of these waits can fail.
        let mut busy = self.busy_runs.subscribe();
        loop {
            drop(busy.wait_for(|runs| !runs.is_empty()).await);
            if timeout(START_DELAY, busy.wait_for(HashSet::is_empty)).await.is_ok() {
                continue;
            }
            let is_enabled = self.load_config().keep_awake.unwrap_or(true);
            let inhibitor = is_enabled
                .then(|| Command::from(midwatch_process::build_sleep_inhibitor()).spawn());
            drop(busy.wait_for(HashSet::is_empty).await);
            // A spawn error is ignored: without the inhibitor program, idle sleep cannot be
            // prevented.
            if let Some(Ok(mut inhibitor)) = inhibitor {
                let _ = inhibitor.wait().await;
            }
        }
    }
}
