//! The worker's state and event loop. All waits go through `Worker::step`.

use std::collections::HashMap;
use std::future::pending;
use std::pin::{Pin, pin};
use std::time::Duration;

use midwatch_acp::schema::{self, CLIENT_METHOD_NAMES, PROTOCOL_LEVEL_METHOD_NAMES};
use midwatch_api::event::Event;
use midwatch_api::session::{ProviderBackoff, TurnRules};
use midwatch_api::{Code, Context, HumanDuration, ItemId, Result, Seq, clock};
use midwatch_config::{Home, LaunchConfig, Limits};
use midwatch_process::reaper::GRACE_PERIOD;
use midwatch_process::{ProcessTree, crash_point};
use midwatch_sandbox::Sandbox;
use midwatch_session::link::{LiveSettings, WorkerConfig};
use midwatch_session::{LifecycleState, OpenTurn, State};
use serde::Serialize;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, sleep_until};

use crate::agent::{Agent, AgentMessage, AgentResponse};
use crate::calls::ToolCallQueue;
use crate::link::ControlMessage;
use crate::permissions::PendingPermission;
use crate::recorder::Recorder;
use crate::run_blocking;
use crate::turn_timer::{TurnTimer, WaitReason};
use crate::updates::{QUOTA_METHOD, UpdateTranslator};

/// The maximum sleep during a provider backoff. A backoff ends by the wall clock, which advances
/// during system suspend while timers do not.
const WALL_CLOCK_POLL_INTERVAL: Duration = Duration::from_mins(1);

pub(crate) struct Worker {
    pub home: Home,
    pub launch: LaunchConfig,
    pub limits: Limits,
    pub sandbox: Sandbox,
    /// The setup command, until it has succeeded.
    pub pending_setup: Option<String>,
    /// Whether the next turn must start a new conversation.
    pub lacks_history: bool,
    pub has_tools: bool,
    pub settings: LiveSettings,
    pub recorder: Recorder,
    pub agent: Option<Agent>,
    pub translator: UpdateTranslator,
    pub pending_permissions: HashMap<ItemId, PendingPermission>,
    pub turn_timer: TurnTimer,
    /// The sequence number of the event with which this session last started a provider backoff.
    pub last_backoff_seq: Seq,
    calls: ToolCallQueue,
    message_rx: mpsc::Receiver<ControlMessage>,
}

enum LoopEvent<T> {
    Finished(T),
    Control(ControlMessage),
    Agent(AgentMessage),
    Recheck,
}

impl Worker {
    pub fn new(
        home: Home,
        WorkerConfig {
            launch,
            limits,
            confinement,
            setup: pending_setup,
            lacks_history,
            tools,
            ..
        }: WorkerConfig,
        recorder: Recorder,
        calls: ToolCallQueue,
        message_rx: mpsc::Receiver<ControlMessage>,
    ) -> Result<Self> {
        let sandbox = Sandbox::new(confinement).context("make a temporary directory")?;
        let translator = UpdateTranslator::new(recorder.state());
        let (pending_permissions, turn_timer, last_backoff_seq) =
            (HashMap::new(), TurnTimer::new(limits), Seq::default());
        let (agent, settings) = (None, LiveSettings::default());
        Ok(Self {
            home,
            launch,
            limits,
            sandbox,
            pending_setup,
            lacks_history,
            has_tools: !tools.is_empty(),
            settings,
            recorder,
            agent,
            translator,
            pending_permissions,
            turn_timer,
            last_backoff_seq,
            calls,
            message_rx,
        })
    }

    pub fn state(&self) -> &State {
        self.recorder.state()
    }

    /// Runs queued turns until the session can park or must stop.
    pub async fn serve(mut self) -> Result<()> {
        let mut has_settings = false;
        while !has_settings && let Some(control_message) = self.message_rx.recv().await {
            has_settings = matches!(control_message, ControlMessage::Settings(_));
            self.handle_control_message(control_message);
        }
        crash_point("worker.greeted");
        let mut idle_since = None;
        loop {
            let delay =
                match self.state().get_runnable_turn().is_some().then(|| self.get_active_backoff())
                {
                    Some(None) => {
                        // A wake does not reset the idle timer, or a short wake interval would keep the
                        // agent running indefinitely.
                        let is_wake = self
                            .state()
                            .current_turn()
                            .is_some_and(|turn| turn.rules.is_advisory());
                        self.run_turn().await?;
                        idle_since = if is_wake { idle_since } else { Some(Instant::now()) };
                        continue;
                    }
                    Some(Some((backoff, delay))) => self.record_backoff(backoff).map(|()| delay)?,
                    None => self.get_remaining_idle_timeout(
                        idle_since.map_or(Duration::MAX, |since| since.elapsed()),
                    ),
                };
            if delay.is_zero() {
                self.recorder.record([])?;
                crash_point("session.parking");
                return self.terminate_agent().await;
            }
            self.step(pin!(sleep(delay))).await?;
        }
    }

