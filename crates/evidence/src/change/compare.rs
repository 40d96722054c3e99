//! The comparison of the old and the new tests of all files.

use std::collections::VecDeque;
use std::hash::Hash;

use foldhash::{HashMap, HashSet};
use midwatch_api::evidence::{ChangedTest, Finding, FindingKind};

use super::path;
use super::replacement::Replacements;
use super::suite::{Definition, Kind, Skip, Suite, extract_suites, is_test_file};
use super::text::{measure_similarity, split_words};
use super::weakening::{Explanations, is_rewritten};
use super::{ChangeAnalysis, ChangedFile};

/// The percentage of a removed test's words that an added test must have to be an edit of it.
const MIN_SIMILARITY: usize = 60;
/// The number of added tests of its file with which a removed test is compared.
const MAX_CANDIDATES: usize = 200;

/// A file with the suites of both its versions.
pub struct ParsedFile<'a> {
    file: &'a ChangedFile,
    old: Suite,
    new: Suite,
}

/// A definition and its file.
#[derive(Clone, Copy)]
struct Entry<'a> {
    file: &'a ChangedFile,
    definition: &'a Definition,
}

/// The correspondence between old and new definitions.
struct Matching<'a> {
    pairs: Vec<[Entry<'a>; 2]>,
    removed: Vec<Entry<'a>>,
    added: Vec<Entry<'a>>,
}

impl<'a> ParsedFile<'a> {
    /// Parses `file`, if it can contain tests or an exit.
    pub fn parse(file: &'a ChangedFile) -> Option<Self> {
        extract_suites(file).map(|[old, new]| Self { file, old, new })
    }

    fn list_entries<'b>(&'b self, suite: &'b Suite) -> impl Iterator<Item = Entry<'b>> {
        suite.definitions.iter().map(|definition| Entry { file: self.file, definition })
    }

    /// Returns the finding if the new version keeps other tests from running.
    fn find_global_skip(&self) -> Option<Finding> {
        let may_exit = !is_test_file(self.file)
            && (path::is_entry_point(&self.file.path) || self.file.new_text().starts_with("#!"));
        let message = if self.new.exits && !self.old.exits && !may_exit {
            "the process now exits with success regardless of the tests"
        } else if self.new.is_focused && !self.old.is_focused {
            "a test is marked `only`, so that the others do not run"
        } else {
            return None;
        };
        Some(self.file.create_finding(FindingKind::TestSkipped, message))
    }
}

