//! Holds a value against the part of JSON Schema that the OpenAPI document uses.

use serde_json::Value;

/// Stricter than the standard: a field that the schema does not describe is a mismatch too.
#[track_caller]
pub fn assert_valid(document: &Value, schema: &Value, value: &Value) {
    assert!(is_valid(document, schema, value), "{value} does not match {schema}");
}

fn is_valid(document: &Value, schema: &Value, value: &Value) -> bool {
    let list = |value: &Value| value.as_array().cloned().unwrap_or_else(|| vec![value.clone()]);
    let rules = schema.as_object().expect("a schema");
    rules.iter().all(|(keyword, rule)| match keyword.as_str() {
        "$ref" => is_valid(document, document.pointer(&rule.as_str().unwrap()[1..]).unwrap(), value),
        "type" => list(rule).contains(&type_of(value).into()),
        "enum" => list(rule).contains(value),
        "oneOf" => list(rule).iter().filter(|choice| is_valid(document, choice, value)).count() == 1,
        "required" => list(rule).iter().all(|name| value.get(name.as_str().unwrap()).is_some()),
        "items" => value.as_array().into_iter().flatten().all(|item| is_valid(document, rule, item)),
        "properties" => (value.as_object().into_iter().flatten())
            .all(|(name, field)| rule.get(name).is_some_and(|schema| is_valid(document, schema, field))),
        "description" | "format" | "pattern" | "contentEncoding" => true,
        unknown => panic!("the keyword {unknown} is not checked"),
    })
}

fn type_of(value: &Value) -> &'static str {
    match value {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(number) if number.is_f64() => "number",
        Value::Number(_) => "integer",
        Value::String(_) => "string",
        Value::Array(_) => "array",
        Value::Object(_) => "object",
    }
}
