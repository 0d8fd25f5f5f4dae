//! The web console: static files, built into the binary, that call the admin API.

use axum::Router;
use axum::http::header;
use axum::routing::get;

/// Nothing is loaded from elsewhere, no inline script runs, and no string can be taken for markup.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
    base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'";
const SCRIPT: &str = "text/javascript; charset=utf-8";

const FILES: [(&str, &str, &str); 11] = [
    ("/", "text/html; charset=utf-8", include_str!("index.html")),
    ("/console/style.css", "text/css; charset=utf-8", include_str!("style.css")),
    ("/console/icon.svg", "image/svg+xml", include_str!("icon.svg")),
    ("/console/main.js", SCRIPT, include_str!("main.js")),
    ("/console/api.js", SCRIPT, include_str!("api.js")),
    ("/console/page.js", SCRIPT, include_str!("page.js")),
    ("/console/format.js", SCRIPT, include_str!("format.js")),
    ("/console/overview.js", SCRIPT, include_str!("overview.js")),
    ("/console/chart.js", SCRIPT, include_str!("chart.js")),
    ("/console/list.js", SCRIPT, include_str!("list.js")),
    ("/console/message.js", SCRIPT, include_str!("message.js")),
];

pub fn router<S: Clone + Send + Sync + 'static>() -> Router<S> {
    FILES.into_iter().fold(Router::new(), |router, (path, content_type, text)| {
        let headers = [
            (header::CONTENT_TYPE, content_type),
            (header::CONTENT_SECURITY_POLICY, POLICY),
            (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
            (header::CACHE_CONTROL, "no-cache"),
        ];
        router.route(path, get(move || std::future::ready((headers, text))))
    })
}
