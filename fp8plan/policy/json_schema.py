"""Generates the JSON Schema of a policy file. It accepts the shorthands, and each value's canonical spelling."""

import json
from typing import Any

from pydantic.json_schema import GenerateJsonSchema

from fp8plan.policy.loader import PRESETS
from fp8plan.policy.schema import PolicyFile

_SHORTHAND_FIELDS = {"Matmul": "output", "Match": "name"}
"""For each section that can be written as a single value: the field whose type that value has."""


class _EditorSchemaGenerator(GenerateJsonSchema):
    """Omits field titles and defaults, and accepts a single value wherever the loader wraps one in a list."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def default_schema(self, schema: Any) -> Any:
        return self.generate_inner(schema["schema"])

    def function_before_schema(self, schema: Any) -> Any:
        json_schema = super().function_before_schema(schema)
        if json_schema.get("type") == "array":
            return {"anyOf": [json_schema["items"], json_schema]}
        return json_schema


def generate_json_schema() -> str:
    """Return the text of docs/policy.schema.json."""
    schema = PolicyFile.model_json_schema(schema_generator=_EditorSchemaGenerator)
    definitions = schema["$defs"]
    for section_name, field_name in _SHORTHAND_FIELDS.items():
        section_schema = definitions[section_name]
        shorthand_schema = section_schema["properties"][field_name]["anyOf"][0]  # the other alternative is null
        definitions[section_name] = {"anyOf": [shorthand_schema, section_schema]}
    schema["properties"]["extends"]["examples"] = list(PRESETS)
    header = {
        "$schema": _EditorSchemaGenerator.schema_dialect,
        "title": "fp8plan policy",
        "description": "See docs/policies.md.",
    }
    body = {key: value for key, value in schema.items() if key not in header}
    return json.dumps(header | body, indent=2)
