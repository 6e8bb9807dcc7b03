"""`foveal inspect`: what a checkpoint or a folder holds."""

import json
from collections.abc import Mapping
from typing import Any

from foveal.checkpoint.source import locate
from foveal.families.registry import family_of
from foveal.manifest import is_folder, read_whole_folder, user_path


def describe(model: str, *, revision: str | None, token: str | None, offline: bool) -> dict[str, Any]:
    folder = user_path(model)
    if is_folder(folder):
        manifest = read_whole_folder(folder)
        facts = manifest.model_dump(mode="json", exclude={"files", "special_tokens"})
        return {"kind": "folder", **facts, "bytes": sum(manifest.files.values())}
    checkpoint = locate(model, revision=revision, token=token, offline=offline)
    family = family_of(checkpoint)
    return {
        "kind": "checkpoint",
        "source": checkpoint.name,
        "revision": checkpoint.revision,
        "family": family.name,
        **family.read(checkpoint).manifest_fields(),
    }


def render(facts: Mapping[str, Any], *, as_json: bool) -> str:
    if as_json:
        return json.dumps(facts)
    return "\n".join(f"{name:16}{_phrase(value)}" for name, value in facts.items())


def _phrase(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{name}={inner}" for name, inner in value.items())
    return f"{value:,}" if isinstance(value, int) else "none" if value is None else str(value)
