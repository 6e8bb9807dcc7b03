"""A retriever on transformers' side: its backbone, with the projection where the vocabulary head would be.

That serves both layouts, and lets the backbone give a page the positions that it was trained with.
An embedding model has no projection, so nothing takes the head's place.
"""

from pathlib import Path
from typing import Any

import torch
import transformers as hf

from foveal.checkpoint.lora import PEFT_PREFIX
from foveal.checkpoint.source import Checkpoint
from foveal.families.family import Blueprint
from foveal.manifest import PooledPrompts
from foveal.verify.cases import Case
from foveal.verify.trace import Array
from foveal.verify.transformers_trace import Transformers, TransformersTrace

_HEAD = "lm_head"


class TransformersRetriever(Transformers):
    def __init__(self, checkpoint: Checkpoint, blueprint: Blueprint) -> None:
        assert blueprint.reference and blueprint.retrieval
        self._blueprint, self._prompts = blueprint, blueprint.retrieval
        super().__init__(checkpoint, blueprint.reference, blueprint.vision)

    def _config(self, weights: Path) -> Any:
        config = super()._config(weights)
        self._wrapped = isinstance(config, hf.ColQwen2Config)
        return config.vlm_config if self._wrapped else config

    def _processor_class(self, config: Any) -> Any:
        return hf.ColQwen2Processor if self._wrapped else super()._processor_class(config)

    def _model(self, checkpoint: Checkpoint, config: Any, adapted: bool) -> Any:
        adapter = checkpoint.adapter() if adapted else None
        tensors, changes = (
            self._tensors(checkpoint.shards()),
            self._tensors(list(adapter.files) if adapter else []),
        )
        tensors |= {
            name.replace(".base_layer", ""): changes.pop(name)
            for name in list(changes)
            if ".lora_" not in name
        }
        head = {
            part: tensors.pop(f"{_HEAD}.{part}") for part in ("weight", "bias") if not self._prompts.pooled
        }
        kind = hf.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)]
        model, loaded = kind.from_pretrained(
            None, config=config, state_dict=tensors, dtype=torch.float32, output_loading_info=True
        )
        if missing := set(loaded["missing_keys"]) - {f"{_HEAD}.weight"}:
            raise ValueError(f"it finds no tensor {min(missing)}")
        setattr(model, _HEAD, torch.nn.Linear(*head["weight"].shape[::-1]) if head else torch.nn.Identity())
        getattr(model, _HEAD).load_state_dict(head)
        if changes:
            import peft

            settings = peft.LoraConfig.from_pretrained(checkpoint.root)
            settings.target_modules = sorted({name.partition(".lora_")[0] for name in changes})
            settings.modules_to_save = settings.exclude_modules = None
            peft.inject_adapter_in_model(settings, model)
            if unused := peft.set_peft_model_state_dict(model, changes).unexpected_keys:
                raise ValueError(f"it has no place for {min(unused)}")
        return model.eval()

    def _tensors(self, files: list[Path]) -> dict[str, Any]:
        """By the backbone's names."""
        naming, projection = self._blueprint.naming, self._blueprint.names.head
        tensors = {}
        for file in files:
            for stored, tensor in hf.modeling_utils.load_state_dict(str(file)).items():
                name = naming.own(stored.removeprefix(PEFT_PREFIX))
                if name.startswith(f"{projection}."):
                    tensors[_HEAD + name.removeprefix(projection)] = tensor
                elif not naming.skips(name):
                    tensors[name] = tensor
        return tensors

    def trace(self, case: Case) -> TransformersTrace:
        pictures, prompts = list(case.pictures), self._prompts
        if prompts.pooled:
            return _VectorTrace(self.model, self._pooled_inputs(case, prompts.pooled), kept=slice(-1, None))
        if not self._wrapped:  # colpali-engine's layout does not hold its prompts
            text = prompts.page if pictures else prompts.before_query + case.question + prompts.after_query
            inputs = self.processor(text=[text], images=pictures or None, return_tensors="pt")
        elif pictures:
            inputs = self.processor(images=pictures)
            inputs["pixel_values"] = inputs["pixel_values"][0]
            inputs["mm_token_type_ids"] = (inputs["input_ids"] == self.processor.image_token_id).int()
        else:
            inputs = self.processor(text=[case.question])
        return _VectorTrace(self.model, inputs, kept=slice(None))

    def _pooled_inputs(self, case: Case, form: PooledPrompts) -> Any:
        """The case in the checkpoint's own chat template, with the instruction that Foveal chose for it."""
        instruction = form.instructions["document" if case.pictures else "query"]
        part = {"type": "image"} if case.pictures else {"type": "text", "text": case.question}
        messages = [
            {"role": "system", "content": [{"type": "text", "text": instruction}]},
            {"role": "user", "content": [part]},
        ]
        text = self.processor.apply_chat_template(
            messages, chat_template=self._template, add_generation_prompt=True, tokenize=False
        )
        return self.processor(text=[text], images=list(case.pictures) or None, return_tensors="pt")


class _VectorTrace(TransformersTrace):
    def __init__(self, model: Any, inputs: Any, kept: slice) -> None:
        super().__init__(model, inputs)
        self._kept = kept  # the tokens whose vectors the model gives

    def _run(self, inputs: dict[str, Any]) -> tuple[Array, list[int]]:
        with torch.no_grad():
            return torch.nn.functional.normalize(self._model(**inputs).logits[0, self._kept]).numpy(), []
