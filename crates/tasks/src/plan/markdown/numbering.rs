//! Plans whose items are numbered in the order of their execution, as spec-kit and Kiro write them.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::iter::successors;
use std::sync::LazyLock;

use regex_lite::Regex;
use serde::Deserialize;

use super::join_paragraphs;
use super::outline::{LineKind, Outline};
use super::references::Aliases;
use super::setting::Field;
use crate::plan::{Diagnostics, PlanItem};

/// How a plan's items are numbered.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Dialect {
    /// `T001`, followed by `[P]` if the item can run in parallel with its neighbors.
    SpecKit,
    /// `1.`, with the subitems `1.1` and `1.2`.
    Kiro,
}

/// An item's position in the order of execution. Items of one stage run in parallel.
type Stage = (usize, usize);

/// Bounds the walk from an item to the groups that contain it.
const MAX_GROUP_DEPTH: usize = 8;

impl Dialect {
    /// Returns the dialect in which most top-level entries, or at least three entries, are numbered.
    pub fn detect(outline: &Outline<'_>) -> Option<Self> {
        let top_level_count = outline.entries.iter().filter(|entry| entry.parent.is_none()).count();
        [Self::SpecKit, Self::Kiro].into_iter().find(|dialect| {
            let count =
                outline.entries.iter().filter_map(|entry| dialect.parse_label(entry.title)).count();
            count >= 3 || count * 2 > top_level_count
        })
    }

    /// Returns the number at the start of `title`.
    pub fn parse_label(self, title: &str) -> Option<&str> {
        static PATTERNS: LazyLock<[Regex; 2]> = LazyLock::new(|| {
            [
                r"^[*_`\[]*(T\d{3,}(?:[a-z]|[.-]\d+)?)(?:[*_`\]:.\s]|$)",
                r"^[*_]*(?:(\d+(?:\.\d+)+[a-z]?)\.?|(\d+[a-z]?)\.)[*_:]*(?:\s|$)",
            ]
            .map(|pattern| Regex::new(pattern).expect("the pattern is valid"))
        });
        let captures = PATTERNS[self as usize].captures(title)?;
        captures.get(1).or(captures.get(2)).map(|label| label.as_str())
    }

    /// Names, groups and orders `items`, which correspond to the entries of `outline`. Returns the
    /// tasks that each number stands for.
    pub fn arrange_items(
        self,
        outline: &Outline<'_>,
        items: &mut [PlanItem],
        diagnostics: &mut Diagnostics,
    ) -> Aliases {
        let plan = NumberedPlan::new(self, outline);
        let groups = plan.find_groups(items);
        plan.apply_groups(items, &groups);
        let aliases = plan.assign_ids(items, &groups, diagnostics);
        let stages = match self {
            Self::SpecKit => plan.list_spec_kit_stages(),
            Self::Kiro => plan.list_kiro_stages(),
        };
        plan.chain_stages(items, &stages);
        for (item, label) in items.iter_mut().zip(&plan.labels) {
            item.may_change_nothing = label.is_some_and(|label| is_inspection(&item.title, label));
        }
        aliases
    }
}

/// Each vector has one element for each entry of `outline`.
struct NumberedPlan<'a> {
    outline: &'a Outline<'a>,
    labels: Vec<Option<&'a str>>,
    /// The entry that contains this one, by its number or else by indentation.
    parents: Vec<Option<usize>>,
}

impl<'a> NumberedPlan<'a> {
    fn new(dialect: Dialect, outline: &'a Outline<'a>) -> Self {
        let labels: Vec<_> =
            outline.entries.iter().map(|entry| dialect.parse_label(entry.title)).collect();
        let (mut indexes, mut parents) = (HashMap::new(), Vec::new());
        for (index, (entry, label)) in outline.entries.iter().zip(&labels).enumerate() {
            let by_number = label.and_then(|label| indexes.get(label.rsplit_once('.')?.0)).copied();
            parents.push(by_number.or(entry.parent));
            indexes.extend(label.map(|label| (label, index)));
        }
        Self { outline, labels, parents }
    }

