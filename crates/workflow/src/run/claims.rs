//! Records each of a program's claims once, regardless of how often the program restarts.

use midwatch_api::Result;

use super::Run;
use crate::event::Event;
use crate::protocol::Requirement;

/// A claim, with the digest of its test if that test runs only once. The digest distinguishes
/// parallel branches that use the same text with different tests.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) struct Claim {
    pub text: String,
    pub test_digest: Option<String>,
}

impl Run {
    /// Returns the recorded result of the next occurrence of `claim`, if an earlier execution
    /// reached it.
    pub(crate) fn find_recorded_result(&self, claim: &Claim) -> Option<bool> {
        let occurrence = self.claim_counts.get(claim).copied().unwrap_or_default();
        let has_same_test = |requirement: &&Requirement| {
            claim.test_digest.is_none() || requirement.evidence_digest == claim.test_digest
        };
        Some(
            self.state()
                .claims
                .get(&claim.text)?
                .iter()
                .filter(has_same_test)
                .nth(occurrence)?
                .passed,
        )
    }

    /// Records `requirement`, unless an earlier execution of the program recorded it.
    pub(crate) fn record_requirement(
        &mut self,
        requirement: Requirement,
        test_digest: Option<String>,
    ) -> Result<()> {
        let claim = Claim { text: requirement.claim.clone(), test_digest };
        let is_recorded = self.find_recorded_result(&claim) == Some(requirement.passed);
        *self.claim_counts.entry(claim).or_default() += 1;
        if is_recorded { Ok(()) } else { self.log.record(Event::from_requirement(requirement)) }
    }
}
