//! The providers' quotas, and the reserve that unattended work leaves of them.

use std::sync::Arc;

use midwatch_api::inbox::{Item, Subject};
use midwatch_api::quota::{ListQuotas, ProviderQuota};
use midwatch_api::session::ProviderBackoff;
use midwatch_api::{Code, Result, clock};
use midwatch_auth::Caller;
use midwatch_config::{Budget, Hook};
use midwatch_runtime::inbox;
use midwatch_runtime::operation::{Handler, Route};
use midwatch_store::{Connection, Json, Select, rusqlite};

use crate::SessionService;

pub(crate) const ROUTES: &[Route<SessionService>] = &[Route::unary::<ListQuotas>()];

/// Stores `report` unless a newer one is stored, and starts or ends the backoff that keeps the
/// reserve of `budget`.
pub(crate) fn record_quota(
    db: &Connection,
    report: &ProviderQuota,
    budget: &Budget,
    hooks: &[Hook],
) -> rusqlite::Result<()> {
    let sql = "INSERT INTO provider_quotas VALUES (?1, ?2, ?3)
               ON CONFLICT DO UPDATE SET reported_at = ?2, report = ?3 WHERE reported_at <= ?2";
    let values = (&report.provider, report.reported_at.as_millisecond(), Json(report));
    if db.prepare_cached(sql)?.execute(values)? == 0 {
        return Ok(());
    }
    let item = build_reserve_item(report, budget.quota_reserve_percent);
    inbox::set_quota_reserve(db, hooks, &report.provider, item.as_ref())
}

/// Returns the inbox item of a backoff if at most `reserve_percent` of the quota is left.
fn build_reserve_item(report: &ProviderQuota, reserve_percent: u8) -> Option<Item> {
    let threshold = (reserve_percent > 0).then(|| 100_u8.saturating_sub(reserve_percent))?;
    let until = report.quota.find_primary_reset(threshold, clock::now())?;
    let (provider, backoff) =
        (report.provider.clone(), ProviderBackoff { until, cause: Code::QuotaReserved });
    let summary = format!(
        "unattended turns of the provider {provider} are suspended: at most {reserve_percent}% of \
         its quota is left (budget.quota_reserve_percent)"
    );
    Some(Item::new(Subject::ProviderBackoff { provider, backoff }, summary, None))
}

impl Handler<ListQuotas> for SessionService {
    async fn handle(self: Arc<Self>, _: ListQuotas, _: Caller) -> Result<Vec<ProviderQuota>> {
        let sql = "SELECT report FROM provider_quotas ORDER BY provider";
        let mut reports: Vec<ProviderQuota> =
            self.runtime.store.read(|db| db.select_json_column(sql, []))?;
        let now = clock::now();
        for report in &mut reports {
            report.quota.meters.retain(|meter| meter.resets_at.is_none_or(|reset| reset > now));
        }
        reports.retain(|report| !report.quota.meters.is_empty());
        Ok(reports)
    }
}