    /// Returns the entries that contain the entry `index`, innermost first.
    fn list_ancestors(&self, index: usize) -> impl Iterator<Item = usize> {
        successors(self.parents[index], |&parent| self.parents[parent]).take(MAX_GROUP_DEPTH)
    }

    /// Returns the entries that only group their subitems. An entry that cites requirements of its
    /// own, or has only optional subitems, is work that precedes them.
    fn find_groups(&self, items: &[PlanItem]) -> HashSet<usize> {
        let cites_requirements = |item: &PlanItem| {
            item.description
                .lines()
                .filter_map(Field::parse)
                .any(|field| field.name == "Requirements")
        };
        let required =
            self.outline.entries.iter().zip(&self.parents).filter(|(entry, _)| !entry.is_optional);
        let mut groups: HashSet<_> = required.filter_map(|(_, parent)| *parent).collect();
        groups.retain(|&index| !cites_requirements(&items[index]));
        groups
    }

    /// Passes the text and the settings of each of `groups` on to its subitems.
    fn apply_groups(&self, items: &mut [PlanItem], groups: &HashSet<usize>) {
        for &index in groups {
            items[index].is_skipped = true;
        }
        for index in 0..items.len() {
            let (earlier, rest) = items.split_at_mut(index);
            let item = &mut rest[0];
            for ancestor in self.list_ancestors(index).filter(|_| !groups.contains(&index)) {
                let parent = &earlier[ancestor];
                let mut text = format!("This is part of: {}", parent.title);
                if groups.contains(&ancestor) {
                    text = join_paragraphs([&*text, &parent.description]);
                    item.verify = item.verify.take().or(parent.verify.clone());
                    item.agent = item.agent.take().or(parent.agent.clone());
                    item.priority = item.priority.or(parent.priority);
                    item.after.extend_from_slice(&parent.after);
                }
                item.description = join_paragraphs([&*item.description, &text]);
            }
        }
    }

    /// Returns each entry's number, with a suffix if an earlier entry has the same number.
    fn list_default_ids(&self) -> Vec<Option<String>> {
        let mut counts = HashMap::new();
        let mut make_unique =
            |label: &'a str| match counts.entry(label).and_modify(|count| *count += 1).or_insert(1)
            {
                1 => label.to_owned(),
                count => format!("{label}-{count}"),
            };
        self.labels.iter().map(|label| label.map(&mut make_unique)).collect()
    }

    /// Gives each task without an `id:` its number as its id.
    fn assign_ids(
        &self,
        items: &mut [PlanItem],
        groups: &HashSet<usize>,
        diagnostics: &mut Diagnostics,
    ) -> Aliases {
        let entries = &self.outline.entries;
        let numbered = entries.iter().zip(&self.labels).filter(|(_, label)| label.is_some());
        let numbered_sections: HashSet<_> = numbered.map(|(entry, _)| entry.section).collect();
        let (mut aliases, mut other_sections) = (Aliases::new(), HashSet::new());
        let default_ids = self.list_default_ids();
        for (index, default_id) in default_ids.iter().enumerate() {
            let item = &mut items[index];
            if !item.is_skipped {
                item.id = item.id.take().or_else(|| default_id.clone());
            }
            if !item.is_skipped && item.id.is_none() {
                let section = entries[index].section;
                item.is_skipped = true;
                if numbered_sections.contains(&section) {
                    diagnostics.add_error(
                        item.line,
                        "give this item a number like the others, or an `id:`",
                    );
                } else if other_sections.insert(section) {
                    let message = "the items of this section have no numbers, and are left out";
                    diagnostics.add_warning(item.line, message);
                }
            }
            let id = item.id.clone().filter(|_| !item.is_skipped);
            let owners = self.list_ancestors(index).filter(|ancestor| groups.contains(ancestor));
            for owner in owners.chain([index]) {
                let names =
                    HashSet::from([default_ids[owner].as_deref(), items[owner].id.as_deref()]);
                for name in names.into_iter().flatten() {
                    aliases.entry(name.to_owned()).or_default().extend(id.clone());
                }
            }
        }
        aliases
    }

