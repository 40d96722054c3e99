//! Access control for a TCP port. Any web page can make a browser call a local port, so `Host` and
//! `Origin` are checked in addition to the bearer token.

use std::net::IpAddr;
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, StatusCode, Uri, header};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Json, Router};
use midwatch_api::Code;
use midwatch_auth::Token;

/// Middleware that checks the bearer token, `Host` and `Origin` of each request.
#[derive(Debug)]
pub struct AuthGuard {
    /// The digests of the accepted tokens.
    pub token_digests: Vec<String>,
    /// The public URL of the server.
    pub url: String,
}

impl AuthGuard {
    /// Serves `/healthz` and `public_routes` without a token, and `protected_routes` only with one.
    pub fn wrap_routes(self, public_routes: Router, protected_routes: Router) -> Router {
        let guard = Arc::new(self);
        public_routes
            .fallback_service(
                protected_routes.layer(from_fn_with_state(guard.clone(), require_token)),
            )
            .layer(from_fn_with_state(guard, require_same_origin))
            .route("/healthz", get(async || "ok\n"))
    }

    fn has_valid_token(&self, headers: &HeaderMap) -> bool {
        let credentials = headers.get(header::AUTHORIZATION).and_then(|value| value.to_str().ok());
        credentials.and_then(|value| value.split_once(' ')).is_some_and(|(scheme, token)| {
            let token = Token::from(token.trim().to_owned());
            scheme.eq_ignore_ascii_case("bearer")
                && self.token_digests.iter().any(|digest| token.has_digest(digest))
        })
    }

    /// Whether `host` and `origin` name this server. A cross-site page sends its own name as
    /// `origin` or, after DNS rebinding, as `host`.
    fn is_same_origin(&self, host: &str, origin: Option<&str>) -> bool {
        let parse_authority = |url: &str| url.parse::<Uri>().ok()?.authority().cloned();
        let (Ok(host), public) = (host.parse::<Authority>(), parse_authority(&self.url)) else {
            return false;
        };
        let name = host.host().trim_matches(['[', ']']);
        let is_allowed_host = name.parse::<IpAddr>().is_ok()
            || name.eq_ignore_ascii_case("localhost")
            || public.as_ref().is_some_and(|public| public.host().eq_ignore_ascii_case(name));
        let is_allowed_origin = |origin: Authority| origin == host || Some(origin) == public;
        is_allowed_host
            && origin.is_none_or(|origin| parse_authority(origin).is_some_and(is_allowed_origin))
    }
}

async fn require_token(
    State(guard): State<Arc<AuthGuard>>,
    request: Request,
    next: Next,
) -> Response {
    if guard.has_valid_token(request.headers()) {
        return next.run(request).await;
    }
    let error = Code::Unauthorized
        .with_message("the bearer token is missing or wrong")
        .hint("Send the header `Authorization: Bearer TOKEN`.");
    (StatusCode::UNAUTHORIZED, [(header::WWW_AUTHENTICATE, "Bearer")], Json(error)).into_response()
}

async fn require_same_origin(
    State(guard): State<Arc<AuthGuard>>,
    request: Request,
    next: Next,
) -> Response {
    let [host, origin] = [header::HOST, header::ORIGIN]
        .map(|name| request.headers().get(name).map(|value| value.to_str().unwrap_or_default()));
    if guard.is_same_origin(host.unwrap_or_default(), origin) {
        return next.run(request).await;
    }
    let error = Code::Forbidden
        .with_message("the request's Host or Origin is another site's")
        .hint(format!("Call {}.", guard.url));
    (StatusCode::FORBIDDEN, Json(error)).into_response()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_allowed_hosts_and_same_origin_requests_are_accepted() {
        let guard = AuthGuard { token_digests: Vec::new(), url: "https://agents.example".into() };
        for (host, origin, expected) in [
            ("127.0.0.1:7410", None, true),
            ("[::1]:7410", Some("http://[::1]:7410"), true),
            ("LOCALHOST:7410", Some("http://localhost:7410"), true),
            ("Agents.example", None, true),
            ("10.0.0.7:7410", Some("https://agents.example"), true),
            ("other.example:7410", None, false),
            ("localhost.other.example", None, false),
            ("127.0.0.1:7410", Some("http://127.0.0.1:3000"), false),
            ("127.0.0.1:7410", Some("https://other.example"), false),
            ("127.0.0.1:7410", Some("null"), false),
            ("", None, false),
        ] {
            assert_eq!(guard.is_same_origin(host, origin), expected, "{host} from {origin:?}");
        }
    }
}
