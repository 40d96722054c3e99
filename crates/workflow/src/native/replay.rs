//! Matches a program's requests with the recorded steps. It does no I/O.
//!
//! A cursor moves through the run's history. It passes the start of a step once the program has
//! requested that id, and delivers the result when it passes the step's end. Parallel steps may
//! therefore be requested in any order, while sequential steps must keep their order. A new step is
//! recorded, and then matched like any other.

use std::collections::HashMap;

use midwatch_api::Sequence;

use crate::State;
use crate::event::Divergence;
use crate::protocol::Request;
use crate::state::HistoryEntry;

/// The replay state of one execution. `C` identifies the caller that waits for a result.
pub(super) struct Replay<C> {
    cursor: usize,
    /// Requests that the cursor has not reached, in the order of their arrival.
    queued: Vec<(Request, C)>,
    /// Steps whose start the cursor has passed, and whose end it has not.
    matched: HashMap<Sequence, (String, C)>,
}

/// Whether the program is still processing the results that it has received.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum ProgramActivity {
    Running,
    Idle,
    Exited,
}

impl ProgramActivity {
    /// Whether the program has processed all earlier results, given the undelivered results in
    /// `due`.
    fn has_processed_results<T>(self, due: &[T]) -> bool {
        self == Self::Exited || (self == Self::Idle && due.is_empty())
    }
}

impl<C> Default for Replay<C> {
    fn default() -> Self {
        Self { cursor: 0, queued: Vec::new(), matched: HashMap::new() }
    }
}

impl<C> Replay<C> {
    /// Queues `request` until the cursor reaches its step.
    pub fn enqueue(&mut self, request: Request, caller: C) {
        self.queued.push((request, caller));
    }

    /// Moves the cursor as far as possible, and returns the callers whose results are due, in
    /// order.
    pub fn advance(
        &mut self,
        state: &State,
        activity: ProgramActivity,
    ) -> Result<Vec<(Sequence, C)>, Divergence> {
        let mut due = Vec::new();
        while let Some(&entry) = state.history.get(self.cursor) {
            match entry {
                HistoryEntry::Began(sequence) => {
                    let recorded = state.get_step(sequence).map(|step| &step.request);
                    let has_id = |(queued, _): &(Request, C)| {
                        recorded.is_some_and(|step| step.id == queued.id)
                    };
                    let Some(position) = self.queued.iter().position(has_id) else { break };
                    let (request, caller) = self.queued.remove(position);
                    if recorded != Some(&request) {
                        return Err(Divergence::between(sequence, recorded, Some(&request)));
                    }
                    self.matched.insert(sequence, (request.id, caller));
                }
                HistoryEntry::Finished(_)
                    if self.is_timer_race(state) && !activity.has_processed_results(&due) =>
                {
                    break;
                }
                HistoryEntry::Finished(sequence) => {
                    due.extend(
                        self.matched.remove(&sequence).map(|(_, caller)| (sequence, caller)),
                    );
                }
            }
            self.cursor += 1;
        }
        Ok(due)
    }

    /// Whether a sleep and another step finished consecutively at the cursor. If both results were
    /// delivered at once, either could win the program's race between the work and its deadline.
    fn is_timer_race(&self, state: &State) -> bool {
        let is_sleep =
            |sequence| state.get_step(sequence).is_some_and(|step| step.due_at().is_some());
        matches!(
            state.history.get(self.cursor.saturating_sub(1)..=self.cursor),
            Some(&[HistoryEntry::Finished(first), HistoryEntry::Finished(second)]) if is_sleep(first) != is_sleep(second)
        )
    }

    /// Whether the program has replayed the entire history.
    pub fn is_caught_up(&self, state: &State) -> bool {
        self.cursor == state.history.len()
    }

    /// Yields the queued requests, which are new steps once the replay has caught up.
    pub fn unrecorded_requests(&self) -> impl Iterator<Item = &Request> {
        self.queued.iter().map(|(request, _)| request)
    }

    /// Whether any caller waits for a result.
    pub fn has_callers(&self) -> bool {
        !self.queued.is_empty() || !self.matched.is_empty()
    }

    /// Whether a step with `id` is in progress.
    pub fn has_step(&self, id: &str) -> bool {
        self.unrecorded_requests()
            .map(|request| &request.id)
            .chain(self.matched.values().map(|(id, _)| id))
            .any(|step_id| step_id == id)
    }

    /// Returns the divergence of a program that has not caught up and will request no more steps.
    pub fn describe_missing_step(&self, state: &State) -> Divergence {
        let sequence = match state.history.get(self.cursor) {
            Some(&(HistoryEntry::Began(sequence) | HistoryEntry::Finished(sequence))) => sequence,
            None => state.next_sequence(),
        };
        let recorded = state.get_step(sequence).map(|step| &step.request);
        Divergence::between(sequence, recorded, self.unrecorded_requests().next())
    }
}

#[cfg(test)]
mod tests {
    use jiff::Timestamp;
    use midwatch_api::{HumanDuration, RawJson, Seq};
    use proptest::prelude::*;
    use proptest::sample::Index;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::event::Event;
    use crate::protocol::{Sleep, StepPayload};

    const BRANCHES: usize = 3;

    fn build_request(branch: usize, step: usize) -> Request {
        let payload = StepPayload::Sleep(Sleep { duration: HumanDuration::from_seconds(1) });
        Request::new(format!("{branch}.{step}"), &payload, None)
    }

    /// Builds a run of parallel branches. Each move begins a branch's next step or ends its open
    /// step.
    fn build_state(moves: &[usize]) -> State {
        let binding = r#"{"run_id":"run_1_0000000000","skill":{"name":"","digest":""}}"#;
        let mut state = State::new(Seq(1), Timestamp::MIN, serde_json::from_str(binding).unwrap());
        let (mut open, mut step_counts) = ([None; BRANCHES], [0; BRANCHES]);
        for &branch in moves {
            let request = build_request(branch, step_counts[branch]);
            let event = if let Some(sequence) = open[branch].take() {
                step_counts[branch] += 1;
                Event::completed(sequence, &request, RawJson::default())
            } else {
                Event::Requested(
                    state.build_envelope(*open[branch].insert(state.next_sequence()), request),
                )
            };
            state.apply(Timestamp::MIN, event).unwrap();
        }
        state
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn branches_get_their_own_results_in_the_recorded_order_under_any_schedule(
            moves in prop::collection::vec(0..BRANCHES, 0..40),
            schedule in prop::collection::vec(any::<Index>(), 40),
        ) {
            let (state, mut replay) = (build_state(&moves), Replay::default());
            let mut ready: Vec<_> = (0..BRANCHES).map(|branch| (branch, 0)).collect();
            let mut delivered = Vec::new();
            for pick in schedule {
                if ready.is_empty() {
                    break;
                }
                let (branch, step) = ready.swap_remove(pick.index(ready.len()));
                replay.enqueue(build_request(branch, step), (branch, step));
                for (sequence, (branch, step)) in replay.advance(&state, ProgramActivity::Exited).unwrap() {
                    prop_assert_eq!(&state.get_step(sequence).unwrap().request, &build_request(branch, step));
                    delivered.push(HistoryEntry::Finished(sequence));
                    ready.push((branch, step + 1));
                }
            }
            prop_assert!(replay.is_caught_up(&state));
            let finished = state.history.iter().filter(|entry| matches!(entry, HistoryEntry::Finished(_)));
            prop_assert_eq!(delivered, finished.copied().collect::<Vec<_>>());
        }
    }
}
