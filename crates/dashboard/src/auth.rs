//! Browser login by one-time token, and cookie authentication of the static files.

use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::Router;
use axum::extract::{Path, Query, State};
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use midwatch_api::Result;
use midwatch_auth::Token;
use parking_lot::{Mutex, MutexGuard};

use crate::files;

const LOGIN_TOKEN_TTL: Duration = Duration::from_mins(10);
const UNAUTHORIZED_BODY: &str =
    "This page needs a link of its own, which works once. Run `midwatch ui`.\n";

/// One-time login tokens. A link appears in process arguments and browser history, so it must not
/// contain the API token.
#[derive(Debug, Default, Clone)]
pub struct LoginTokens(Arc<Mutex<Vec<(String, Instant)>>>);

impl LoginTokens {
    /// Returns a new token, which is valid for one login within ten minutes.
    pub fn issue(&self) -> Result<String> {
        let token = Token::random()?;
        self.lock_unexpired().push((token.compute_digest(), Instant::now()));
        Ok(token.expose_secret())
    }

    fn redeem(&self, token: &Token) -> bool {
        self.lock_unexpired().extract_if(.., |(digest, _)| token.has_digest(digest)).count() > 0
    }

    fn lock_unexpired(&self) -> MutexGuard<'_, Vec<(String, Instant)>> {
        let mut tokens = self.0.lock();
        tokens.retain(|(_, issued)| issued.elapsed() < LOGIN_TOKEN_TTL);
        tokens
    }
}

/// Serves the dashboard's page and assets to authenticated browsers.
pub struct LoginHandler {
    /// The one-time tokens that have been issued and not redeemed.
    pub login_tokens: LoginTokens,
    /// The digests of the API tokens, which are also accepted for login.
    pub token_digests: Vec<String>,
    /// The token with which the page calls the API.
    pub api_token: String,
    /// The value of the session cookie.
    pub cookie_value: String,
    /// The server's port, which is part of the cookie's name.
    pub port: u16,
}

impl LoginHandler {
    /// Returns the routes `/` and `/assets/*`.
    pub fn into_router(self) -> Router {
        Router::new()
            .route("/", get(handle_index))
            .route("/assets/{*path}", get(handle_asset))
            .with_state(Arc::new(self))
    }

    /// Returns `name=value`. The name contains the port, because the daemons of a host share
    /// cookies.
    fn format_cookie(&self) -> String {
        format!("midwatch-{}={}", self.port, self.cookie_value)
    }

    fn is_api_token(&self, presented: &Token) -> bool {
        self.token_digests.iter().any(|digest| presented.has_digest(digest))
    }

    fn is_authenticated(&self, headers: &HeaderMap) -> bool {
        let values =
            |name| headers.get_all(name).into_iter().filter_map(|value| value.to_str().ok());
        let to_token = |text: &str| Token::from(text.trim().to_owned());
        let expected_digest = to_token(&self.format_cookie()).compute_digest();
        let mut cookies = values(header::COOKIE).flat_map(|cookie_header| cookie_header.split(';'));
        let mut bearers =
            values(header::AUTHORIZATION).filter_map(|value| value.strip_prefix("Bearer "));
        cookies.any(|cookie| to_token(cookie).has_digest(&expected_digest))
            || bearers.any(|bearer| self.is_api_token(&to_token(bearer)))
    }
}

async fn handle_index(
    State(handler): State<Arc<LoginHandler>>,
    Query(query): Query<Vec<(String, String)>>,
    headers: HeaderMap,
) -> Response {
    let presented =
        query.into_iter().find(|(name, _)| name == "token").map(|(_, value)| value.into());
    if presented
        .is_some_and(|token| handler.login_tokens.redeem(&token) || handler.is_api_token(&token))
    {
        let cookie = format!(
            "{}; Path=/; HttpOnly; SameSite=Lax; Max-Age=31536000",
            handler.format_cookie()
        );
        ([(header::SET_COOKIE, cookie)], files::render_index(&handler.api_token)).into_response()
    } else if handler.is_authenticated(&headers) {
        files::render_index("")
    } else {
        build_unauthorized_response()
    }
}

async fn handle_asset(
    State(handler): State<Arc<LoginHandler>>,
    Path(path): Path<String>,
    headers: HeaderMap,
) -> Response {
    if handler.is_authenticated(&headers) {
        files::serve_asset(&path, &headers)
    } else {
        build_unauthorized_response()
    }
}

fn build_unauthorized_response() -> Response {
    (StatusCode::UNAUTHORIZED, [(header::WWW_AUTHENTICATE, "Bearer")], UNAUTHORIZED_BODY)
        .into_response()
}
