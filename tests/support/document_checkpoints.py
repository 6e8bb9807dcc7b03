"""Small random checkpoints of GLM-OCR, LightOnOCR and Mistral3, in today's layout and as published."""

import json
from pathlib import Path

import torch
import transformers as hf
from safetensors.torch import save_file

from tests.support.checkpoints import CONTROLS, DECODER, copy, edit_json, make_tokenizer, randomise
from tests.support.oracle import Oracle
from tests.support.qwen_checkpoints import write_shards

GLM, LIGHTON, MISTRAL, MINISTRAL = KINDS = ("glm_ocr", "lighton_ocr", "mistral", "ministral3")

GLM_CONTROLS = ["<|image|>", "<|video|>"] + [
    f"<|{edge}_of_{kind}|>" for kind in ("image", "video") for edge in ("begin", "end")
]
LIGHTON_TOKENS = {
    "image_token": "<|image_pad|>",
    "image_break_token": "<|vision_pad|>",
    "image_end_token": "<|vision_end|>",
}
MISTRAL_CONTROLS = ["[IMG]", "[IMG_BREAK]", "[IMG_END]", "[TOOL_CALLS]", "[ARGS]"] + [
    f"[{slash}{name}]" for name in ("INST", "THINK") for slash in ("", "/")
]

# Each has the trait of the published template that matters here: a switch for thinking that changes the
# prompt, a line break after every text, and a syntax of its own for calls.
GLM_TEMPLATE = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' }}{% for part in m.content %}"
    "{{ part.text if part.type == 'text' else '<|begin_of_image|><|' + part.type + '|><|end_of_image|>' }}"
    "{% endfor %}{{ '/nothink' if enable_thinking is false }}{% endfor %}{{ '<|im_start|>assistant\\n' }}"
)
LIGHTON_TEMPLATE = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' }}{% for part in m.content %}"
    "{{ part.text + '\\n' if part.type == 'text' else '<|image_pad|>' }}"
    "{% endfor %}{{ '<|im_end|>\\n' }}{% endfor %}{{ '<|im_start|>assistant\\n' }}"
)
MISTRAL_TEMPLATE = (
    "{{ bos_token }}{{ tools | tojson if tools }}{% for m in messages %}{{ '[INST]' if m.role == 'user' }}"
    "{% for part in m.content %}{% if part.type == 'text' %}{{ part.text }}"
    "{% elif part.type == 'image' %}[IMG]"
    "{% else %}{{ raise_exception('Unknown chunk') }}{% endif %}{% endfor %}{% for call in m.tool_calls %}"
    "[TOOL_CALLS]{{ call.function.name }}[ARGS]{{ call.function.arguments | tojson }}{% endfor %}"
    "{{ '[/INST]' if m.role == 'user' else eos_token }}{% endfor %}"
)

_TEXT = DECODER | {"head_dim": 32}  # as in the real models, the heads are not hidden_size / heads wide
_PIXTRAL = {
    "model_type": "pixtral",
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "patch_size": 14,
    "hidden_act": "silu",
    "rope_parameters": {"rope_theta": 30.0},
}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 100.0,
    "factor": 16.0,
    "original_max_position_embeddings": 24,  # a short prompt passes it several times
    "beta_fast": 2.0,
    "beta_slow": 0.25,
    "mscale": 0.5,
    "mscale_all_dim": 2.0,
    "llama_4_scaling_beta": 0.6,
}
_SECTIONS = {
    GLM: (
        {"rope_parameters": {"rope_type": "default", "rope_theta": 30.0, "mrope_section": [4, 6, 6]}},
        {
            "depth": 2,
            "hidden_size": 64,
            "intermediate_size": 96,
            "num_heads": 4,
            "out_hidden_size": 64,
            "rms_norm_eps": 0.05,
        },
    ),
    LIGHTON: ({"model_type": "qwen3", "rope_theta": 300.0}, _PIXTRAL),
    MISTRAL: ({"model_type": "mistral", "rope_theta": 300.0, "sliding_window": None}, _PIXTRAL),
    MINISTRAL: ({"model_type": "ministral3", "rope_parameters": YARN}, _PIXTRAL),
}


