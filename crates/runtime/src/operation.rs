//! The contract between a service that handles an operation and the daemon that routes calls to it.

use std::sync::Arc;

use futures_util::future::BoxFuture;
use futures_util::stream::BoxStream;
use futures_util::{FutureExt, Stream, StreamExt};
use midwatch_api::ops::{Access, Operation};
use midwatch_api::{Context, Result};
use midwatch_auth::Caller;
use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde_json::value::{RawValue, to_raw_value};

use crate::config::with_config_snapshot;
use crate::request::decode_request;

/// A service that handles the operation `O`.
pub trait Handler<O: Operation> {
    /// Executes `request`. The daemon has checked `caller` against the operation's [`Access`].
    fn handle(
        self: Arc<Self>,
        request: O,
        caller: Caller,
    ) -> impl Future<Output = Result<O::Reply>> + Send;
}

/// A service that handles an operation whose reply is a stream of lines, each an `O::Reply`.
pub trait StreamHandler<O: Operation> {
    /// Returns chunks, each of one or more whole lines.
    fn stream(
        self: Arc<Self>,
        request: O,
        caller: Caller,
    ) -> Result<impl Stream<Item = Result<Vec<u8>>> + Send + 'static>;
}

/// The name, access rule and schemas of an operation.
#[derive(Debug)]
pub struct OperationSpec {
    /// The last segment of the operation's URL.
    pub name: &'static str,
    /// Who may call the operation.
    pub access: Access,
    /// Whether the reply is a stream of lines, each of which has the reply's schema.
    pub is_streaming: bool,
    /// Generates the schema of the request in full, never a reference to it.
    pub request_schema: fn(&mut SchemaGenerator) -> Schema,
    /// Generates the schema of the reply.
    pub reply_schema: fn(&mut SchemaGenerator) -> Schema,
}

impl OperationSpec {
    const fn new<O: Operation>(streams: bool) -> Self {
        let (request, reply) =
            (<O as JsonSchema>::json_schema, SchemaGenerator::subschema_for::<O::Reply>);
        Self {
            name: O::NAME,
            access: O::ACCESS,
            is_streaming: streams,
            request_schema: request,
            reply_schema: reply,
        }
    }

    /// Returns the doc comment of the request's type.
    pub fn generate_description(&self) -> String {
        let schema = (self.request_schema)(&mut SchemaGenerator::default());
        schema.get("description").and_then(|text| text.as_str()).unwrap_or_default().to_owned()
    }
}

/// An encoded reply.
pub enum EncodedReply {
    /// One JSON value.
    Unary(Box<RawValue>),
    /// Chunks of JSON lines.
    Lines(BoxStream<'static, Result<Vec<u8>>>),
}

/// The execution of a decoded request.
pub type PendingReply = BoxFuture<'static, Result<EncodedReply>>;

/// An operation, bound to its handler in the service `S`.
pub struct Route<S> {
    /// The operation.
    pub spec: OperationSpec,
    /// Decodes a request, and returns the future that executes it.
    pub start: fn(Arc<S>, Caller, &[u8]) -> Result<PendingReply>,
}

impl<S: 'static> Route<S> {
    /// Routes an operation that has one reply.
    pub const fn unary<O: Operation<Reply: Send>>() -> Self
    where
        S: Handler<O>,
    {
        Self {
            spec: OperationSpec::new::<O>(false),
            start: |service, caller, request| {
                let reply =
                    with_config_snapshot(service.handle(decode_request::<O>(request)?, caller));
                let encode = |reply| {
                    to_raw_value(&reply).context("encode the reply").map(EncodedReply::Unary)
                };
                Ok(reply.map(move |reply| reply.and_then(encode)).boxed())
            },
        }
    }

    /// Routes an operation whose reply is a stream.
    pub const fn streaming<O: Operation>() -> Self
    where
        S: StreamHandler<O>,
    {
        Self {
            spec: OperationSpec::new::<O>(true),
            start: |service, caller, request| {
                let lines = service.stream(decode_request::<O>(request)?, caller)?.boxed();
                Ok(std::future::ready(Ok(EncodedReply::Lines(lines))).boxed())
            },
        }
    }
}
