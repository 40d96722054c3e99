//! Warns the user of a waiting command when the work is blocked by a full disk.

use std::path::PathBuf;
use std::sync::Once;
use std::thread;
use std::time::Duration;

use midwatch_config::check_writable;

use crate::ui;

const POLL_INTERVAL: Duration = Duration::from_secs(3);

/// Warns each time that the directory stops being writable, until the process exits.
/// `get_directory` is called only after the first poll interval.
pub fn warn_when_disk_full(get_directory: impl FnOnce() -> Option<PathBuf> + Send + 'static) {
    static STARTED: Once = Once::new();
    let watch = || {
        thread::sleep(POLL_INTERVAL);
        let Some(directory) = get_directory() else { return };
        let mut was_writable = true;
        loop {
            let result = check_writable(&directory);
            if let (Err(error), true) = (&result, was_writable) {
                ui::print_warning(&format!("work is suspended: {error}"));
            }
            was_writable = result.is_ok();
            thread::sleep(POLL_INTERVAL);
        }
    };
    STARTED.call_once(|| drop(thread::spawn(watch)));
}
