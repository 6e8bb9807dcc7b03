"""transformers in float32. It resizes with Pillow, unless a test asks for its own frame resizer."""

from contextlib import nullcontext
from unittest import mock

import av
import numpy as np
import torch
import transformers as hf
from PIL import Image
from transformers.image_processing_backends import TorchvisionBackend
from transformers.video_utils import VideoMetadata

from tests.support.films import every_frame


def user_turn(text, pictures=(), videos=()):
    parts = [{"type": "image", "image": picture} for picture in pictures]
    parts += [{"type": "video", "video": video} for video in videos]
    return {"role": "user", "content": [*parts, {"type": "text", "text": text}]}


def video_inputs(paths):
    """Every frame, for the processor to sample from."""
    videos, facts = [every_frame(path) for path in paths], []
    for path, frames in zip(paths, videos, strict=True):
        with av.open(path) as container:
            rate = float(container.streams.video[0].average_rate)
        facts.append(VideoMetadata(total_num_frames=len(frames), fps=rate, duration=len(frames) / rate))
    return {"videos": videos, "video_metadata": facts, "do_sample_frames": True}


def resize_with_pillow(self, image, size, resample, **options):
    """transformers has no Pillow processor for video, so this takes the place of torchvision's one call."""
    frames = image.reshape(-1, *image.shape[-3:]).permute(0, 2, 3, 1).numpy()
    resized = np.stack(
        [Image.fromarray(frame).resize((size.width, size.height), resample) for frame in frames]
    )
    return (
        torch.tensor(resized)
        .permute(0, 3, 1, 2)
        .reshape(*image.shape[:-2], size.height, size.width)
        .contiguous()
    )


class Oracle:
    def __init__(self, checkpoint):
        self.sees = hasattr(hf.AutoConfig.from_pretrained(checkpoint), "vision_config")
        model = hf.AutoModelForImageTextToText if self.sees else hf.AutoModelForCausalLM
        self.model = model.from_pretrained(checkpoint, dtype=torch.float32)
        self.processor = (hf.AutoProcessor if self.sees else hf.AutoTokenizer).from_pretrained(checkpoint)
        if self.sees:
            self.processor.image_processor = hf.AutoImageProcessor.from_pretrained(checkpoint, backend="pil")

    def inputs(self, messages, template=None, torchvision=False, **options):
        text = self.processor.apply_chat_template(
            messages, add_generation_prompt=True, tokenize=False, **template or {}
        )
        if self.sees:
            parts = [part for message in messages for part in message["content"]]
            options["images"] = [part["image"] for part in parts if part["type"] == "image"] or None
            if videos := [part["video"] for part in parts if part["type"] == "video"]:
                options = video_inputs(videos) | {"fps": self.processor.video_processor.fps or 2} | options
        with (
            nullcontext()
            if torchvision
            else mock.patch.object(TorchvisionBackend, "resize", resize_with_pillow)
        ):
            inputs = self.processor(text=text, add_special_tokens=False, return_tensors="pt", **options)
        inputs.pop("video_metadata", None)
        return inputs

    def answer(self, messages, tokens, **options):
        """The prompt's ids, the first logits and the greedy tokens."""
        return self.continue_from(self.inputs(messages, **options), tokens)

    def continue_from(self, inputs, tokens):
        output = self.model.generate(
            **inputs, max_new_tokens=tokens, do_sample=False, output_logits=True, return_dict_in_generate=True
        )
        ids = inputs["input_ids"][0].tolist()
        return ids, output.logits[0][0].numpy(), output.sequences[0, len(ids) :].tolist()
