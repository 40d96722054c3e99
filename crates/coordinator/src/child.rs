//! Validates a session's request for a child. A child's rights never exceed its parent's.

use jiff::Timestamp;
use midwatch_api::lineage::{COORDINATOR_ROLE, Lineage, SpawnBudget};
use midwatch_api::permission::Permissions;
use midwatch_api::{Code, HumanDuration, Result, SessionId};
use midwatch_session::policy::CommandPolicy;

const DEFAULT_ROLE: &str = "worker";
const MAX_ROLE_LENGTH: usize = 40;

/// The parameters of a requested child session.
#[derive(Debug, Clone)]
pub struct ChildRequest {
    /// The child's role. Defaults to `worker`.
    pub role: Option<String>,
    /// The child's lifetime, which must be positive and within the parent's budget.
    pub ttl: HumanDuration,
    /// The child's tools, which must be a subset of the parent's.
    pub tools: Vec<String>,
}

/// The numbers of live children, counting both sessions and unfinished tasks.
#[derive(Debug, Clone, Copy)]
pub struct ChildCounts {
    /// The number of the parent's live children.
    pub children: u32,
    /// The number of live children in the whole workspace, plus its coordinator.
    pub sessions: u32,
}

/// Returns the lineage of the child in `request`. Fails if the role is invalid, or if the request
/// exceeds the depth, ttl or tools of `parent`.
pub fn derive_child_lineage(
    parent: (SessionId, &Lineage),
    request: ChildRequest,
    now: Timestamp,
) -> Result<Lineage> {
    let (parent, Lineage { tools, budget, .. }) = parent;
    let depth = get_child_depth(*budget)?;
    let role = validate_role(request.role.as_deref())?;
    if request.ttl.as_duration().is_zero() {
        return Err(Code::Usage.with_message("a child's ttl must be more than 0s"));
    } else if request.ttl > budget.ttl {
        let message = format!("a child may live {} at most, not {}", budget.ttl, request.ttl);
        return Err(Code::SpawnBudgetSpent.with_message(message));
    } else if let Some(tool) = request.tools.iter().find(|tool| !tools.contains(tool)) {
        let message =
            format!("cannot grant the tool `{tool}` to a child: this session does not have it");
        return Err(Code::WiderPermissions.with_message(message));
    }
    Ok(Lineage {
        role,
        parent: Some(parent),
        expires_at: Some(request.ttl.add_to(now)),
        tools: request.tools,
        budget: SpawnBudget { depth, ..*budget },
    })
}

/// Returns the depth budget of a child. Fails with `SpawnTooDeep` if `budget` allows no children.
pub fn get_child_depth(budget: SpawnBudget) -> Result<u32> {
    budget.depth.checked_sub(1).ok_or_else(|| {
        let error = Code::SpawnTooDeep.with_message("a child may have no children of its own");
        error.hint("Do the work yourself, or send your parent a `request`.")
    })
}

fn validate_role(requested: Option<&str>) -> Result<String> {
    let role = requested.map(str::trim).filter(|role| !role.is_empty()).unwrap_or(DEFAULT_ROLE);
    let letters =
        role.chars().filter(|character| character.is_alphanumeric()).flat_map(char::to_lowercase);
    if letters.eq(COORDINATOR_ROLE.chars()) {
        Err(Code::ReservedRole.with_message("a child cannot be a coordinator"))
    } else if role.chars().count() > MAX_ROLE_LENGTH || role.contains(char::is_control) {
        Err(Code::Usage
            .with_message(format!("a role is one line of up to {MAX_ROLE_LENGTH} characters")))
    } else {
        Ok(role.to_owned())
    }
}

impl ChildCounts {
    /// Fails unless `budget` allows `additional` more children.
    pub fn check_capacity(self, budget: SpawnBudget, additional: u32) -> Result<()> {
        let message = if self.children + additional > budget.children {
            format!("you have {} live children, and may have {}", self.children, budget.children)
        } else if self.sessions + additional > budget.sessions {
            format!(
                "the workspace has {} live sessions, and may have {}",
                self.sessions, budget.sessions
            )
        } else {
            return Ok(());
        };
        let hint = "End your turn. You can add a child again once a child task finishes, or a spawned \
                    session's ttl passes.";
        Err(Code::SpawnBudgetSpent.with_message(message).hint(hint))
    }
}

