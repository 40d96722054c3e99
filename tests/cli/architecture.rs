//! The code has the structure that ARCHITECTURE.md describes.

use std::fs;
use std::path::Path;

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

fn read_file(path: impl AsRef<Path>) -> String {
    fs::read_to_string(Path::new(ROOT).join(path)).unwrap()
}

/// Returns the names of the workspace crates in the `[dependencies]` of `manifest`.
fn list_dependencies(manifest: &str) -> impl Iterator<Item = &str> {
    let lines = manifest.split("[dev-dependencies]").next().unwrap().lines();
    lines.filter_map(|line| line.strip_prefix("midwatch-")?.split(['.', ' ']).next())
}

/// The table is a total order, so this also rules out a cycle between two features.
#[test]
fn crate_depends_only_on_those_above_it_in_the_table() {
    let page = read_file("ARCHITECTURE.md");
    let section = page.split("\n## ").find(|section| section.starts_with("Crates")).unwrap();
    let table: Vec<_> =
        section.lines().filter_map(|row| row.strip_prefix("| `")?.split('`').next()).collect();

    let crates: Vec<_> = ["crates", "dev"]
        .iter()
        .flat_map(|parent| fs::read_dir(Path::new(ROOT).join(parent)).unwrap().map(Result::unwrap))
        .collect();
    for entry in &crates {
        let name = entry.file_name().into_string().unwrap();
        let index = table.iter().position(|row| *row == name);
        let allowed = &table[..index.unwrap_or_else(|| panic!("the table lacks `{name}`"))];
        for dependency in list_dependencies(&read_file(entry.path().join("Cargo.toml"))) {
            assert!(allowed.contains(&dependency), "`{dependency}` is not above `{name}`");
        }
    }
    assert_eq!(table.len(), crates.len(), "the table names a crate that does not exist");
}

#[test]
fn paths_in_the_contributor_pages_exist() {
    for name in ["ARCHITECTURE.md", "CONTRIBUTING.md"] {
        let page = read_file(name);
        let is_path = |text: &&str| {
            ["crates/", "dev/", "src/", "tests/"].iter().any(|prefix| text.starts_with(prefix))
        };
        let paths = page.split('`').filter_map(|text| text.split(' ').next()).filter(is_path);
        let missing: Vec<_> = paths.filter(|path| !Path::new(ROOT).join(path).exists()).collect();
        assert!(missing.is_empty(), "{name} names {missing:?}");
    }
}
