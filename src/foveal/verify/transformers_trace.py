"""transformers' side: the checkpoint's own classes in float32, with no remote code."""

import inspect
import io
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers as hf
from transformers.video_utils import read_video_pyav

from foveal.checkpoint.lora import ADAPTER_CONFIG
from foveal.checkpoint.source import Checkpoint
from foveal.checkpoint.text import read_chat_template
from foveal.errors import ModelError
from foveal.families.family import ReferenceForm, Vision
from foveal.media.outline import Kind
from foveal.verify.cases import FPS, MAX_TOKENS, Case
from foveal.verify.trace import Array, Outputs


class Transformers:
    def __init__(self, checkpoint: Checkpoint, form: ReferenceForm, vision: Vision | None) -> None:
        self.name = f"transformers {hf.__version__}"
        self._form, self._vision = form, vision
        self._template = read_chat_template(checkpoint)
        checkpoint.shards()  # downloads them
        hf.logging.set_verbosity_error()
        hf.logging.disable_progress_bar()
        try:
            self._load(checkpoint, adapted=checkpoint.adapter() is not None)
        except (ImportError, OSError, ValueError, RuntimeError, KeyError, TypeError) as error:
            reason = " ".join(str(error).split())
            raise ModelError(f"{self.name} cannot load {checkpoint.name}: {reason:.400}") from error

    def _config(self, weights: Path) -> Any:
        stated = dict(self._form.config or {})
        return hf.AutoConfig.for_model(**stated) if stated else hf.AutoConfig.from_pretrained(weights)

    def _processor_class(self, config: Any) -> Any:
        """A model without a processor of its own names another's in its files."""
        return hf.PROCESSOR_MAPPING.get(type(config), hf.AutoProcessor)

    def _model(self, checkpoint: Checkpoint, config: Any, adapted: bool) -> Any:
        kind = hf.AutoModelForImageTextToText if self._vision else hf.AutoModelForCausalLM
        with _without_adapter(checkpoint.layers()[-1].root) as base:
            model, loaded = kind.from_pretrained(
                base,
                config=config,
                dtype=torch.float32,
                key_mapping=dict(self._form.renames) or None,
                output_loading_info=True,
                trust_remote_code=False,
            )
        if loaded["missing_keys"]:  # it would have filled them with random values
            raise ValueError(f"it finds no tensor {min(loaded['missing_keys'])}")
        # Plain greedy decoding, whatever else the checkpoint asks for.
        own = model.generation_config
        model.generation_config = hf.GenerationConfig(
            eos_token_id=own.eos_token_id, pad_token_id=own.pad_token_id, **self._form.generation
        )
        if adapted:
            from peft import PeftModel

            PeftModel.from_pretrained(model, checkpoint.root).eval()  # changes the model in place
        return model

    def _load(self, checkpoint: Checkpoint, adapted: bool) -> None:
        weights = checkpoint.layers()[-1].root
        config = self._config(weights)
        self.model = self._model(checkpoint, config, adapted)

        def owner(*names: str) -> Any:
            return next((each.root for each in checkpoint.layers() if any(map(each.file, names))), weights)

        self.tokenizer = hf.AutoTokenizer.from_pretrained(
            owner("tokenizer.json"), config=config, trust_remote_code=False
        )
        if self._vision:
            files = owner("preprocessor_config.json", "processor_config.json")
            self.processor = self._processor_class(config).from_pretrained(files, trust_remote_code=False)
            # Its default resizer rounds a little differently from Pillow.
            self.processor.image_processor = hf.AutoImageProcessor.from_pretrained(
                files, backend="pil", **self._form.image_options
            )
            videos = getattr(self.processor, "video_processor", None)
            if videos and type(videos).sample_frames is hf.BaseVideoProcessor.sample_frames:
                videos.num_frames = None  # the general rule takes either this or a rate

    def trace(self, case: Case) -> "TransformersTrace | None":
        """None if transformers cannot show this model such media."""
        if self._vision is None:
            text = self._render(self.tokenizer, case.question) if self._template else case.question
            return TransformersTrace(
                self.model, self.tokenizer(text, add_special_tokens=not self._template, return_tensors="pt")
            )
        if case.video and not hasattr(self.processor, "video_processor"):
            return None
        kinds: list[Kind] = ["video" if each is case.video else "image" for each in case.media]
        parts = [self._vision.inputs.part(kind) if self._form.own_parts else {"type": kind} for kind in kinds]
        # A processor would rewrite the parts of a template that takes only its own form.
        renderer = self.tokenizer if self._form.own_parts else self.processor
        text = self._render(renderer, [*parts, {"type": "text", "text": case.question}])
        media: dict[str, Any] = {"images": list(case.pictures)} if case.pictures else {}
        if case.video:
            frames, facts = read_video_pyav(
                io.BytesIO(case.video), lambda metadata: np.arange(metadata.total_num_frames)
            )
            media |= {"videos": [frames], "video_metadata": [facts], "do_sample_frames": True, "fps": FPS}
        inputs = self.processor(text=[text], add_special_tokens=False, return_tensors="pt", **media)
        return TransformersTrace(self.model, inputs)

    def _render(self, renderer: Any, content: Any) -> str:
        own = {} if renderer.chat_template and not self._form.own_parts else {"chat_template": self._template}
        messages = [{"role": "user", "content": content}]
        return str(renderer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False, **own))


