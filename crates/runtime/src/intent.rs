//! Makes the creation of a session or a run atomic, despite a crash or a cancelled request.
//!
//! The log of a session or a run is written before its row. An [`Intent`] is recorded before both,
//! so that a crash between the two leaves no orphaned log.

use std::sync::Arc;

use midwatch_api::{IdempotencyKey, Result};
use midwatch_store::rusqlite::{self, Connection};
use midwatch_store::{Durability, Json, Select};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::{Runtime, run_uncancellable};

impl Runtime {
    /// Runs `create`, which creates and starts the session or the run for `key`. It completes even
    /// if the caller is cancelled. Calls with the same `key` run one at a time.
    pub async fn create_once<T: Send + 'static>(
        &self,
        key: IdempotencyKey,
        create: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Result<T> {
        let guard = self.creation_locks.lock(key).await;
        run_uncancellable(async move {
            let _guard = guard;
            create.await
        })
        .await
    }

    /// Waits for any creation with `key` that is in progress, then looks `key` up with `find`.
    pub async fn find_by_key<T>(
        &self,
        key: IdempotencyKey,
        find: fn(&Connection, IdempotencyKey) -> rusqlite::Result<Option<T>>,
    ) -> Result<Option<T>> {
        let _guard = self.creation_locks.lock(key).await;
        self.store.read(|db| find(db, key))
    }
}

/// A write-ahead record of something that is being created. It is rolled back if the creation
/// fails, or at the next start if the daemon crashes first.
///
/// All implementors share one table, so their serialized forms must differ.
pub trait Intent: Serialize + DeserializeOwned + Clone + Send + Sync + 'static {
    /// The service that can undo the creation.
    type Service: AsRef<Runtime> + Send + Sync;

    /// Removes whatever was created. It must be idempotent.
    fn undo(&self, service: &Arc<Self::Service>) -> impl Future<Output = Result<()>> + Send;

    /// Deletes the record. Call it in the transaction that completes the creation.
    fn close(&self, db: &Connection) -> rusqlite::Result<()> {
        db.prepare_cached("DELETE FROM intents WHERE intent = ?")?.execute([Json(self)]).map(drop)
    }

    /// Records the intent and runs `create`, which must [close](Self::close) it or roll it back. If
    /// `create` fails, the intent is rolled back.
    fn run_with_rollback<T: Send>(
        &self,
        service: &Arc<Self::Service>,
        create: impl Future<Output = Result<T>> + Send,
    ) -> impl Future<Output = Result<T>> + Send {
        async move {
            let record = Json(self.clone());
            let insert = move |db: &Connection| {
                db.prepare_cached("INSERT INTO intents VALUES (?)")?.execute([record])
            };
            (**service).as_ref().store.write(Durability::Derived, insert).await?;
            let result = Box::pin(create).await;
            if result.is_err() {
                self.clone().roll_back(service).await;
            }
            result
        }
    }

    /// Undoes the creation, and deletes the record. After a failure, the next daemon tries again.
    fn roll_back(self, service: &Arc<Self::Service>) -> impl Future<Output = ()> + Send {
        async move {
            let result = async {
                self.undo(service).await?;
                (**service)
                    .as_ref()
                    .store
                    .write(Durability::Derived, move |db| self.close(db))
                    .await
            };
            result
                .await
                .unwrap_or_else(|error| tracing::error!("cannot roll back a creation: {error}"));
        }
    }

    /// Rolls back the recorded intents of this type that satisfy `predicate`.
    fn roll_back_all(
        service: &Arc<Self::Service>,
        predicate: impl Fn(&Self) -> bool + Send,
    ) -> impl Future<Output = Result<()>> + Send {
        async move {
            let records: Vec<Value> = (**service)
                .as_ref()
                .store
                .read(|db| db.select_json_column("SELECT intent FROM intents", []))?;
            let intents: Vec<Self> = records
                .iter()
                .filter_map(|record| Self::deserialize(record).ok())
                .filter(predicate)
                .collect();
            for intent in intents {
                intent.roll_back(service).await;
            }
            Ok(())
        }
    }
}
