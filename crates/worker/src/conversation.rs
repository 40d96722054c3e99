//! Starting the agent, and opening or reloading the session's conversation in it.

use std::path::Path;

use midwatch_acp::ProtocolVersion;
use midwatch_acp::schema::{
    self, AGENT_METHOD_NAMES as METHODS, AgentCapabilities, ClientCapabilities,
    ClientSessionCapabilities, ErrorCode, Implementation, InitializeRequest, InitializeResponse,
    LoadSessionRequest, LoadSessionResponse, McpServer, NewSessionRequest, NewSessionResponse,
    NoticeCapabilities, ResumeSessionRequest, SessionConfigOptionCategory as Category, SessionId,
    SetSessionConfigOptionRequest, SetSessionModeRequest,
};
use midwatch_api::event::{Conversation, Event};
use midwatch_api::{Code, Error, Result, VERSION};
use midwatch_config::SCRIPTED;
use midwatch_sandbox::Sandbox;
use serde::Serialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::{Value, json};

use crate::agent::private_repository::add_private_repository;
use crate::agent::{Agent, AgentResponse};
use crate::worker::Worker;
use crate::{calls, prompt_outcome};

/// The agent's response to a request: a result or a JSON-RPC error.
type RpcResult<T> = Result<T, schema::Error>;

impl Worker {
    /// Returns the id of the open conversation. Starts an agent first if none is usable.
    ///
    /// A conversation counts as open only after its mode and model are set.
    pub async fn ensure_conversation(&mut self) -> Result<SessionId> {
        let must_restart = self.launch.switch_permissions(self.state().get_effective_permissions());
        let open_session = self.get_live_agent().ok().and_then(|agent| agent.session.clone());
        if let Some(open_session) = open_session.filter(|_| !must_restart) {
            // An agent may leave the mode in which it requests permissions, for example after it
            // finishes a plan.
            if self.translator.reported_mode.is_some()
                && self.translator.reported_mode != self.launch.mode
            {
                self.set_mode(&open_session).await?;
            }
            return Ok(open_session);
        }
        if self.agent.is_some() {
            self.terminate_agent().await?;
        }
        let sandbox = self.create_agent_sandbox().await?;
        self.agent = Some(Agent::spawn(&self.launch, &self.state().spec.directory, &sandbox)?);
        let capabilities = self.initialize().await?;
        let history = self
            .state()
            .get_conversation_to_reload()
            .map(|conversation| SessionId::new(conversation.id.as_str()));
        // The scripted agent keeps no state across restarts.
        if history.is_none() || self.state().spec.provider == SCRIPTED {
            self.translator.reported_cost = 0.0;
        }
        let session = match &history {
            Some(session) => {
                self.reload_conversation(session, &capabilities).await.map(|()| session.clone())?
            }
            None => self.create_conversation().await?,
        };
        self.set_mode(&session).await?;
        self.set_model(&session).await?;

        let reloadable =
            capabilities.load_session || capabilities.session_capabilities.resume.is_some();
        let conversation = Conversation { id: session.to_string(), reloadable };
        self.recorder.record([Event::AgentReady { conversation, reloaded: history.is_some() }])?;
        self.get_live_agent()?.session = Some(session.clone());
        Ok(session)
    }

    /// Returns the sandbox of a new agent process. In a confined task's worktree it has a private
    /// repository.
    async fn create_agent_sandbox(&mut self) -> Result<Sandbox> {
        let sandbox = self.sandbox.clone();
        let root = self.home.find_worktree_root(&self.state().spec.directory).map(Path::to_owned);
        let Some(root) =
            root.filter(|root| sandbox.has_namespaces() && root.join(".git").is_file())
        else {
            return Ok(sandbox);
        };
        match self.run_cancellable(add_private_repository(sandbox.clone(), &root)).await? {
            Ok(sandbox) => Ok(sandbox),
            Err(cause) => {
                let message = format!(
                    "the agent cannot commit, because it has no repository of its own: {cause}"
                );
                self.recorder.record_warning(message).map(|()| sandbox)
            }
        }
    }

    /// Sends `initialize`. Advertises no `fs` or `terminal` capability, because agents work better
    /// with their own tools. Without `notices`, Codex puts its warnings in the reply text.
    async fn initialize(&mut self) -> Result<AgentCapabilities> {
        let session = ClientSessionCapabilities::new().notices(NoticeCapabilities::new());
        let request = InitializeRequest::new(ProtocolVersion::V1)
            .client_capabilities(ClientCapabilities::new().session(session))
            .client_info(Implementation::new("midwatch", VERSION));
        let response =
            self.call_and_decode::<InitializeResponse>(METHODS.initialize, &request).await?;
        let response = response.map_err(|rpc_error| self.convert_rpc_error("start", &rpc_error))?;
        if response.protocol_version != ProtocolVersion::V1 {
            let version = response.protocol_version;
            let message = format!("the agent speaks ACP version {version}, and Midwatch speaks 1");
            return Err(Code::AgentProtocol.with_message(message));
        }
        Ok(response.agent_capabilities)
    }

    fn build_mcp_servers(&self) -> Result<Vec<McpServer>> {
        let socket = self.home.relay_socket(self.state().spec.id);
        self.has_tools.then(|| calls::build_relay_server(&socket)).into_iter().collect()
    }

