"""The graphs that one part of a model becomes: one for each bucket, or for each type of activations."""

from typing import Any

from foveal import manifest
from foveal.buckets import Buckets, partition_of
from foveal.compiler.parts import Part
from foveal.compiler.recipe import Recipe
from foveal.errors import RequestError
from foveal.families.family import Blueprint, Vision
from foveal.progress import log

Settings = dict[str, Any]


def variants(part: Part, blueprint: Blueprint, recipe: Recipe) -> dict[str, Settings]:
    """The file name of each variant, and its options for `Graph`."""
    if recipe.buckets is None:
        overflows = part.file == manifest.VISION and part.form == "cuda"
        return {part.file: {}} | ({manifest.WIDE_VISION: {"wide": True}} if overflows else {})
    if blueprint.vision and part.file == manifest.VISION:
        named = _of_tower(blueprint.vision, recipe.buckets)
    elif part.file == manifest.EMBEDDING:
        counts = {recipe.buckets.prefill_chunk, recipe.buckets.batch_sizes[-1]}
        named = {str(count): {"kind": "embedding", "tokens": count} for count in sorted(counts)}
    else:
        named = _of_stage(part.stage, recipe.buckets, decodes=not blueprint.retrieval)
    stem = part.file.removesuffix(".onnx")
    return {f"{stem}.{name}.onnx": {"settings": settings} for name, settings in named.items()}


def _of_tower(vision: Vision, buckets: Buckets) -> dict[str, Settings]:
    if vision.sizes:
        if "vision_buckets" in buckets.model_fields_set:
            log.warning(
                "This model's vision encoder has fixed input sizes of its own, so --vision-buckets changes "
                "nothing."
            )
    elif odd := [rows for rows in buckets.vision_buckets if rows % vision.joined]:
        raise RequestError(
            f"A vision bucket of {odd[0]} patches holds no whole number of visual tokens. "
            f"Give --vision-buckets multiples of {vision.joined}."
        )
    sizes = vision.sizes or {rows: rows // vision.joined for rows in buckets.vision_buckets}
    return {str(rows): {"kind": "vision", "rows": rows, "tokens": tokens} for rows, tokens in sizes.items()}


def _of_stage(stage: int, buckets: Buckets, *, decodes: bool) -> dict[str, Settings]:
    steps = {"prefill": {"kind": "prefill", "batch": 1, "tokens": buckets.prefill_chunk}}
    for size in buckets.batch_sizes if decodes else ():
        steps[f"decode.{size}"] = {"kind": "decode", "batch": size, "tokens": 1}
    return {
        f"{name}.{context}": step
        | {"stage": stage, "context": context, "partition": partition_of(context), "blocks": buckets.blocks}
        for context in buckets.context_buckets
        for name, step in steps.items()
    }
