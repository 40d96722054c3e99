//! The config's `retention`.

use midwatch_api::HumanDuration;
use schemars::JsonSchema;
use serde::Deserialize;

/// How long work is kept once it has ended: a length of time such as `30d`, or `forever`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
pub struct Retention(Option<HumanDuration>);

impl Retention {
    /// The retention period if the config sets none: 30 days.
    pub const DEFAULT_PERIOD: HumanDuration = HumanDuration::from_minutes(30 * 24 * 60);

    /// Returns the retention period, or `None` for `forever`.
    pub fn period(self) -> Option<HumanDuration> {
        self.0
    }
}

impl Default for Retention {
    fn default() -> Self {
        Self(Some(Self::DEFAULT_PERIOD))
    }
}

impl TryFrom<String> for Retention {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let trimmed = text.trim();
        if trimmed.eq_ignore_ascii_case("forever") {
            return Ok(Self(None));
        }
        // Reject ambiguous values: `30` probably means days, and `0s` may be intended as no limit.
        let period = HumanDuration::parse_with_unit(trimmed);
        period
            .filter(|period| !period.as_duration().is_zero())
            .map(|period| Self(Some(period)))
            .ok_or_else(|| {
                format!("`{text}` is neither a length of time, such as 30d, nor `forever`")
            })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rejects_ambiguous_periods() {
        let parse = |text: &str| Retention::try_from(text.to_owned()).map(Retention::period).ok();
        assert_eq!(parse("30 days"), Some(Retention::default().period()));
        assert_eq!(parse(" Forever"), Some(None));
        assert_eq!(["30", "0", "0s", "never", "1 month", ""].map(parse), [None; 6]);
    }
}