def document_checkpoint(folder, kind, tower=None, **settings):
    """As transformers saves it today."""
    tokenizer, processor = _processor(folder, kind)
    own_text, own_tower = json.loads(json.dumps(_SECTIONS[kind]))  # transformers changes what it is given
    ids = {"image_token_id": tokenizer.convert_tokens_to_ids(processor.image_token)}
    if kind == GLM:
        names = ("video", "image_start", "image_end", "video_start", "video_end")
        marks = tokenizer.convert_tokens_to_ids(GLM_CONTROLS[1:])
        ids |= {f"{name}_token_id": mark for name, mark in zip(names, marks, strict=True)}
    config = hf.AutoConfig.for_model(
        kind if kind in (GLM, LIGHTON) else "mistral3",
        text_config=_TEXT | own_text,
        vision_config=own_tower | (tower or {}),
        tie_word_embeddings=kind in (LIGHTON, MINISTRAL),
        **ids | settings,
    )
    _randomised(hf.AutoModelForImageTextToText.from_config(config)).save_pretrained(folder)
    processor.save_pretrained(folder)
    return Path(folder)


def _processor(folder, kind):
    controls = {GLM: GLM_CONTROLS, LIGHTON: list(LIGHTON_TOKENS.values())}.get(kind, MISTRAL_CONTROLS)
    tokenizer = make_tokenizer(CONTROLS + controls)
    if kind == GLM:
        images = hf.Glm46VImageProcessorPil(size={"shortest_edge": 8 * 28**2, "longest_edge": 60 * 28**2})
        videos = hf.Glm46VVideoProcessor()
        return tokenizer, hf.Glm46VProcessor(images, tokenizer, videos, chat_template=GLM_TEMPLATE)
    images = hf.PixtralImageProcessorPil(size={"longest_edge": 182}, patch_size=14)
    sizes = {"patch_size": 14, "spatial_merge_size": 2}
    if kind != LIGHTON:
        return tokenizer, hf.PixtralProcessor(images, tokenizer, **sizes, chat_template=MISTRAL_TEMPLATE)
    tokenizer.save_pretrained(folder)
    tokenizer = hf.Qwen2Tokenizer.from_pretrained(folder, extra_special_tokens=LIGHTON_TOKENS)
    return tokenizer, hf.LightOnOcrProcessor(images, tokenizer, **sizes, chat_template=LIGHTON_TEMPLATE)


def _randomised(model):
    """The gains of norms differ widely, so that the loss of any one of them shows through rounding."""
    for name, parameter in randomise(model).named_parameters():
        if parameter.ndim == 1 and name.endswith("weight"):
            parameter.data.normal_(1, 0.35)
        elif name.endswith("self_attn.q_proj.weight"):
            parameter.data *= 0.6  # attention that picks a single token would magnify every rounding
    return model


def as_published(checkpoint, folder, kind):
    """The same model with the config, the processor's files and the tensor names of its first release."""
    folder = copy(checkpoint, folder)
    config = json.loads((folder / "config.json").read_text())
    text, tower = config["text_config"], config["vision_config"]
    tower_theta = tower.pop("rope_parameters")["rope_theta"]
    tied = config.pop("tie_word_embeddings")
    if kind != MISTRAL:
        text["tie_word_embeddings"] = tied
    if kind in (LIGHTON, MISTRAL):
        text["rope_theta"] = text.pop("rope_parameters")["rope_theta"]
    if kind == LIGHTON:
        config |= {"model_type": "mistral3", "architectures": ["LightOnOCRForConditionalGeneration"]}
    if kind == GLM:
        text["num_nextn_predict_layers"] = 1
    else:
        tower["rope_theta"] = tower_theta
    (folder / "config.json").write_text(json.dumps(config))

    processor = json.loads((path := folder / "processor_config.json").read_text())
    if kind == LIGHTON:
        edit_json(path, processor_class="PixtralProcessor", **LIGHTON_TOKENS)
    else:
        images = processor["image_processor"] | {"processor_class": processor["processor_class"]}
        (folder / "preprocessor_config.json").write_text(json.dumps(images))
        path.unlink() if kind == GLM else edit_json(path, image_processor=...)

    model = hf.AutoModelForImageTextToText.from_pretrained(checkpoint)
    tensors = {published_name(kind, name): each.contiguous() for name, each in model.named_parameters()}
    if kind == GLM:
        tensors["model.language_model.layers.2.eh_proj.weight"] = torch.ones(64, 128)
    write_shards(folder, tensors)
    if kind in (MISTRAL, MINISTRAL):  # the same weights again, in the format of Mistral's own library
        save_file({"tok_embeddings.weight": torch.ones(384, 64)}, folder / "consolidated.safetensors")
    return folder


def published_name(kind, name):
    """From transformers' name in memory."""
    if kind in (GLM, LIGHTON):
        return name
    name = name.replace("model.language_model.", "language_model.model.").removeprefix("model.")
    return name.replace("lm_head", "language_model.lm_head")


def published_oracle(saved, kind):
    """The oracle for `as_published`. The processor that LightOnOCR names there rounds to whole tokens."""
    oracle = Oracle(saved)
    if kind == LIGHTON:
        oracle.processor.image_processor.patch_size = 28
    return oracle
