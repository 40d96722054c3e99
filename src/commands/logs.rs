//! The `logs` command.

use clap::Args;
use midwatch_api::{Result, Seq};

use super::sessions::RunTarget;
use crate::connection::Connection;
use crate::exit::Exit;
use crate::run_view::{RunView, with_run};
use crate::ui::{self, Format};
use crate::watch::{RunWatcher, WatchUpdate};

#[derive(Args)]
pub struct Logs {
    #[command(flatten)]
    target: RunTarget,
    /// Keep printing until no work is left
    #[arg(long, short)]
    follow: bool,
    /// Leave out the events up to this one
    #[arg(long, value_name = "SEQ", default_value_t = 0)]
    after: u64,
}

impl Logs {
    pub fn run(self, format: Format) -> Result<Exit> {
        let mut daemon = Connection::open()?;
        with_run!(daemon, &self.target.id, |run| self.print_log(&mut daemon, run, format))
    }

    fn print_log<K: RunView>(
        &self,
        daemon: &mut Connection,
        mut run: K,
        format: Format,
    ) -> Result<Exit> {
        let (mut last_seq, mut print_text) = (Seq(self.after), K::create_printer(self.follow));
        let mut print_record = |record: &K::Record| match format {
            Format::Json => ui::print_json(record),
            Format::Text => print_text(record),
        };
        // Take the snapshot before reading the log, so that the final event of a completed run is
        // printed.
        while self.follow && !run.progress().is_complete() {
            for update in
                RunWatcher::new(Connection::new(daemon.home.clone()), run.clone(), last_seq)
            {
                if let WatchUpdate::Event(record) = update? {
                    print_record(&record)?;
                    last_seq = K::get_record_seq(&record);
                }
            }
            run = run.fetch_latest(daemon)?;
        }
        run.read_log(daemon, last_seq, false)?.try_for_each(|record| print_record(&record?))?;
        Ok(Exit::Done)
    }
}
