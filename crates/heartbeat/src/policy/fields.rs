//! Parses the values of the front matter.

use std::collections::BTreeMap;

use jiff::tz::TimeZone;
use midwatch_api::HumanDuration;
use midwatch_api::heartbeat::{ClockTime, DiagnosticCode, Window};

use super::yaml::{Node, Value};
use super::{DiagnosticCollector, Location, keys};

/// Bounds the cost of the search for the next allowed time.
const MAX_WINDOWS: usize = 48;

/// The settings in the file, before the config's limits are applied.
#[derive(Debug, Default)]
pub(super) struct Fields {
    pub enabled: Option<bool>,
    pub summary: Option<String>,
    pub min_interval: Option<(HumanDuration, Location)>,
    pub active_hours: Option<(Vec<Window>, Location)>,
    pub quiet_windows: Option<(Vec<Window>, Location)>,
    pub include: Vec<String>,
}

impl Fields {
    /// Parses the front matter in `root`, and adds a diagnostic to `report` for each invalid value.
    pub fn parse(root: &Node, report: &mut DiagnosticCollector) -> Self {
        let top_level = Field { node: root, path: String::new() }.parse_entries("", report);
        let mut section =
            |key| top_level.get(key).map_or_default(|field| field.parse_entries(key, report));
        let (preferences, context) = (section("preferences"), section("context"));
        if let Some(version) = top_level.get("version") {
            version.check_version(report);
        }
        let include = context.get("include").map_or_default(Field::list_items);
        Self {
            enabled: top_level.get("enabled").and_then(|field| field.parse_bool(report)),
            summary: top_level.get("summary").and_then(|field| field.parse_text(report)),
            min_interval: preferences
                .get("min_interval")
                .and_then(|field| field.parse_interval(report)),
            active_hours: preferences.get("active_hours").map(|field| field.parse_windows(report)),
            quiet_windows: preferences
                .get("quiet_windows")
                .map(|field| field.parse_windows(report)),
            include: include.iter().filter_map(|field| field.parse_text(report)).collect(),
        }
    }
}

/// A YAML node and its dotted key path.
struct Field<'a> {
    node: &'a Node,
    path: String,
}