/// Returns a child's permissions: `requested`, or else `granted`. Fails if `requested` exceeds
/// `granted`.
pub fn resolve_permissions(
    granted: Permissions,
    requested: Option<Permissions>,
) -> Result<Permissions> {
    match requested {
        Some(requested) if requested > granted => Err(Code::WiderPermissions
            .with_message(format!("a child of this session may have the permissions {granted} at most, not {requested}"))),
        requested => Ok(requested.unwrap_or(granted)),
    }
}

/// Fails unless `parent` may run `command` without approval. Midwatch and the child both run a
/// check without approval, so a check could otherwise bypass the permission policy.
pub fn authorize_check_command(parent: &CommandPolicy<'_>, command: &str) -> Result<()> {
    if parent.permissions >= Permissions::Auto || parent.find_allow_rule(command).is_some() {
        return Ok(());
    }
    let allowed = parent.verify.into_iter().chain(parent.list_patterns().map(String::as_str));
    let allowed: Vec<_> = allowed.map(|pattern| format!("`{pattern}`")).collect();
    let hint = match &allowed[..] {
        [] => "No command is allowed here, so leave `verify` out.".to_owned(),
        allowed => format!("Leave `verify` out, or keep to {}.", allowed.join(", ")),
    };
    let message =
        format!("your permissions do not let you run `{command}`, so it cannot be a check");
    Err(Code::CommandNotAllowed.with_message(message).hint(hint))
}

/// Fails if `saved`, the configured command patterns of the child's `agent`, allows a command that
/// `parent` may not run without approval.
pub fn authorize_command_patterns(
    parent: &CommandPolicy<'_>,
    agent: &str,
    saved: &[String],
) -> Result<()> {
    let is_wider = |pattern: &&String| {
        !parent.allow.contains(pattern) && !parent.saved_patterns.contains(pattern)
    };
    match saved.iter().find(is_wider).filter(|_| parent.permissions < Permissions::Auto) {
        Some(pattern) => Err(Code::WiderPermissions
            .with_message(format!("the agent `{agent}` may run `{pattern}`, and you may not"))),
        None => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(5), ..Default::default() })]

        #[test]
        fn coordinator_role_is_rejected_in_any_case_or_spacing(
            letters in prop::collection::vec(
                (any::<bool>(), prop::sample::select(&["", " ", "\t", "-", "_", "\u{200b}"][..])),
                COORDINATOR_ROLE.len(),
            ),
        ) {
            let format_letter = |(letter, (is_upper, gap)): (char, (bool, &str))| {
                format!("{gap}{}", if is_upper { letter.to_ascii_uppercase() } else { letter })
            };
            let variant: String = COORDINATOR_ROLE.chars().zip(letters).map(format_letter).collect();
            prop_assert_eq!(validate_role(Some(&variant)).unwrap_err().code, Code::ReservedRole);
        }

        #[test]
        fn child_rights_never_exceed_parent_rights(
            depth in 0..3_u32,
            (limit, ttl) in (1..9_u32, 0..9_u32),
            owned in prop::sample::subsequence(&["a", "b", "c"][..], 0..=3),
            requested in prop::sample::subsequence(&["a", "b", "c"][..], 0..=3),
        ) {
            let names = |names: &[&str]| names.iter().map(ToString::to_string).collect();
            let budget = SpawnBudget { depth, children: 5, ttl: HumanDuration::from_minutes(limit), sessions: 6 };
            let (role, tools) = (COORDINATOR_ROLE.into(), names(&owned));
            let parent = Lineage { role, parent: None, expires_at: None, tools, budget };
            let request = ChildRequest { role: None, ttl: HumanDuration::from_minutes(ttl), tools: names(&requested) };
            let child = derive_child_lineage((SessionId::random(), &parent), request, Timestamp::UNIX_EPOCH);

            let is_within = requested.iter().all(|tool| owned.contains(tool));
            prop_assert_eq!(child.is_ok(), depth > 0 && (1..=limit).contains(&ttl) && is_within);
            prop_assert!(child.iter().all(|lineage| lineage.budget.depth < depth && !lineage.is_coordinator()));
        }
    }
}
