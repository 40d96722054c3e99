//! Which package manager a project uses, and its install command.

use std::path::Path;

use crate::context::Context;
use crate::files;

/// A package manager, with or without a lockfile.
#[derive(Clone, Copy)]
pub struct PackageManager {
    pub program: &'static str,
    pub lockfile: Option<&'static str>,
    /// An install that neither changes nor creates a lockfile.
    pub script: &'static str,
}

const NPM_CI: &str = "npm ci --prefer-offline --no-audit --no-fund";
/// By default pnpm fails after a complete install if it skipped a dependency's build script.
const PNPM_INSTALL: &str =
    "pnpm install --frozen-lockfile --prefer-offline --config.strict-dep-builds=false";
const BUN_INSTALL: &str = "bun install --frozen-lockfile";

/// In order of precedence. npm is last, because its lockfile is often left over from a migration.
const LOCKED_MANAGERS: [PackageManager; 6] = [
    PackageManager::new("pnpm", Some("pnpm-lock.yaml"), PNPM_INSTALL),
    PackageManager::new(
        "yarn",
        Some("yarn.lock"),
        "yarn install --frozen-lockfile --prefer-offline",
    ),
    PackageManager::new("bun", Some("bun.lock"), BUN_INSTALL),
    PackageManager::new("bun", Some("bun.lockb"), BUN_INSTALL),
    PackageManager::new("npm", Some("npm-shrinkwrap.json"), NPM_CI),
    PackageManager::new("npm", Some("package-lock.json"), NPM_CI),
];

/// Yarn 2 and later.
const MODERN_YARN: PackageManager =
    PackageManager::new("yarn", Some("yarn.lock"), "yarn install --immutable");
const UNLOCKED_NPM: PackageManager = PackageManager::new(
    "npm",
    None,
    "npm install --no-package-lock --prefer-offline --no-audit --no-fund",
);
const UNLOCKED_PNPM: PackageManager = PackageManager::new(
    "pnpm",
    None,
    "pnpm install --no-lockfile --prefer-offline --config.confirm-modules-purge=false",
);

impl PackageManager {
    const fn new(
        program: &'static str,
        lockfile: Option<&'static str>,
        script: &'static str,
    ) -> Self {
        Self { program, lockfile, script }
    }

    /// Returns the package manager of the project in the relative `directory` of the root.
    pub fn detect(context: &Context, directory: &Path) -> Self {
        let absolute = context.root.join(directory);
        let manifest = super::read_manifest(&absolute);
        let declared = manifest["packageManager"].as_str().and_then(|text| text.split('@').next());
        let locked = (LOCKED_MANAGERS.into_iter())
            .filter(|manager| manager.lockfile.is_some_and(|name| absolute.join(name).is_file()))
            .min_by_key(|manager| {
                (declared != Some(manager.program), context.find_program(manager.program).is_none())
            });
        match locked {
            Some(manager) if manager.program == "yarn" && has_modern_yarn_lockfile(&absolute) => {
                MODERN_YARN
            }
            Some(manager) => manager,
            None if context.source.join(directory).join("node_modules/.pnpm").is_dir() => {
                UNLOCKED_PNPM
            }
            None => UNLOCKED_NPM,
        }
    }

    /// Returns the script without its options.
    pub fn get_summary(&self) -> &'static str {
        self.script.split(" --").next().unwrap_or_default()
    }
}

fn has_modern_yarn_lockfile(directory: &Path) -> bool {
    let header = files::read_start(&directory.join("yarn.lock"), 1024).unwrap_or_default();
    String::from_utf8_lossy(&header).contains("__metadata:")
}
