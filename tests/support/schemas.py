"""JSON schemas for constrained answers."""


def record(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


WORD = {"type": "string", "maxLength": 12}


SCHEMAS = [
    record(name=WORD, open={"type": "boolean"}, hour={"type": "integer", "minimum": 0, "maximum": 23}),
    {"type": "array", "items": {"enum": ["red", "초록 🙂", 3, None]}, "minItems": 2, "maxItems": 4},
    record(
        code={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"}, day={"type": "string", "format": "date"}
    ),
    record(lines={"type": "array", "items": {"$ref": "#/$defs/line"}, "maxItems": 2})
    | {"$defs": {"line": record(item=WORD, price={"type": "number", "minimum": 0, "maximum": 99})}},
    {"anyOf": [record(a={"const": 'say "hi"\n<|im_end|><image>'}), WORD]},
]