@contextmanager
def _without_adapter(root: Path) -> Iterator[Path]:
    """transformers would apply an adapter that it finds, and leave out DoRA's magnitudes."""
    if not (root / ADAPTER_CONFIG).exists():
        yield root
        return
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as links:
        for path in set(root.iterdir()) - {root / ADAPTER_CONFIG}:
            try:
                Path(links, path.name).symlink_to(path)
            except OSError:  # Windows lets few users make links
                if path.is_file():
                    shutil.copyfile(path, Path(links, path.name))
        yield Path(links)


class TransformersTrace:
    def __init__(self, model: Any, inputs: Any) -> None:
        self._model = model
        self._inputs = {name: value for name, value in inputs.items() if isinstance(value, torch.Tensor)}
        if "token_type_ids" not in inspect.signature(model.forward).parameters:
            self._inputs.pop("token_type_ids", None)
        self._key = next((name for name in self._inputs if name.startswith("pixel_values")), None)
        self.ids: list[int] = inputs["input_ids"][0].tolist()
        self._places = self._places_of_pixels()
        self.pixels: Array = (
            self._inputs[self._key].numpy().ravel()[self._places] if self._key else np.empty(0)
        )

    def _places_of_pixels(self) -> Array | slice:
        """Where Foveal's values lie among the processor's.

        A processor that gives `image_sizes` pads pictures to one size, while Foveal cuts each into patches.
        One that gives each patch's position pads the lists of patches, and puts the padding at -1.
        """
        for name in self._inputs.keys() & {"image_position_ids", "video_position_ids"}:
            is_real = (self._inputs[name][..., :1] >= 0).expand(self._inputs[str(self._key)].shape)
            return np.flatnonzero(is_real.numpy())
        if self._key is None or "image_sizes" not in self._inputs:
            return slice(None)
        pixels, patch = self._inputs[self._key], self._model.config.vision_config.patch_size
        pictures = zip(
            np.arange(pixels.numel()).reshape(pixels.shape), self._inputs["image_sizes"].tolist(), strict=True
        )
        return np.concatenate(
            [
                each[:, :height, :width]
                .reshape(3, height // patch, patch, -1, patch)
                .transpose(1, 3, 0, 2, 4)
                .ravel()
                for each, (height, width) in pictures
            ]
        )

    def outputs(self, pixels: Array, rows: Array) -> Outputs:
        inputs, features = dict(self._inputs), list[Any]()
        if self._key:
            values = inputs[self._key].numpy().flatten()
            values[self._places] = pixels
            inputs[self._key] = torch.from_numpy(values).reshape(inputs[self._key].shape)

        def record(decoder: Any, arguments: Any, named: dict[str, Any]) -> None:
            """The decoder's inputs have the same form in every family, unlike the encoders' outputs."""
            if self._key and not features:
                features.extend(
                    [named["inputs_embeds"][0, rows], *(named.get("deepstack_visual_embeds") or ())]
                )

        with self._model.get_decoder().register_forward_pre_hook(record, with_kwargs=True):
            logits, tokens = self._run(inputs)
        return Outputs(torch.cat(features, dim=1).numpy() if features else np.empty(0), logits, tokens)

    def _run(self, inputs: dict[str, Any]) -> tuple[Array, list[int]]:
        output = self._model.generate(
            **inputs, max_new_tokens=MAX_TOKENS, output_logits=True, return_dict_in_generate=True
        )
        return torch.cat(output.logits).numpy(), output.sequences[0, len(self.ids) :].tolist()