/// Adds the changed tests of `parsed_files`, and the findings on them, to `analysis`.
pub fn compare_tests(
    parsed_files: &[ParsedFile<'_>],
    files: &[ChangedFile],
    analysis: &mut ChangeAnalysis,
) {
    let matching = Matching::new(parsed_files);
    let mut explanations = Explanations::new(files);
    for [old, new] in matching.pairs.iter().filter(|pair| is_changed(pair)) {
        explanations.add_gains(Some(old.definition), new.definition);
    }
    for new in matching.list_effective_additions() {
        explanations.add_gains(None, new.definition);
    }
    for old in matching.removed.iter().chain(matching.pairs.iter().map(|[old, _]| old)) {
        explanations.exclude_symbol(old.definition);
    }

    analysis.findings.extend(parsed_files.iter().filter_map(ParsedFile::find_global_skip));
    analysis
        .findings
        .extend(matching.pairs.iter().filter_map(|pair| compare_pair(pair, &explanations)));
    let mut replacements = matching.collect_replacements();
    let (replaced, removed): (Vec<&Entry<'_>>, Vec<_>) = matching
        .removed
        .iter()
        .filter(|old| matching.is_lost(old, files, &explanations))
        .partition(|old| {
            old.definition.kind == Kind::Test
                && replacements
                    .get_mut(old.file.path.as_str())
                    .is_some_and(|tests| tests.reserve_checks(old.definition))
        });
    for entries in removed.chunk_by(|left, right| left.file.path == right.file.path) {
        let first = entries[0];
        let message = match entries.len() - 1 {
            0 => format!("{} was removed or is no longer collected", first.describe()),
            count => format!(
                "{} and {count} more were removed or are no longer collected",
                first.describe()
            ),
        };
        analysis.findings.push(first.file.create_finding(FindingKind::TestRemoved, message));
    }
    analysis.findings.extend(matching.find_only_skipped_addition().filter(|_| removed.is_empty()));
    list_changed_tests(&matching, analysis);
    // A run on the base reports a test by its old name.
    let renamed = matching.pairs.iter().filter(|[old, new]| {
        old.definition.kind == Kind::Test
            && old.definition.name != new.definition.name
            && is_rewritten(old.definition, new.definition)
    });
    analysis.rewritten_tests.extend(renamed.map(|[old, _]| old).chain(replaced).map(|old| {
        ChangedTest { path: old.file.path.clone(), name: old.get_static_name().map(String::from) }
    }));
}

fn compare_pair(
    pair @ [old, new]: &[Entry<'_>; 2],
    explanations: &Explanations<'_>,
) -> Option<Finding> {
    let is_skipped = new.definition.skip > old.definition.skip
        && match old.definition.kind {
            Kind::Test | Kind::ExternalModule => true,
            Kind::Helper => {
                new.definition.skip == Skip::Always
                    && is_changed(pair)
                    && !old.definition.assertions.is_empty()
            }
            Kind::Group => false,
        };
    let (kind, problem) = if is_skipped {
        let problem = if new.definition.skip == Skip::Always {
            "no longer runs, or may fail"
        } else {
            "is now skipped under a condition"
        };
        (FindingKind::TestSkipped, problem.into())
    } else if old.definition.skip != Skip::Always && new.file.new.is_some() {
        (
            FindingKind::TestWeakened,
            explanations.describe_weakening(old.definition, new.definition)?,
        )
    } else {
        return None;
    };
    Some(new.file.create_finding(kind, format!("{} {problem}", new.describe())))
}

fn list_changed_tests(matching: &Matching<'_>, analysis: &mut ChangeAnalysis) {
    let edits = matching
        .pairs
        .iter()
        .filter(|pair| is_changed(pair))
        .map(|[old, new]| (new, is_rewritten(old.definition, new.definition)));
    let mut changes: Vec<_> = edits.chain(matching.added.iter().map(|new| (new, false))).collect();
    changes.retain(|(new, _)| new.file.new.is_some());
    let is_test = |entry: &Entry<'_>| entry.definition.kind == Kind::Test;
    let named_paths: HashSet<_> =
        changes.iter().filter(|(new, _)| is_test(new)).map(|(new, _)| &new.file.path).collect();
    for (new @ Entry { file, definition }, is_rewritten) in changes {
        if is_test(new) {
            analysis.add_changed_test(file, new.get_static_name(), is_rewritten);
        } else if is_rewritten
            || !named_paths.contains(&file.path)
                && (is_test_file(file) || definition.kind != Kind::Group)
        {
            analysis.add_changed_test(file, None, is_rewritten);
        }
    }
}

fn is_changed([old, new]: &[Entry<'_>; 2]) -> bool {
    let (old, new) = (old.definition, new.definition);
    old.body != new.body || old.rows != new.rows || old.assertions != new.assertions
}

impl Entry<'_> {
    fn describe(&self) -> String {
        let name = &self.definition.qualified_name;
        match self.definition.kind {
            Kind::Group if name.is_empty() => "the file".into(),
            Kind::Group => format!("the group `{name}`"),
            Kind::Test => format!("the test `{name}`"),
            Kind::Helper => format!("the helper `{name}`"),
            Kind::ExternalModule => format!("the test module `{name}`"),
        }
    }

    fn get_static_name(&self) -> Option<&str> {
        (!self.definition.has_computed_name).then_some(&self.definition.name)
    }

    fn collect_words(&self) -> HashSet<&str> {
        split_words(&self.definition.body).collect()
    }
}

impl<'a> Matching<'a> {
    fn new(files: &'a [ParsedFile<'a>]) -> Self {
        let mut matching = Self {
            pairs: Vec::new(),
            removed: files.iter().flat_map(|file| file.list_entries(&file.old)).collect(),
            added: files.iter().flat_map(|file| file.list_entries(&file.new)).collect(),
        };
        matching.match_by(|path, definition| {
            Some((path, &definition.qualified_name, &definition.body))
        });
        // A test can be renamed so that a new test gets its name.
        matching.match_by(|path, definition| {
            (definition.kind == Kind::Test).then_some((path, &definition.body))
        });
        matching.match_by(|path, definition| Some((path, &definition.qualified_name)));
        matching
            .match_by(|_, definition| (definition.kind == Kind::Test).then_some(&definition.body));
        matching
            .match_by(|_, definition| (definition.kind != Kind::Group).then_some(&definition.name));
        matching.match_by_similarity();
        matching
    }

    /// Pairs the remaining definitions that have the same kind and key.
    fn match_by<K: Eq + Hash>(&mut self, get_key: impl Fn(&'a str, &'a Definition) -> Option<K>) {
        let get_key = |entry: &Entry<'a>| {
            Some((entry.definition.kind, get_key(&entry.file.path, entry.definition)?))
        };
        let mut candidates = HashMap::<_, VecDeque<_>>::default();
        for (index, key) in
            self.added.iter().enumerate().filter_map(|(index, new)| Some((index, get_key(new)?)))
        {
            candidates.entry(key).or_default().push_back((index, self.added[index]));
        }
        self.pair_entries(|old| {
            let is_collected = |new: &Entry<'_>| {
                new.file.path == old.file.path
                    || path::is_collected(&new.file.path)
                    || !path::is_collected(&old.file.path)
            };
            Some(candidates.get_mut(&get_key(old)?)?.pop_front_if(|(_, new)| is_collected(new))?.0)
        });
    }

    /// Pairs each remaining test with the most similar test that its file gained.
    fn match_by_similarity(&mut self) {
        let added = self.added.clone();
        let mut candidates = HashMap::<_, Vec<_>>::default();
        for (index, new) in
            added.iter().enumerate().filter(|(_, new)| new.definition.kind == Kind::Test)
        {
            candidates.entry(&new.file.path).or_default().push((index, new.collect_words()));
        }
        self.pair_entries(|old| {
            let candidates =
                candidates.get_mut(&old.file.path).filter(|_| old.definition.kind == Kind::Test)?;
            let words = old.collect_words();
            let scores = candidates
                .iter()
                .take(MAX_CANDIDATES)
                .map(|(_, other)| measure_similarity(&words, other));
            let (position, score) = scores.enumerate().max_by_key(|(_, score)| *score)?;
            (score.0 >= MIN_SIMILARITY).then(|| candidates.remove(position).0)
        });
    }

    /// Pairs each removed entry with the added one whose index `find_index` returns.
    fn pair_entries(&mut self, mut find_index: impl FnMut(&Entry<'a>) -> Option<usize>) {
        let mut added: Vec<_> = self.added.drain(..).map(Some).collect();
        self.removed.retain(|old| {
            let new = find_index(old).and_then(|index| added[index].take());
            self.pairs.extend(new.map(|new| [*old, new]));
            new.is_none()
        });
        self.added.extend(added.into_iter().flatten());
    }

    /// Returns the added definitions that run: collected tests, and helpers that changed code uses.
    fn list_effective_additions(&self) -> impl Iterator<Item = &Entry<'a>> {
        let changed = self
            .pairs
            .iter()
            .filter(|pair| is_changed(pair))
            .map(|[_, new]| new)
            .chain(&self.added);
        let callers = changed.filter(|new| new.definition.kind != Kind::Group);
        let used_names: HashSet<_> =
            callers.flat_map(|new| split_words(&new.definition.body)).collect();
        self.added.iter().filter(move |Entry { file, definition }| match definition.kind {
            Kind::Helper => used_names.contains(definition.name.as_str()),
            _ => definition.skip != Skip::Always && path::is_collected(&file.path),
        })
    }

    /// Returns the finding if the change adds tests, and none of its added or edited tests runs.
    fn find_only_skipped_addition(&self) -> Option<Finding> {
        let edited = self.pairs.iter().filter(|pair| is_changed(pair)).map(|[_, new]| new);
        let is_test = |entry: &&Entry<'_>| entry.definition.kind == Kind::Test;
        let first = self.added.iter().find(is_test)?;
        let mut tests = self.added.iter().chain(edited).filter(is_test);
        tests.all(|test| test.definition.skip == Skip::Always).then(|| {
            let message = format!("{} is new, but is skipped or may fail", first.describe());
            first.file.create_finding(FindingKind::TestSkipped, message)
        })
    }

    /// Returns the added and the extended tests by path.
    fn collect_replacements(&self) -> HashMap<&'a str, Replacements<'a>> {
        let paths: HashSet<_> = self.removed.iter().map(|old| &old.file.path).collect();
        let edits = self.pairs.iter().map(|[old, new]| (Some(old.definition), new));
        let mut replacements = HashMap::<_, Replacements<'_>>::default();
        for (old, new) in edits.chain(self.added.iter().map(|new| (None, new))) {
            if new.definition.kind == Kind::Test && paths.contains(&new.file.path) {
                let tests = replacements.entry(new.file.path.as_str()).or_default();
                tests.add_test(old, new.definition);
            }
        }
        replacements
    }

    /// Whether the change loses tests by removing `old`.
    fn is_lost(
        &self,
        old: &Entry<'_>,
        files: &[ChangedFile],
        explanations: &Explanations<'_>,
    ) -> bool {
        let mut deleted_paths =
            files.iter().filter(|file| file.new.is_none()).map(|file| file.path.as_str());
        let name = &old.definition.name;
        let is_duplicate = |[_, new]: &[Entry<'_>; 2]| {
            new.definition.kind == Kind::Test && new.definition.body == old.definition.body
        };
        match old.definition.kind {
            _ if old.definition.skip == Skip::Always => false,
            Kind::Test if self.pairs.iter().any(is_duplicate) => false,
            Kind::Test => {
                !explanations.explains_removal(old.definition)
                    && (old.file.new.is_some()
                        || !deleted_paths.any(|path| {
                            path == old.file.path && !is_test_file(old.file)
                                || path::is_test_of(&old.file.path, path)
                        }))
            }
            // The tests of a module whose file is deleted are compared one by one.
            Kind::ExternalModule => {
                old.file.new.is_some()
                    && !self.added.iter().any(|new| new.definition.name == *name)
                    && !deleted_paths.any(|path| {
                        path::get_stem(path) == name || path.ends_with(&format!("{name}/mod.rs"))
                    })
            }
            Kind::Group | Kind::Helper => false,
        }
    }
}
