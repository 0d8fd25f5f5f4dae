//! The OpenAPI document. Its paths come from the router's own table; tests hold real answers against its schemas.

use axum::Json;
use serde_json::{Value, json};

use super::PREFIX;
use super::endpoints::{self, Answer, Endpoint};
use super::parameters::{Kind, Parameter};
use super::query::Query;
use super::transfer::JSON_LINES;

const SCHEMAS: &str = include_str!("schemas.json");

pub async fn serve(_: Query) -> Json<Value> {
    let mut paths = json!({});
    for endpoint in endpoints::all() {
        paths[endpoint.path][endpoint.method] = operation(&endpoint);
    }
    let schemas: Value = serde_json::from_str(SCHEMAS).expect("the schemas are a constant, and JSON");
    Json(json!({
        "openapi": "3.1.0",
        "info": { "title": "Holdover admin API", "version": env!("CARGO_PKG_VERSION") },
        "servers": [{ "url": PREFIX }],
        "security": [{ "token": [] }],
        "paths": paths,
        "components": { "schemas": schemas, "securitySchemes": { "token": { "type": "http", "scheme": "bearer" } } },
    }))
}

fn operation(endpoint: &Endpoint) -> Value {
    let mut parameters: Vec<_> = endpoint.input.parameters().map(parameter).collect();
    if endpoint.path.contains("{id}") {
        let schema = json!({ "$ref": "#/components/schemas/Id" });
        parameters.push(json!({ "name": "id", "in": "path", "required": true, "schema": schema }));
    }
    let mut operation = json!({
        "operationId": endpoint.name,
        "summary": endpoint.about,
        "parameters": parameters,
        "responses": {
            "200": { "description": "Success", "content": content(endpoint.answer) },
            "default": { "description": "Failure, and its cause", "content": content(Answer::Json("Problem")) },
        },
    });
    if endpoint.input.takes_lines {
        operation["requestBody"] = json!({ "required": true, "content": content(Answer::Lines) });
    }
    operation
}

fn parameter(parameter: &Parameter) -> Value {
    let schema = match &parameter.kind {
        Kind::Text => json!({ "type": "string", "maxLength": crate::codec::SHORT_MAX }),
        Kind::Flag => json!({ "type": "boolean", "default": false }),
        Kind::Choice(choices) => json!({ "type": "string", "enum": choices }),
        Kind::Number { range, default } => {
            json!({ "type": "integer", "minimum": range.start(), "maximum": range.end(), "default": default })
        }
    };
    let Parameter { name, is_required, about, .. } = parameter;
    json!({ "name": name, "in": "query", "required": is_required, "description": about, "schema": schema })
}

fn content(answer: Answer) -> Value {
    let schema = |name| json!({ "schema": { "$ref": format!("#/components/schemas/{name}") } });
    match answer {
        Answer::Json(name) => json!({ "application/json": schema(name) }),
        Answer::Lines => json!({ JSON_LINES: schema("ExportLine") }),
        Answer::Bytes => json!({ "application/octet-stream": {} }),
    }
}