    /// Returns how much longer the worker should keep running, after `idle_time` without a turn.
    fn get_remaining_idle_timeout(&self, idle_time: Duration) -> Duration {
        let state = self.state();
        let has_agent = self.agent.as_ref().is_some_and(|agent| agent.failure.is_none());
        if state.spec.serves_a2a() && !state.is_stopping_or_stopped() {
            Duration::MAX
        } else if state.is_stopping_or_stopped() || !has_agent {
            Duration::ZERO
        } else if !state.can_park() {
            Duration::MAX
        } else if state.takeover_owner.is_some() || state.lifecycle == LifecycleState::Parking {
            Duration::ZERO
        } else {
            self.limits.idle.as_duration().saturating_sub(idle_time)
        }
    }

    /// Returns the provider backoff that blocks the current turn, and the delay before the next
    /// check.
    pub fn get_active_backoff(&self) -> Option<(ProviderBackoff, Duration)> {
        let rules = &self.state().current_turn()?.rules;
        let backoff =
            self.settings.backoff.filter(|backoff| self.is_blocked_by(*backoff, rules))?;
        let remaining = HumanDuration::between(clock::now(), backoff.until).as_duration();
        (!remaining.is_zero()).then(|| (backoff, remaining.min(WALL_CLOCK_POLL_INTERVAL)))
    }

    /// Whether `backoff` blocks the current turn. In an A2A session the turn starts regardless, so
    /// that the client learns that a login is needed and can wait or cancel.
    pub fn is_blocked_by(&self, backoff: ProviderBackoff, rules: &TurnRules) -> bool {
        let has_a2a_clients = self.state().spec.serves_a2a();
        let has_started = self.state().current_turn().is_some_and(OpenTurn::has_started);
        backoff.applies_to(rules) && !has_a2a_clients || has_a2a_clients && has_started
    }

    /// Records that the current turn is blocked by `backoff`, unless that is already recorded.
    pub fn record_backoff(&mut self, backoff: ProviderBackoff) -> Result<()> {
        if self.state().current_turn().is_some_and(|turn| turn.backoff == Some(backoff)) {
            return Ok(());
        }
        self.recorder.record([Event::TurnBackedOff { backoff, provider_error: None }])
    }

    /// Waits for `work` or for one other event. Returns the output of `work`, or handles the event
    /// and returns `None`.
    pub async fn step<T>(&mut self, work: Pin<&mut impl Future<Output = T>>) -> Result<Option<T>> {
        let (start, wait_reason) = (Instant::now(), self.get_wait_reason());
        // The caller handles an expired timeout, which must not cause further wakeups meanwhile.
        let timeout = self
            .turn_timer
            .get_remaining_time(wait_reason)
            .filter(|remaining| !remaining.is_zero());
        let expiries = self
            .pending_permissions
            .values()
            .filter_map(|pending_permissions| pending_permissions.expires_at);
        let deadline = expiries
            .chain(timeout.map(|remaining| start + remaining))
            .chain(self.recorder.get_flush_deadline())
            .min();
        let event = tokio::select! {
            biased;
            Some(control_message) = self.message_rx.recv() => LoopEvent::Control(control_message),
            output = work => LoopEvent::Finished(output),
            Some(agent_message) = await_optional(self.agent.as_mut().map(Agent::recv)) => LoopEvent::Agent(agent_message),
            () = self.calls.changed() => LoopEvent::Recheck,
            Some(()) = await_optional(deadline.map(sleep_until)) => LoopEvent::Recheck,
        };
        self.turn_timer.advance(start.elapsed(), wait_reason);
        self.recorder.flush_if_due()?;
        self.expire_requests()?;
        self.record_sandbox_denials()?;
        match event {
            LoopEvent::Finished(output) => return Ok(Some(output)),
            LoopEvent::Control(control_message) => self.handle_control_message(control_message),
            LoopEvent::Agent(agent_message) => self.handle_agent_message(agent_message)?,
            LoopEvent::Recheck => {}
        }
        Ok(None)
    }

    /// Fails if the running turn was cancelled or has timed out.
    pub fn check_cancelled(&self) -> Result<()> {
        self.state()
            .get_cancellation_error()
            .or_else(|| self.turn_timer.get_timeout_error(self.get_wait_reason()))
            .map_or(Ok(()), Err)
    }

