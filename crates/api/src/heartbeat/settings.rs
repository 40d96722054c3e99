//! The `[heartbeat]` table of the config. Every policy includes the settings that it was resolved
//! against.

use std::num::NonZeroU32;

use schemars::JsonSchema;
use serde::de::{DeserializeOwned, Error};
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Value;

use crate::HumanDuration;

/// The `[heartbeat]` table of the config.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct HeartbeatSettings {
    /// Whether wakes are sent at all.
    #[serde(deserialize_with = "deserialize_unquoted")]
    pub enabled: bool,
    /// The maximum size of a policy's guidance, in bytes.
    #[serde(deserialize_with = "deserialize_size")]
    pub max_body_bytes: usize,
    /// The maximum size of the guidance in a wake's prompt.
    #[serde(deserialize_with = "deserialize_size")]
    pub context_projection_bytes: usize,
    /// The lower bound on a policy's interval.
    #[serde(deserialize_with = "deserialize_positive_duration")]
    pub min_interval: HumanDuration,
    /// The interval of a policy that sets none.
    pub default_interval: HumanDuration,
    /// The minimum time between two wakes of a session.
    pub wake_cooldown: HumanDuration,
    /// The maximum number of wakes in one scheduler cycle.
    #[serde(deserialize_with = "deserialize_unquoted")]
    pub max_wakes_per_cycle: NonZeroU32,
    /// The maximum number of one agent's wakes in 24 hours.
    #[serde(deserialize_with = "deserialize_unquoted")]
    pub max_wakes_per_day: NonZeroU32,
    /// If false, a manual wake opens a session for an agent that has none.
    #[serde(deserialize_with = "deserialize_unquoted")]
    pub active_session_only: bool,
    /// Whether a policy may set its own time windows.
    #[serde(deserialize_with = "deserialize_unquoted")]
    pub allow_active_hours_preferences: bool,
    /// How long wake events are stored.
    pub wake_event_retention: HumanDuration,
    /// The time limit of a `wake_if` command.
    pub wake_if_timeout: HumanDuration,
    /// How long a session may be detached before it is stale.
    pub session_health_stale_after: HumanDuration,
    /// The minimum time between two health hook calls for a session.
    pub session_health_hook_min_interval: HumanDuration,
}

impl HeartbeatSettings {
    /// The maximum value of a size setting, in bytes.
    pub const MAX_SIZE: usize = 1 << 20;
}

impl Default for HeartbeatSettings {
    fn default() -> Self {
        Self {
            enabled: true,
            max_body_bytes: 32 * 1024,
            context_projection_bytes: 16 * 1024,
            min_interval: HumanDuration::from_minutes(5),
            default_interval: HumanDuration::from_minutes(30),
            wake_cooldown: HumanDuration::from_minutes(1),
            max_wakes_per_cycle: const { NonZeroU32::new(25).unwrap() },
            max_wakes_per_day: const { NonZeroU32::new(96).unwrap() },
            active_session_only: true,
            allow_active_hours_preferences: true,
            wake_event_retention: HumanDuration::from_minutes(7 * 24 * 60),
            wake_if_timeout: HumanDuration::from_seconds(30),
            session_health_stale_after: HumanDuration::from_minutes(2),
            session_health_hook_min_interval: HumanDuration::from_minutes(1),
        }
    }
}

/// Accepts a number or a boolean with or without quotes, because the durations in the same table
/// are quoted.
fn deserialize_unquoted<'de, D: Deserializer<'de>, T: DeserializeOwned>(
    input: D,
) -> Result<T, D::Error> {
    let value = Value::deserialize(input)?;
    let parsed = value.as_str().and_then(|text| serde_json::from_str(text).ok());
    T::deserialize(parsed.unwrap_or(value)).map_err(D::Error::custom)
}

fn deserialize_size<'de, D: Deserializer<'de>>(input: D) -> Result<usize, D::Error> {
    match deserialize_unquoted(input)? {
        size @ 1..=HeartbeatSettings::MAX_SIZE => Ok(size),
        _ => Err(D::Error::custom("the size must be from 1 to 1048576 bytes (1 MiB)")),
    }
}

fn deserialize_positive_duration<'de, D: Deserializer<'de>>(
    input: D,
) -> Result<HumanDuration, D::Error> {
    Some(HumanDuration::deserialize(input)?)
        .filter(|interval| !interval.as_duration().is_zero())
        .ok_or_else(|| D::Error::custom("the interval must be longer than zero"))
}