    async fn create_conversation(&mut self) -> Result<SessionId> {
        let request = NewSessionRequest::new(&self.state().spec.directory);
        let request =
            request.mcp_servers(self.build_mcp_servers()?).meta(self.launch.session_meta.clone());
        let response =
            self.call_and_decode::<NewSessionResponse>(METHODS.session_new, &request).await?;
        let opened = response
            .map_err(|rpc_error| self.convert_rpc_error("open a conversation", &rpc_error))?;
        self.get_live_agent()?.options = opened.config_options.unwrap_or_default();
        Ok(opened.session_id)
    }

    async fn reload_conversation(
        &mut self,
        session: &SessionId,
        capabilities: &AgentCapabilities,
    ) -> Result<()> {
        let reload_error = |cause: &str| {
            Code::ReloadFailed
                .with_message(format!(
                    "the conversation's context is lost, because the agent {cause}"
                ))
                .hint("The log is kept. Open a new session with `midwatch run`.")
        };
        let (directory, meta) =
            (self.state().spec.directory.clone(), self.launch.session_meta.clone());
        // Resuming is faster than loading, because it replays nothing. Both responses have the same
        // fields.
        let response: RpcResult<LoadSessionResponse> =
            if capabilities.session_capabilities.resume.is_some() {
                let request = ResumeSessionRequest::new(session.clone(), directory).meta(meta);
                self.call_and_decode(
                    METHODS.session_resume,
                    &request.mcp_servers(self.build_mcp_servers()?),
                )
                .await?
            } else if capabilities.load_session {
                let request = LoadSessionRequest::new(session.clone(), directory).meta(meta);
                self.call_and_decode(
                    METHODS.session_load,
                    &request.mcp_servers(self.build_mcp_servers()?),
                )
                .await?
            } else {
                return Err(reload_error("has exited and cannot reload conversations"));
            };
        let loaded =
            response.map_err(|rpc_error| match self.convert_rpc_error("reload", &rpc_error) {
                error if error.code == Code::LoginRequired => error,
                _ => reload_error(&format!(
                    "failed to reload the conversation: {}",
                    prompt_outcome::format_rpc_error(&rpc_error)
                )),
            })?;
        self.get_live_agent()?.options = loaded.config_options.unwrap_or_default();
        Ok(())
    }

    async fn set_mode(&mut self, session: &SessionId) -> Result<()> {
        let Some(mode) = self.launch.mode.clone() else { return Ok(()) };
        let direct_request = json!(SetSessionModeRequest::new(session.clone(), mode.clone()));
        let option = self.build_option_request(session, (&Category::Mode, "mode"), &mode);
        self.send_with_fallback(
            &format!("use the mode `{mode}`"),
            [(METHODS.session_set_mode, direct_request), option],
        )
        .await?;
        self.translator.reported_mode = None;
        Ok(())
    }

    async fn set_model(&mut self, session: &SessionId) -> Result<()> {
        let Some(model) = self.state().spec.model.clone() else { return Ok(()) };
        // Gemini has only this method, which never became part of ACP.
        let direct_request =
            ("session/set_model", json!({ "sessionId": session, "modelId": model }));
        let option = self.build_option_request(session, (&Category::Model, "model"), &model);
        self.send_with_fallback(&format!("use the model `{model}`"), [option, direct_request]).await
    }

    /// Builds the request that sets the option of `category` to `value`. The agent chooses option
    /// ids and may omit categories, so `default_id` is the fallback.
    fn build_option_request(
        &self,
        session: &SessionId,
        (category, default_id): (&Category, &str),
        value: &str,
    ) -> (&'static str, Value) {
        let mut options = self.agent.iter().flat_map(|agent| &agent.options);
        let offered = options.find(|option| option.category.as_ref() == Some(category));
        let id = offered.map_or_else(|| default_id.to_owned(), |option| option.id.to_string());
        let request = SetSessionConfigOptionRequest::new(session.clone(), id, value);
        (METHODS.session_set_config_option, json!(request))
    }

    /// Sends the request `first` or, if the agent does not implement its method, `second`.
    async fn send_with_fallback(
        &mut self,
        action: &str,
        [first, second]: [(&str, Value); 2],
    ) -> Result<()> {
        let mut response = self.call_and_decode::<IgnoredAny>(first.0, &first.1).await?;
        if response.as_ref().is_err_and(|rpc_error| rpc_error.code == ErrorCode::MethodNotFound) {
            response = self.call_and_decode(second.0, &second.1).await?;
        }
        response.map(drop).map_err(|rpc_error| self.convert_rpc_error(action, &rpc_error))
    }

    /// Sends a request to the agent and decodes the response as `T`.
    pub async fn call_and_decode<T: DeserializeOwned>(
        &mut self,
        method: &str,
        params: &impl Serialize,
    ) -> Result<RpcResult<T>> {
        decode_response(method, self.call_agent(method, params, |_| Ok(())).await?)
    }

    fn convert_rpc_error(&self, action: &str, rpc_error: &schema::Error) -> Error {
        let error = prompt_outcome::AgentFailure::from_rpc_error(rpc_error)
            .into_error(self.launch.login_hint.as_deref());
        match error.code {
            Code::LoginRequired => error,
            code => code.with_message(format!(
                "the agent refused to {action}: {}",
                prompt_outcome::format_rpc_error(rpc_error)
            )),
        }
    }
}

/// Decodes the agent's `response` to `method` as `T`.
pub(crate) fn decode_response<T: DeserializeOwned>(
    method: &str,
    response: AgentResponse,
) -> Result<RpcResult<T>> {
    match response {
        Ok(result) => result.decode().map(Ok).map_err(|cause| {
            let message = format!("the agent's reply to `{method}` is not ACP: {cause}");
            Code::AgentProtocol.with_message(message)
        }),
        Err(rpc_error) => Ok(Err(rpc_error)),
    }
}