impl Field<'_> {
    fn location(&self) -> Location {
        let (position, field) = (self.node.referenced, Some(self.path.clone()));
        let field = field.filter(|path| !path.is_empty());
        Location { field, ..Location::front_matter(position.line(), position.column()) }
    }

    fn reject_value<T>(
        &self,
        code: DiagnosticCode,
        expected: &str,
        report: &mut DiagnosticCollector,
    ) -> Option<T> {
        let name = self.path.rsplit('.').next().filter(|name| !name.is_empty());
        let name = name.map_or("the front matter".into(), |name| format!("`{name}`"));
        report.reject(code, &self.location(), format!("{name} must be {expected}"))
    }

    /// Returns the values of the keys that are valid in `parent`. A key with a null value is
    /// omitted.
    fn parse_entries(
        &self,
        parent: &str,
        report: &mut DiagnosticCollector,
    ) -> BTreeMap<&'static str, Self> {
        let entries = match &self.node.value {
            Value::Map(entries) => Some(entries),
            Value::Null => None,
            _ => self.reject_value(
                DiagnosticCode::HeartbeatInvalidFieldType,
                "keys with values",
                report,
            ),
        };
        let mut fields = BTreeMap::new();
        for (key, node) in entries.into_iter().flatten() {
            let raw_name = as_scalar(key).unwrap_or_default();
            let name = keys::normalize_key(raw_name);
            let segments = [&*self.path, if keys::is_quotable(&name) { &name } else { "" }];
            let path = segments.join(".").trim_matches('.').to_owned();
            let location = Field { node: key, path: path.clone() }.location();
            let Some(known) = keys::list_child_keys(parent).find(|known| *known == name) else {
                let (code, message) = keys::diagnose_unknown_key(parent, raw_name, &node.value);
                report.push(code, &location, message);
                continue;
            };
            if fields.insert(known, Self { node, path }).is_some() {
                let message = format!("`{known}` is given twice");
                report.push(DiagnosticCode::HeartbeatMalformedFrontmatter, &location, message);
            }
        }
        fields.retain(|_, field| !matches!(field.node.value, Value::Null));
        fields
    }

    /// Returns the items of a list. Any other value is treated as a list of one item.
    fn list_items(&self) -> Vec<Self> {
        let item = |(index, node)| Self { node, path: format!("{}[{index}]", self.path) };
        match &self.node.value {
            Value::List(nodes) => nodes.iter().enumerate().map(item).collect(),
            _ => vec![Self { node: self.node, path: self.path.clone() }],
        }
    }

    fn parse_scalar<T>(
        &self,
        parse: impl FnOnce(&str) -> Option<T>,
        (code, expected): (DiagnosticCode, &str),
        report: &mut DiagnosticCollector,
    ) -> Option<T> {
        match as_scalar(self.node) {
            Some(text) => parse(text.trim()).or_else(|| self.reject_value(code, expected, report)),
            None => self.reject_value(DiagnosticCode::HeartbeatInvalidFieldType, expected, report),
        }
    }

    fn parse_text(&self, report: &mut DiagnosticCollector) -> Option<String> {
        let expected = (DiagnosticCode::HeartbeatInvalidFieldType, "text");
        self.parse_scalar(|text| Some(text.to_owned()), expected, report)
            .filter(|text| !text.is_empty())
    }

    fn check_version(&self, report: &mut DiagnosticCollector) -> Option<()> {
        let expected = (DiagnosticCode::HeartbeatInvalidFieldType, "1");
        self.parse_scalar(|text| matches!(text, "1" | "1.0").then_some(()), expected, report)
    }

    fn parse_bool(&self, report: &mut DiagnosticCollector) -> Option<bool> {
        let parse = |text: &str| match text.to_ascii_lowercase().as_str() {
            "true" | "yes" | "on" => Some(true),
            "false" | "no" | "off" => Some(false),
            _ => None,
        };
        self.parse_scalar(
            parse,
            (DiagnosticCode::HeartbeatInvalidFieldType, "true or false"),
            report,
        )
    }

    fn parse_interval(
        &self,
        report: &mut DiagnosticCollector,
    ) -> Option<(HumanDuration, Location)> {
        // Require a unit: a bare 45, intended as minutes, would be clamped to the minimum interval.
        let parse = |text: &str| {
            let period = HumanDuration::parse_with_unit(text)?;
            (!period.as_duration().is_zero()).then(|| (period, self.location()))
        };
        let expected = "a length of time with its unit, such as 45m or 1h30m";
        self.parse_scalar(parse, (DiagnosticCode::HeartbeatInvalidMinInterval, expected), report)
    }

    fn parse_windows(&self, report: &mut DiagnosticCollector) -> (Vec<Window>, Location) {
        let mut items = self.list_items();
        if items.len() > MAX_WINDOWS {
            let expected = format!("{MAX_WINDOWS} windows at most");
            items = self
                .reject_value(DiagnosticCode::HeartbeatInvalidTimeWindow, &expected, report)
                .unwrap_or_default();
        }
        (items.iter().filter_map(|item| item.parse_window(report)).collect(), self.location())
    }

    fn parse_window(&self, report: &mut DiagnosticCollector) -> Option<Window> {
        use DiagnosticCode::{
            HeartbeatInvalidTimeWindow as BadWindow, HeartbeatInvalidTimezone as BadZone,
        };
        if !matches!(self.node.value, Value::Map(_)) {
            let expected = "a window, such as {timezone: Europe/Oslo, start: 9:00, end: 17:00}";
            return self.reject_value(DiagnosticCode::HeartbeatInvalidFieldType, expected, report);
        }
        let entries = self.parse_entries(keys::WINDOW, report);
        let required_keys = [("timezone", BadZone), ("start", BadWindow), ("end", BadWindow)];
        let [zone, start, end] = required_keys.map(|(key, code)| {
            let missing =
                || report.reject(code, &self.location(), format!("the window has no `{key}`"));
            entries.get(key).or_else(missing)
        });
        let parse_zone =
            |name: &str| TimeZone::get(name).ok().filter(|zone| zone.iana_name().is_some());
        let expected = (BadZone, "an IANA zone, such as Europe/Oslo or UTC");
        let timezone = zone.and_then(|zone| zone.parse_scalar(parse_zone, expected, report));
        let parse_start =
            |text: &str| text.parse().ok().filter(|time| *time < ClockTime::END_OF_DAY);
        let expected = (BadWindow, "a time from 0:00 to 23:59");
        let start = start.and_then(|start| start.parse_scalar(parse_start, expected, report));
        let expected = (BadWindow, "a time from 0:00 to 24:00");
        let end = end.and_then(|end| end.parse_scalar(|text| text.parse().ok(), expected, report));
        if start? == end? {
            let message = "equal bounds could mean never or always; all day is 0:00 to 24:00";
            return report.reject(BadWindow, &self.location(), message);
        }
        Some(Window { timezone: timezone?, start: start?, end: end? })
    }
}

fn as_scalar(node: &Node) -> Option<&str> {
    match &node.value {
        Value::Scalar(text) => Some(text),
        _ => None,
    }
}
