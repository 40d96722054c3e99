//! Decodes the `quota/status_update` notification of Claude and Codex.

use midwatch_api::quota::{Quota, QuotaMeter};
use midwatch_api::text::truncate_first_line;
use serde_json::Value;

/// The ids of the pools that limit all requests of Claude and of Codex.
const PRIMARY_POOLS: [&str; 2] = ["plan", "codex"];
/// The ids of their pools of purchased credit.
const CREDIT_POOLS: [&str; 2] = ["extra_usage", "credits"];
const MAX_METERS: usize = 32;
const MAX_NAME_CHARS: usize = 100;

/// Returns the meters in `status` that have a used share.
pub(crate) fn parse_quota(status: &Value) -> Quota {
    let pools = get_array(status, "pools");
    let has_id = |pool: &Value, ids: [&str; 2]| ids.iter().any(|id| pool["poolId"] == *id);
    // For another agent, the first pool that is not credit is taken as primary.
    let primary_index = pools
        .iter()
        .position(|pool| has_id(pool, PRIMARY_POOLS))
        .or_else(|| pools.iter().position(|pool| !has_id(pool, CREDIT_POOLS)));
    let meters = pools.iter().enumerate().flat_map(|(index, pool)| {
        get_array(pool, "meters").iter().filter_map(move |meter| {
            Some(QuotaMeter {
                pool: get_name(pool, "poolId"),
                name: get_name(meter, "meterId"),
                is_primary: Some(index) == primary_index,
                used_percent: get_used_percent(meter)?,
                resets_at: meter["resetsAt"].as_str().and_then(|time| time.parse().ok()),
            })
        })
    });
    Quota { meters: meters.take(MAX_METERS).collect() }
}

fn get_array<'a>(parent: &'a Value, key: &str) -> &'a [Value] {
    parent[key].as_array().map_or(&[], Vec::as_slice)
}

/// Returns the label of `object`, or else the value of its `id_key`.
fn get_name(object: &Value, id_key: &str) -> String {
    let name = object["label"].as_str().or(object[id_key].as_str()).unwrap_or_default();
    truncate_first_line(name, MAX_NAME_CHARS)
}

/// Returns the used share, rounded down so that only an exhausted meter has 100.
#[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "the cast saturates")]
fn get_used_percent(meter: &Value) -> Option<u8> {
    let compute_percent = || Some(100.0 * meter["used"].as_f64()? / meter["limit"].as_f64()?);
    let exceeded = (meter["status"] == "exceeded").then_some(100.0);
    let percent = exceeded.or(meter["usedPercent"].as_f64()).or_else(compute_percent)?;
    Some((percent as u8).min(100))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn meters_get_their_share_and_only_the_plan_is_primary() {
        let quota = parse_quota(&json!({"pools": [
            {"poolId": "seven_day_opus", "meters": [{"meterId": "week", "status": "exceeded"}]},
            {"poolId": "plan", "label": "Plan usage", "meters": [
                {"meterId": "five_hour", "label": "5-hour limit", "usedPercent": 99.9},
                {"meterId": "unmeasured", "status": "ok"},
            ]},
            {"poolId": "credits", "meters": [{"meterId": "cap", "used": 30, "limit": 20}]},
            7,
        ]}));
        let actual = quota.meters.iter().map(|meter| {
            (meter.pool.as_str(), meter.name.as_str(), meter.is_primary, meter.used_percent)
        });
        let expected = [
            ("seven_day_opus", "week", false, 100),
            ("Plan usage", "5-hour limit", true, 99),
            ("credits", "cap", false, 100),
        ];
        assert_eq!(actual.collect::<Vec<_>>(), expected);
    }
}
