"""A small random Qwen3-VL-Embedding, and its oracle: qwen-vl-utils and transformers' Qwen3VLModel."""

import json
from types import SimpleNamespace
from unittest import mock

import peft
import torch
import transformers as hf
from PIL import Image
from qwen_vl_utils import vision_process
from tokenizers import Tokenizer, processors

from tests.support.checkpoints import copy, edit_json, edit_tensors
from tests.support.oracle import resize_with_pillow, video_inputs
from tests.support.qwen_checkpoints import QWEN_TEMPLATE

INSTRUCTION = "Represent the user's input."
# Like the published template, it escapes the apostrophe of its default instruction.
TEMPLATE = (
    "{% if messages[0].role != 'system' %}"
    "{{ '<|im_start|>system\\nRepresent the user\\'s input.<|im_end|>\\n' }}{% endif %}" + QWEN_TEMPLATE
)
MODULES = ["Transformer", "Pooling", "Normalize"]
_TOKEN = 32 * 32


def embedding_checkpoint(backbone, folder):
    """With a chat model's config and processor, as the authors publish it."""
    folder = copy(backbone, folder)
    edit_tensors(folder, lambda tensors: tensors.pop("lm_head.weight"))
    text = json.loads((folder / "config.json").read_text())["text_config"]
    edit_json(folder / "config.json", text_config=text | {"max_position_embeddings": 8192})
    tokenizer, end = Tokenizer.from_file(str(folder / "tokenizer.json")), "<|endoftext|>"
    tokenizer.post_processor = processors.TemplateProcessing(
        f"$A {end}", special_tokens=[(end, tokenizer.token_to_id(end))]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    write_settings(folder)
    return folder


def write_settings(folder):
    """The chat template, and the files of sentence-transformers."""
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    write_modules(folder, MODULES)
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling" / "config.json").write_text(json.dumps({"pooling_mode": "lasttoken"}))
    prompts = {"prompts": {"default": INSTRUCTION}, "default_prompt_name": "default"}
    (folder / "config_sentence_transformers.json").write_text(json.dumps(prompts))


def write_modules(folder, names):
    modules = [{"type": f"sentence_transformers.models.{name}"} for name in names]
    (folder / "modules.json").write_text(json.dumps(modules))


def embedding_adapter(base, folder):
    """An adapter with nothing beside its own two files, and the oracle that holds it."""
    oracle = EmbeddingOracle(base)
    targets = ["q_proj", "k_proj", "v_proj", "up_proj", "down_proj", "gate_proj"]
    torch.manual_seed(1)
    adapted = peft.get_peft_model(oracle.model, peft.LoraConfig(r=4, lora_alpha=6, target_modules=targets))
    for name, parameter in adapted.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(0, 0.3)
    adapted.eval().save_pretrained(folder)
    return folder, oracle


def _read_video(part):
    """Stands in for qwen-vl-utils' readers, whose libraries are not installed, and keeps its frame count."""
    read = video_inputs([part["video"]])
    (frames,), (facts,) = read["videos"], read["video_metadata"]
    count = vision_process.smart_nframes(part, len(frames), facts.fps)
    indices = torch.linspace(0, len(frames) - 1, count).round().long()
    metadata = {"fps": facts.fps, "frames_indices": indices.tolist(), "total_num_frames": len(frames)}
    return torch.tensor(frames).permute(0, 3, 1, 2)[indices], metadata, count / facts.duration


def _resize(frames, size, **options):
    return resize_with_pillow(None, frames, SimpleNamespace(height=size[0], width=size[1]), Image.BICUBIC)


def with_pyav_and_pillow():
    return mock.patch.multiple(
        vision_process,
        get_video_reader_backend=lambda: "pyav",
        VIDEO_READER_BACKENDS={"pyav": _read_video},
        transforms=SimpleNamespace(functional=SimpleNamespace(resize=_resize)),
    )


class EmbeddingOracle:
    def __init__(self, checkpoint):
        self.model = hf.Qwen3VLModel.from_pretrained(checkpoint, dtype=torch.float32)
        self.processor = hf.Qwen3VLProcessor.from_pretrained(checkpoint)

    def inputs(self, *content, instruction=INSTRUCTION, **options):
        """Each item is a text, a picture, a video's path or a list of frames."""
        messages = [
            {"role": "system", "content": [_part(instruction)]},
            {"role": "user", "content": list(map(_part, content))},
        ]
        with with_pyav_and_pillow():
            images, videos, timing = vision_process.process_vision_info(
                messages, image_patch_size=16, return_video_metadata=True, return_video_kwargs=True
            )
        if videos:
            options |= {
                "videos": [each[0] for each in videos],
                "video_metadata": [each[1] for each in videos],
            }
        text = self.processor.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        return self.processor(
            text=[text], images=images, do_resize=False, return_tensors="pt", **timing, **options
        )

    @torch.no_grad()
    def __call__(self, *content, **options):
        """The vector, shaped (1, width)."""
        last = self.model(**self.inputs(*content, **options)).last_hidden_state[:, -1]
        return torch.nn.functional.normalize(last).numpy()


def _part(item):
    if isinstance(item, str):
        return {"type": "text", "text": item}
    if isinstance(item, Image.Image):
        return {"type": "image", "image": item, "min_pixels": 4 * _TOKEN, "max_pixels": 1800 * _TOKEN}
    if isinstance(item, list):
        return {"type": "video", "video": item, "total_pixels": 7680 * _TOKEN}
    return {"type": "video", "video": str(item), "fps": 1, "max_frames": 64}
