//! The parts of `pyproject.toml` that determine what is installed.

use std::collections::BTreeSet;
use std::path::Path;

use serde_json::Value;

use crate::files;

/// JSON pointers to the settings that take effect only when the project is installed.
const BUILD_SETTINGS: [&str; 12] = [
    "/build-system",
    "/project/entry-points",
    "/project/gui-scripts",
    "/project/name",
    "/project/scripts",
    "/project/version",
    "/tool/flit",
    "/tool/hatch/build",
    "/tool/maturin",
    "/tool/pdm/build",
    "/tool/poetry",
    "/tool/setuptools",
];

/// A table of named, optional lists of requirements.
#[derive(Clone, Copy)]
pub enum OptionalTable {
    Extras,
    Groups,
}

/// A `pyproject.toml`, which is empty if the file is missing or invalid.
pub struct Manifest(Value);

impl Manifest {
    /// Reads the `pyproject.toml` in `directory`.
    pub fn read(directory: &Path) -> Self {
        Self(files::read_toml(&directory.join("pyproject.toml")))
    }

    /// Returns the project's normalized name.
    pub fn get_name(&self) -> Option<String> {
        self.0["project"]["name"].as_str().map(parse_package_name)
    }

    /// Whether some extras or groups exclude each other.
    pub fn has_conflicts(&self) -> bool {
        !self.0["tool"]["uv"]["conflicts"].is_null()
    }

    /// Returns whether every setting in `BUILD_SETTINGS` has the same value in `other`.
    pub fn has_same_build_settings(&self, other: &Self) -> bool {
        BUILD_SETTINGS.iter().all(|pointer| self.0.pointer(pointer) == other.0.pointer(pointer))
    }

    /// Removes each requirement of the project and its extras whose name fails `is_retained`.
    pub fn retain_requirements(&mut self, is_retained: impl Fn(&str) -> bool) {
        let retain = |list: &mut Value| {
            *list =
                list_strings(list).filter(|text| is_retained(&parse_package_name(text))).collect();
        };
        if let Some(dependencies) = self.0.pointer_mut("/project/dependencies") {
            retain(dependencies);
        }
        if let Some(Value::Object(extras)) = self.0.pointer_mut("/project/optional-dependencies") {
            extras.values_mut().for_each(retain);
        }
    }

    /// Returns the lists in `table` that the user has installed, judging by the `installed` names
    /// and by what the list requires in their `original` manifest.
    pub fn list_selected(
        &self,
        table: OptionalTable,
        original: &Self,
        installed: &BTreeSet<String>,
    ) -> Vec<&str> {
        let is_selected = |name: &&str| {
            // A requirement with a marker may not apply to this platform.
            let requirements = list_strings(&original.get_table(table)[name]);
            let (conditional, required): (Vec<_>, Vec<_>) =
                requirements.partition(|text| text.contains(';'));
            let is_installed = |text: &&str| installed.contains(&parse_package_name(text));
            required.iter().all(is_installed)
                && required.iter().chain(&conditional).any(is_installed)
        };
        let names = self.get_table(table).as_object().into_iter().flat_map(|lists| lists.keys());
        names.map(String::as_str).filter(is_selected).collect()
    }

    /// Returns the requirements that `original` lacks, of the project and of its selected lists.
    pub fn list_added_requirements(
        &self,
        original: &Self,
        installed: &BTreeSet<String>,
    ) -> BTreeSet<&str> {
        let mut lists =
            vec![(&self.0["project"]["dependencies"], &original.0["project"]["dependencies"])];
        for table in [OptionalTable::Extras, OptionalTable::Groups] {
            let names = self.list_selected(table, original, installed).into_iter();
            lists.extend(
                names.map(|name| (&self.get_table(table)[name], &original.get_table(table)[name])),
            );
        }
        let own_name = self.get_name();
        (lists.into_iter())
            .flat_map(|(list, known)| {
                list_strings(list).filter(|text| list_strings(known).all(|old| old != *text))
            })
            .filter(|text| Some(parse_package_name(text)) != own_name && !text.contains('\0'))
            .collect()
    }

    fn get_table(&self, table: OptionalTable) -> &Value {
        match table {
            OptionalTable::Extras => &self.0["project"]["optional-dependencies"],
            OptionalTable::Groups => &self.0["dependency-groups"],
        }
    }
}

fn list_strings(array: &Value) -> impl Iterator<Item = &str> {
    array.as_array().into_iter().flatten().filter_map(Value::as_str)
}

/// Returns the normalized name of the package that `requirement` starts with.
pub fn parse_package_name(requirement: &str) -> String {
    let is_name_character = |next: &char| next.is_ascii_alphanumeric() || "-_.".contains(*next);
    let name: String = requirement.trim_start().chars().take_while(is_name_character).collect();
    name.to_ascii_lowercase().replace(['_', '.'], "-")
}