    /// Waits for `work` while handling other events. Fails if the turn is cancelled or times out.
    pub async fn run_cancellable<T>(&mut self, work: impl Future<Output = T>) -> Result<T> {
        let mut work = pin!(work);
        loop {
            self.check_cancelled()?;
            if let Some(output) = self.step(work.as_mut()).await? {
                return Ok(output);
            }
        }
    }

    /// Sends a request to the agent during a turn, and waits for the response. After an error the
    /// request may still be pending.
    ///
    /// `on_step` runs after each event that does not end the wait.
    pub async fn call_agent(
        &mut self,
        method: &str,
        params: &impl Serialize,
        mut on_step: impl FnMut(&mut Self) -> Result<()>,
    ) -> Result<AgentResponse> {
        self.check_cancelled()?;
        self.get_live_agent()?.send_request(method, params);
        self.turn_timer.record_activity();
        loop {
            self.step(pin!(pending::<()>())).await?;
            if let Some(response) = self.agent.as_mut().and_then(Agent::take_response) {
                return Ok(response);
            }
            self.check_cancelled()?;
            self.get_live_agent()?;
            on_step(self)?;
        }
    }

    pub fn get_live_agent(&mut self) -> Result<&mut Agent> {
        let agent = self
            .agent
            .as_mut()
            .ok_or_else(|| Code::AgentCrashed.with_message("the agent is not running"))?;
        agent.failure.clone().map_or(Ok(agent), Err)
    }

    /// Sends `line` to the agent, if one is running.
    pub fn send_to_agent(&mut self, line: Vec<u8>) {
        if let Some(agent) = &mut self.agent {
            agent.send(line);
        }
    }

    /// Terminates the agent and all other processes that this worker started, and verifies that
    /// they have exited.
    pub async fn terminate_agent(&mut self) -> Result<()> {
        if let Some(agent) = self.agent.take() {
            agent.close().await;
        }
        let tree = ProcessTree::from_own_ancestry(self.home.session_owner(self.state().spec.id));
        run_blocking(|| tree.terminate(GRACE_PERIOD)).await?.context("end the agent")
    }

    fn get_wait_reason(&self) -> WaitReason {
        let state = self.state();
        state.current_turn().map_or(WaitReason::External, |turn| {
            let is_blocked_externally =
                !state.requests.is_empty() || self.calls.is_waiting_for_daemon();
            WaitReason::from_phase(
                turn.phase,
                is_blocked_externally,
                self.translator.tool_calls.has_open_calls(),
            )
        })
    }

    fn handle_control_message(&mut self, message: ControlMessage) {
        match message {
            ControlMessage::Settings(mut settings) => {
                if settings.as_of < self.last_backoff_seq {
                    settings.backoff = self.settings.backoff;
                }
                self.recorder.is_watched = settings.is_watched;
                self.settings = settings;
            }
            ControlMessage::Command(command, reply_tx) => {
                let result = self
                    .state()
                    .decide_command(command)
                    .and_then(|events| self.commit_events(events));
                // If the daemon has exited, its successor reads the outcome from the log.
                let _ = reply_tx.send(result);
            }
        }
    }

    fn handle_agent_message(&mut self, message: AgentMessage) -> Result<()> {
        match message {
            AgentMessage::Request { id, method, params }
                if method == CLIENT_METHOD_NAMES.session_request_permission =>
            {
                self.turn_timer.record_activity();
                self.handle_permission_request(id, &params)?;
            }
            AgentMessage::Request { id, .. } => {
                self.send_to_agent(midwatch_acp::encode_response::<()>(
                    id,
                    Err(schema::Error::method_not_found()),
                ));
            }
            AgentMessage::Notification { method, params }
                if method == CLIENT_METHOD_NAMES.session_update =>
            {
                // Until the conversation is open, updates replay history that is already in the
                // log.
                let is_replay = self.agent.as_ref().is_none_or(|agent| agent.session.is_none());
                if !is_replay && self.translator.handle_update(&params, &mut self.recorder)? {
                    self.turn_timer.record_activity();
                }
            }
            AgentMessage::Notification { method, params }
                if method == PROTOCOL_LEVEL_METHOD_NAMES.cancel_request =>
            {
                self.handle_request_cancellation(&params)?;
            }
            AgentMessage::Notification { method, params } if method == QUOTA_METHOD => {
                self.translator.handle_quota_update(&params);
            }
            AgentMessage::InvalidLine(line) => {
                self.translator.warn_invalid_output(&line, &mut self.recorder)?;
            }
            AgentMessage::Notification { .. } | AgentMessage::StateChanged => {}
        }
        Ok(())
    }
}

async fn await_optional<T>(future: Option<impl Future<Output = T>>) -> Option<T> {
    Some(future?.await)
}