    /// Adjacent items of a section share a stage if they are marked `[P]` and name different files.
    fn list_spec_kit_stages(&self) -> Vec<Stage> {
        let (mut stage, mut parallel_section, mut files) = (0, None, HashSet::new());
        let mut stages = Vec::new();
        for entry in &self.outline.entries {
            let section = entry.title.contains("[P]").then_some(entry.section);
            if section.is_none()
                || section != parallel_section
                || list_file_paths(entry.title).any(|path| files.contains(path))
            {
                stage += 1;
                files.clear();
            }
            parallel_section = section;
            files.extend(list_file_paths(entry.title));
            stages.push((stage, 0));
        }
        stages
    }

    /// An item's stage is its wave in the plan's dependency graph. An item that is in no wave runs
    /// alone, after all items above it.
    fn list_kiro_stages(&self) -> Vec<Stage> {
        let (waves, mut last_wave) = (parse_waves(self.outline), 0);
        let find_stage = |index: usize| {
            let mut candidates = [index].into_iter().chain(self.list_ancestors(index));
            match candidates.find_map(|index| Some((index, *waves.get(self.labels[index]?)?))) {
                Some((listed, wave)) => {
                    last_wave = last_wave.max(wave);
                    // The subitems of a listed group run in their order.
                    (wave, index - listed)
                }
                None => (last_wave, index + 1),
            }
        };
        (0..self.labels.len()).map(find_stage).collect()
    }

    /// Makes each task depend on the tasks of the previous stage. Nothing waits for an optional task.
    fn chain_stages(&self, items: &mut [PlanItem], stages: &[Stage]) {
        let mut members = BTreeMap::<_, Vec<_>>::new();
        for (index, stage) in
            stages.iter().enumerate().filter(|&(index, _)| !items[index].is_skipped)
        {
            members.entry(stage).or_default().push(index);
        }
        let mut previous = Vec::<String>::new();
        for stage in members.into_values() {
            let mut required = Vec::new();
            for index in stage {
                let item = &mut items[index];
                // One more than the limit suffices for the error.
                let dependencies = previous.iter().take(midwatch_api::limits::DEPENDENCIES.max + 1);
                item.after.extend(dependencies.map(|id| (id.clone(), item.line)));
                required
                    .extend(item.id.clone().filter(|_| !self.outline.entries[index].is_optional));
            }
            if !required.is_empty() {
                previous = required;
            }
        }
    }
}

/// Returns the wave, from 1, of each number in the JSON block that Kiro calls the dependency graph.
fn parse_waves(outline: &Outline<'_>) -> HashMap<String, usize> {
    #[derive(Deserialize)]
    struct Graph {
        waves: Vec<Wave>,
    }
    #[derive(Deserialize)]
    struct Wave {
        tasks: Vec<String>,
    }
    let blocks = outline
        .sections
        .iter()
        .flat_map(|section| section.prose.split(|line| line.kind != LineKind::Code));
    let graph = blocks.into_iter().find_map(|block| {
        let [_, content @ .., _] = block else { return None };
        serde_json::from_str::<Graph>(&content.iter().map(|line| line.text).collect::<String>())
            .ok()
    });
    let waves = graph.into_iter().flat_map(|graph| graph.waves).zip(1..);
    waves
        .flat_map(|(wave, number)| wave.tasks.into_iter().map(move |label| (label, number)))
        .collect()
}

fn list_file_paths(title: &str) -> impl Iterator<Item = &str> {
    let words =
        title.split(|character: char| character.is_whitespace() || "`,;()".contains(character));
    words
        .map(|word| word.trim_end_matches(['.', ':']))
        .filter(|word| word.rsplit_once('/').is_some_and(|(_, name)| name.contains('.')))
}

/// Whether the item `title` only inspects earlier work, as Kiro's checkpoints do.
fn is_inspection(title: &str, label: &str) -> bool {
    const FIRST_WORDS: [&str; 8] =
        ["checkpoint", "final", "verify", "validate", "confirm", "ensure", "review", "run"];
    let words = title.split_once(label).map_or(title, |(_, rest)| rest).split_whitespace();
    let mut words = words
        .filter(|word| !word.starts_with('['))
        .map(|word| word.trim_matches(|character: char| !character.is_alphabetic()));
    words
        .find(|word| !word.is_empty())
        .is_some_and(|word| FIRST_WORDS.contains(&&*word.to_lowercase()))
}
