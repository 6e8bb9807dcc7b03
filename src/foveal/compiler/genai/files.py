"""Which models onnxruntime-genai can run, and the files that describe one to it."""

import json
import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from foveal import manifest
from foveal.architecture import CONV_STATE, MATRIX_STATE
from foveal.checkpoint.source import Checkpoint
from foveal.checkpoint.tensors import AssumedTensors
from foveal.compiler.genai import graphs
from foveal.errors import ModelError
from foveal.families.family import Blueprint, Family
from foveal.families.genai import GenaiVision
from foveal.graph.builder import Graph
from foveal.manifest import GENAI_CONFIG, GENAI_PROCESSOR, GENAI_TOKENIZER
from foveal.progress import log
from foveal.prompt.tokenizer import required_id

_MAX_LENGTH = 4096  # the default; onnxruntime-genai allocates the KV cache for this length at the start


@dataclass(frozen=True)
class Genai:
    type: str
    blueprint: Blueprint
    vision: GenaiVision | None

    @classmethod
    def of(cls, family: Family, blueprint: Blueprint) -> "Genai":
        """Refuses a model that would not run there as it does here."""
        cannot = "onnxruntime-genai cannot run this model"
        if blueprint.decoder.rope_steps:
            raise ModelError(
                f"{cannot}: its rotary base depends on the prompt's length, which onnxruntime-genai does "
                "not pass to the graph. Choose another target."
            )
        if blueprint.splits:
            raise ModelError("A folder for onnxruntime-genai has one decoder graph. Leave --stages out.")
        if blueprint.vision is None or blueprint.text_only:
            return cls(family.genai_text_type, blueprint.decoder_alone(), None)
        if family.genai is None:
            raise ModelError(
                f"{cannot}: none of its processors prepares images and marks them in a prompt as "
                f"{family.name} needs. Add --text-only for the decoder alone, or choose another target."
            )
        vision = family.genai(blueprint.vision.inputs)
        return cls(vision.type, blueprint, vision)

    def add_tokens(self, tokenizer: Any) -> None:
        if self.vision and self.vision.added_tokens:
            tokenizer.add_special_tokens(list(self.vision.added_tokens))
            if max(map(tokenizer.token_to_id, self.vision.added_tokens)) >= self.blueprint.decoder.vocabulary:
                raise ModelError(
                    "onnxruntime-genai needs tokens of its own for images, and the model's vocabulary has "
                    "no unused ids for them. Add --text-only, or choose another target."
                )

    def write(
        self,
        folder: Path,
        checkpoint: Checkpoint,
        tokenizer: Any,
        stops: Sequence[int],
        sampling: Mapping[str, float],
    ) -> None:
        """`folder` already holds the graphs for the CPU."""
        for name, build in self._builders(folder, tokenizer).items():
            build(graph := Graph(folder / _genai_file(name), AssumedTensors(), "f32", "cpu"))
            graph.save()
        settings = {
            GENAI_CONFIG: {"model": self._model(tokenizer, stops), "search": self._search(sampling)},
            GENAI_TOKENIZER: self._tokenizer_settings(checkpoint),
        }
        if self.vision:
            steps = [{"name": kind, "type": kind, "attrs": attrs} for kind, attrs in self.vision.steps]
            transforms = [{"operation": step} for step in steps]
            settings[GENAI_PROCESSOR] = {"processor": {"name": self.type, "transforms": transforms}}
        for name, content in settings.items():
            (folder / name).write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
        if named := checkpoint.file("special_tokens_map.json"):
            shutil.copyfile(named, folder / named.name)

    def _builders(self, folder: Path, tokenizer: Any) -> dict[str, Callable[[Graph], None]]:
        config, shape = self.blueprint.decoder, self.blueprint.shape
        width, from_ids = shape.feature_width, self.vision is None
        decoder = partial(graphs.decoder, folder=folder, config=config, shape=shape, from_ids=from_ids)
        if self.vision is None:
            return {manifest.DECODER: decoder}
        visual_ids = [required_id(tokenizer, token) for token in self.vision.visual_tokens]
        return {
            manifest.VISION: partial(graphs.vision, folder=folder, form=self.vision, width=width),
            manifest.EMBEDDING: partial(
                graphs.embedding,
                folder=folder,
                visual_ids=visual_ids,
                width=width,
                vocabulary=config.vocabulary,
            ),
            manifest.DECODER: decoder,
        }

    def _model(self, tokenizer: Any, stops: Sequence[int]) -> dict[str, Any]:
        shape = self.blueprint.shape
        if not stops:
            raise ModelError("onnxruntime-genai needs an eos_token_id. Add one to generation_config.json.")
        states = dict(zip(("key", "value"), manifest.cache_names("%d"), strict=True))
        if shape.is_recurrent:
            states["conv"] = manifest.state_names("%d", CONV_STATE)
            states["recurrent"] = manifest.state_names("%d", MATRIX_STATE)
        first = "inputs_embeds" if self.vision else "input_ids"
        model = {
            "type": self.type,
            "vocab_size": shape.vocabulary,
            "context_length": shape.context,
            "bos_token_id": stops[0],  # required, and never added to a prompt
            "eos_token_id": stops,
            "pad_token_id": stops[0],
            "decoder": {
                "filename": _genai_file(manifest.DECODER),
                "session_options": {"provider_options": []},
                "hidden_size": shape.feature_width,  # DeepStack's features ride beside each embedding
                "head_size": shape.head_size,
                "num_attention_heads": shape.heads,
                "num_key_value_heads": shape.kv_heads,
                "num_hidden_layers": shape.layers,
                "inputs": _roles(first, "attention_mask", "position_ids")
                | {f"past_{role}_names": past for role, (past, _) in states.items()},
                "outputs": _roles("logits")
                | {f"present_{role}_names": present for role, (_, present) in states.items()},
            },
        }
        if self.vision is None:
            return model
        return model | {
            # With three position axes it masks padding anywhere in a prompt, so no text may have this id.
            **({"pad_token_id": shape.vocabulary} if self.blueprint.decoder.rope.axis_count > 1 else {}),
            **{key: required_id(tokenizer, token) for key, token in self.vision.named_tokens.items()},
            "embedding": {
                "filename": _genai_file(manifest.EMBEDDING),
                "inputs": _roles("input_ids", "image_features"),
                "outputs": _roles("inputs_embeds"),
            },
            "vision": {
                "filename": _genai_file(manifest.VISION),
                "config_filename": GENAI_PROCESSOR,
                "outputs": _roles("image_features"),
                **self.vision.settings,
            },
        }

    def _search(self, sampling: Mapping[str, float]) -> dict[str, Any]:
        if sampling.get("min_p"):
            log.warning("The checkpoint samples with min_p, which onnxruntime-genai lacks.")
        drawn = sampling["temperature"] > 0
        names = ("temperature", "top_k", "top_p", "repetition_penalty") if drawn else ("repetition_penalty",)
        return {
            "max_length": min(self.blueprint.decoder.context, _MAX_LENGTH),
            "past_present_share_buffer": True,
            "do_sample": drawn,
            **{name: sampling[name] for name in names if name in sampling},
        }

    def _tokenizer_settings(self, checkpoint: Checkpoint) -> dict[str, Any]:
        """The checkpoint's settings without its template, which would override the folder's own."""
        settings = {"tokenizer_class": "TokenizersBackend"} | checkpoint.json("tokenizer_config.json")
        settings.pop("chat_template", None)
        if (
            self.blueprint.text.split_rule
        ):  # it lacks the family's class, and reads the rule in tokenizer.json
            settings["tokenizer_class"] = "Qwen2Tokenizer"
        return settings


def _genai_file(graph: str) -> str:
    return f"genai.{graph}"


def _roles(*names: str) -> dict[str, str]:
    """genai_config.json maps each role to a name in the graph, and ours are the roles' own names."""
    return {name: name for name in names}
