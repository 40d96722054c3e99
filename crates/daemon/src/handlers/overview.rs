//! Handlers of the operations that the overview and the dashboard use.

use std::sync::Arc;
use std::time::Duration;

use futures_util::Stream;
use futures_util::stream::unfold;
use midwatch_api::Result;
use midwatch_api::inbox::Item;
use midwatch_api::listener::Listen;
use midwatch_api::ops::clamp_page_size;
use midwatch_api::overview::{
    ChangeNotification, GetLink, GetOverview, Link, Node, OpenItem, Overview, ParseMarkdown,
    WatchChanges,
};
use midwatch_api::page::PageRequest;
use midwatch_auth::Caller;
use midwatch_dashboard::markdown;
use midwatch_runtime::operation::{Handler, Route, StreamHandler};
use midwatch_runtime::run_blocking;
use midwatch_session::link::encode_message;

use crate::daemon::Daemon;
use crate::run_summaries::{self, RunFilter};

pub(crate) const ROUTES: &[Route<Daemon>] = &[
    Route::unary::<GetOverview>(),
    Route::streaming::<WatchChanges>(),
    Route::unary::<GetLink>(),
    Route::unary::<ParseMarkdown>(),
];

/// The minimum time between two notifications, which coalesces a burst of commits.
const MIN_NOTIFICATION_INTERVAL: Duration = Duration::from_millis(25);

impl Handler<GetOverview> for Daemon {
    async fn handle(self: Arc<Self>, request: GetOverview, _: Caller) -> Result<Overview> {
        let limit = clamp_page_size(request.limit);
        self.runtime.store.read(|db| {
            let items = self.runtime.list_inbox_items(db, None, PageRequest::with_limit(limit))?;
            let to_open_item = |item: Item| {
                let answers = item.subject.list_answers().into_iter().map(str::to_owned).collect();
                OpenItem { item, answers }
            };
            Ok(Overview {
                inbox_count: self.runtime.count_inbox_items(db)? as usize,
                inbox: items.into_iter().map(to_open_item).collect(),
                running: run_summaries::list_newest(db, RunFilter::Running, limit)?,
                finished: run_summaries::list_newest(db, RunFilter::Finished, limit)?,
            })
        })
    }
}

impl StreamHandler<WatchChanges> for Daemon {
    fn stream(
        self: Arc<Self>,
        _: WatchChanges,
        _: Caller,
    ) -> Result<impl Stream<Item = Result<Vec<u8>>> + Send + 'static> {
        let mut commits = self.runtime.store.subscribe_to_commits();
        commits.mark_changed();
        Ok(unfold((commits, Duration::ZERO), async |(mut commits, delay)| {
            tokio::time::sleep(delay).await;
            commits.changed().await.ok()?;
            let version = *commits.borrow_and_update();
            Some((
                Ok(encode_message(&ChangeNotification { version })),
                (commits, MIN_NOTIFICATION_INTERVAL),
            ))
        }))
    }
}

impl Handler<GetLink> for Daemon {
    async fn handle(self: Arc<Self>, _: GetLink, _: Caller) -> Result<Link> {
        let base = self.listen(Listen::default())?.url;
        Ok(Link { url: format!("{base}/?token={}", self.login_tokens.issue()?) })
    }
}

impl Handler<ParseMarkdown> for Daemon {
    async fn handle(self: Arc<Self>, request: ParseMarkdown, _: Caller) -> Result<Vec<Vec<Node>>> {
        run_blocking(move || Ok(request.texts.iter().map(|text| markdown::parse(text)).collect()))
            .await
    }
}
