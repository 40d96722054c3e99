//! The quotas of a provider's account, as its agent reports them.

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::ops::operations;
use crate::schema::DateTime;

operations! {
    "quota.list": ListQuotas => Vec<ProviderQuota>, Operator;
}

/// Returns the latest reported quota of each provider, without the meters that have reset since.
#[derive(Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct ListQuotas {}

/// The latest quota that an agent of one provider has reported.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct ProviderQuota {
    /// The provider's name.
    pub provider: String,
    /// When the agent reported the quota.
    #[schemars(with = "DateTime")]
    pub reported_at: Timestamp,
    #[serde(flatten)]
    pub quota: Quota,
}

/// The limits of an account, and how much of each is used.
#[derive(Debug, Default, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Quota {
    /// The limits, in the agent's order.
    pub meters: Vec<QuotaMeter>,
}

/// One limit of an account, such as a five-hour window.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct QuotaMeter {
    /// The name of the meter's pool. A pool is usable only while none of its meters is exhausted.
    pub pool: String,
    /// The meter's name within its pool.
    pub name: String,
    /// Whether the pool limits all requests, unlike purchased credit or the limit of one model.
    pub is_primary: bool,
    /// The used share, from 0 to 100.
    pub used_percent: u8,
    /// When the used share returns to 0, if the agent reported that.
    #[schemars(with = "Option<DateTime>")]
    pub resets_at: Option<Timestamp>,
}

impl Quota {
    /// Returns the time from which every primary meter is below `percent` again, or `None` if that
    /// is so at `now`. A meter without a reset time is ignored.
    pub fn find_primary_reset(&self, percent: u8, now: Timestamp) -> Option<Timestamp> {
        self.find_last_reset(percent, now, |meter| meter.is_primary)
    }

    /// Returns the earliest time after `now` at which an exhausted pool becomes usable again.
    pub fn find_earliest_pool_reset(&self, now: Timestamp) -> Option<Timestamp> {
        let find_pool_reset =
            |pool: &str| self.find_last_reset(100, now, |meter| meter.pool == pool);
        self.meters.iter().filter_map(|meter| find_pool_reset(&meter.pool)).min()
    }

    /// Returns the latest reset after `now` among the selected meters that have reached `percent`.
    fn find_last_reset(
        &self,
        percent: u8,
        now: Timestamp,
        is_selected: impl Fn(&QuotaMeter) -> bool,
    ) -> Option<Timestamp> {
        let reached =
            self.meters.iter().filter(|meter| is_selected(meter) && meter.used_percent >= percent);
        reached.filter_map(|meter| meter.resets_at).filter(|reset| *reset > now).max()
    }
}
