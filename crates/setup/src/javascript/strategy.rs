//! The choice between installing a project's dependencies and copying the user's.

/// The facts about a project that determine its [`Strategy`].
#[expect(clippy::struct_excessive_bools, reason = "the facts are independent")]
pub struct ProjectState {
    pub has_lockfile: bool,
    /// Whether there is a `package.json`, and the package manager is on `PATH`.
    pub can_install: bool,
    /// Whether the user has installed the project in the source.
    pub is_installed: bool,
    /// Whether the root's dependencies differ from those installed in the source.
    pub has_changed: bool,
    /// Whether an install would have to download everything, for lack of the user's cache.
    pub prefers_copy: bool,
}

/// How a project gets its `node_modules`.
#[derive(Clone, Copy)]
pub enum Strategy {
    Copy,
    CopyThenInstall,
    Install,
    /// Install, but continue if the install fails.
    TryInstall,
}

/// Returns `None` if there is nothing to install or to copy.
pub fn choose_strategy(state: &ProjectState) -> Option<Strategy> {
    let ProjectState { has_lockfile, can_install, is_installed, has_changed, prefers_copy } =
        *state;
    if !is_installed {
        (can_install && (has_lockfile || has_changed)).then_some(Strategy::TryInstall)
    } else if !can_install || (!has_changed && (prefers_copy || !has_lockfile)) {
        Some(Strategy::Copy)
    } else if has_lockfile {
        Some(Strategy::Install)
    } else {
        Some(Strategy::CopyThenInstall)
    }
}
