//! The static files, and their security headers.

use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{Html, IntoResponse, Response};
use rust_embed::Embed;

/// Allows only same-origin scripts, styles and images, and forbids parsing strings as markup.
const CONTENT_SECURITY_POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
                      connect-src 'self'; base-uri 'none'; form-action 'none'; \
                      frame-ancestors 'none'; require-trusted-types-for 'script'";
const SECURITY_HEADERS: [(header::HeaderName, &str); 3] = [
    (header::CONTENT_SECURITY_POLICY, CONTENT_SECURITY_POLICY),
    (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    (header::REFERRER_POLICY, "no-referrer"),
];

#[derive(Embed)]
#[folder = "assets"]
struct Assets;

/// Renders the index page. `token` is hexadecimal, so it needs no escaping.
pub(crate) fn render_index(token: &str) -> Response {
    let page = include_str!("index.html").replace("{token}", token);
    (SECURITY_HEADERS, [(header::CACHE_CONTROL, "no-store")], Html(page)).into_response()
}

pub(crate) fn serve_asset(path: &str, request_headers: &HeaderMap) -> Response {
    let content_type = match path.rsplit('.').next() {
        Some("js") => "text/javascript; charset=utf-8",
        Some("css") => "text/css; charset=utf-8",
        _ => "image/svg+xml",
    };
    let Some(file) = Assets::get(path) else { return StatusCode::NOT_FOUND.into_response() };
    let etag = format!("\"{}\"", hex::encode(file.metadata.sha256_hash()));
    if request_headers.get(header::IF_NONE_MATCH).is_some_and(|cached_etag| cached_etag == &etag) {
        return StatusCode::NOT_MODIFIED.into_response();
    }
    let headers = [
        (header::CONTENT_TYPE, content_type),
        (header::CACHE_CONTROL, "no-cache"),
        (header::ETAG, &etag),
    ];
    (SECURITY_HEADERS, headers, file.data).into_response()
}
