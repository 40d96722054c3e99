//! Generates the API's OpenAPI document from the operation registry.

use midwatch_api::{Error, VERSION};
use midwatch_runtime::operation::OperationSpec;
use schemars::SchemaGenerator;
use schemars::generate::SchemaSettings;
use serde_json::{Map, Value, json};

use crate::operation_registry::list_operations;

const API_DESCRIPTION: &str = "Each operation is a POST of one JSON object. Streams are also served to a GET, \
                     as server-sent events that resume from `Last-Event-ID`. The home's Unix socket \
                     needs no token.";

/// Generates the OpenAPI 3.1 document of all operations.
pub fn generate_openapi() -> Value {
    // A field with a default is optional in a request but required in a reply, so each has a
    // generator.
    let settings = SchemaSettings::draft2020_12();
    let mut requests = create_generator(settings.clone(), "/components/schemas/Input");
    let mut replies = create_generator(settings.for_serialize(), "/components/schemas");
    let error_response = json!({
        "description": "A refusal or a failure, which `code` names",
        "content": { "application/json": { "schema": replies.subschema_for::<Error>() } },
    });
    let paths: Map<_, _> = list_operations()
        .map(|operation| operation.spec)
        .map(|spec| {
            let request = (spec.request_schema)(&mut requests).into();
            let reply = (spec.reply_schema)(&mut replies).into();
            (format!("/v1/{}", spec.name), build_path_item(spec, &request, &reply))
        })
        .collect();
    let inputs = requests.take_definitions(true).into_iter();
    let mut schemas = replies.take_definitions(true);
    schemas.extend(inputs.map(|(name, schema)| (format!("Input{name}"), schema)));
    let mut document = json!({
        "openapi": "3.1.0",
        "info": { "title": "Midwatch", "version": VERSION, "description": API_DESCRIPTION },
        "security": [{ "bearer": [] }],
        "paths": paths,
        "components": {
            "schemas": schemas,
            "responses": { "Refusal": error_response },
            "securitySchemes": { "bearer": { "type": "http", "scheme": "bearer" } },
        },
    });
    normalize_references(&mut document);
    document
}

fn create_generator(settings: SchemaSettings, path: &'static str) -> SchemaGenerator {
    settings.with(|settings| settings.definitions_path = path.into()).into_generator()
}

/// Rewrites `Input/NAME` references to `InputNAME`, since OpenAPI has no nested schema paths. Also
/// wraps a `$ref` that has sibling `properties` in an `allOf`, since client generators ignore the
/// siblings of a `$ref`.
fn normalize_references(json: &mut Value) {
    match json {
        Value::Array(items) => items.iter_mut().for_each(normalize_references),
        Value::Object(fields) => {
            fields.values_mut().for_each(normalize_references);
            if let Some(Value::String(target)) = fields.get_mut("$ref") {
                *target = target.replace("/Input/", "/Input");
            }
            if fields.contains_key("properties")
                && let Some(target) = fields.remove("$ref")
            {
                fields.insert("allOf".into(), json!([{ "$ref": target }]));
            }
        }
        _ => {}
    }
}

fn build_path_item(spec: &OperationSpec, request: &Value, reply: &Value) -> Value {
    let operation = |id: String, reply: Value| {
        json!({
            "operationId": id,
            "tags": [spec.name.split('.').next()],
            "description": request["description"],
            "responses": { "200": reply, "default": { "$ref": "#/components/responses/Refusal" } },
        })
    };
    let (content_type, description) = if spec.is_streaming {
        ("application/x-ndjson", "Lines, each of this schema")
    } else {
        ("application/json", "The reply")
    };
    let response =
        json!({ "description": description, "content": { content_type: { "schema": reply } } });
    let mut path = json!({ "post": operation(spec.name.into(), response) });
    path["post"]["requestBody"] =
        json!({ "required": true, "content": { "application/json": { "schema": request } } });
    if spec.is_streaming {
        let events = json!({
            "description": "An event for each line that a POST would give, with its `seq` as the id",
            "content": { "text/event-stream": {} },
        });
        path["get"] = operation(format!("{}.events", spec.name), events);
        path["get"]["parameters"] = list_query_parameters(request).collect();
    }
    path
}

fn list_query_parameters(request: &Value) -> impl Iterator<Item = Value> {
    let required = request["required"].as_array();
    request["properties"].as_object().into_iter().flatten().map(move |(name, schema)| {
        let is_required =
            required.is_some_and(|names| names.iter().any(|required_name| required_name == name));
        json!({ "name": name, "in": "query", "required": is_required, "schema": schema })
    })
}
