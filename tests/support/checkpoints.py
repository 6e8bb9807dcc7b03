"""Small random checkpoints, written by transformers, with weights large enough for mistakes to show."""

import json
import shutil
from pathlib import Path

import numpy as np
import tokenizers
import torch
import transformers as hf
from PIL import Image
from safetensors.torch import load_file, save_file

CONTROLS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
IMAGE_CONTROLS = ["<fake_token_around_image>", "<image>", "<end_of_utterance>", "<global-img>"] + [
    f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)
]
TEXT_TEMPLATE = (
    "{% for m in messages %}{{ bos_token + m.role + '\\n' + m.content + '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ bos_token + 'assistant\\n' }}{% endif %}"
)
VISION_TEMPLATE = (
    "<|im_start|>{% for m in messages %}{{ m.role }}: {% for part in m.content %}"
    "{{ part.text | trim if part.type == 'text' else '<image>' }}{% endfor %}{{ '<end_of_utterance>\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)
CORPUS = ["What is in this picture?\n\n1. A cat on  2 mats, says the user to the assistant. 안녕 🙂"]
DECODER = {
    "vocab_size": 384,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-3,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}


def make_tokenizer(controls):
    backend = tokenizers.ByteLevelBPETokenizer()
    backend.train_from_iterator(CORPUS, 330, min_frequency=1, show_progress=False, special_tokens=controls)
    return hf.TokenizersBackend(
        tokenizer_object=backend._tokenizer, bos_token="<|im_start|>", eos_token="<|im_end|>"
    )


def randomise(model, seed=0):
    torch.manual_seed(seed)
    for name, parameter in model.named_parameters():
        if parameter.ndim > 1:
            parameter.data.normal_(0, 1.5 * parameter[0].numel() ** -0.5)
        else:
            parameter.data.normal_(1 if name.endswith("weight") else 0, 0.2)
    return model.eval()


def text_checkpoint(folder, kind="llama", dtype=torch.float32, shard="1GB", **settings):
    config = hf.AutoConfig.for_model(kind, **DECODER | settings)
    model = randomise(hf.AutoModelForCausalLM.from_config(config)).to(dtype)
    model.save_pretrained(folder, max_shard_size=shard)
    tokenizer = make_tokenizer(CONTROLS)
    if kind == "qwen2":  # its own way to split text, as the published ones have
        tokenizer.save_pretrained(folder)
        tokenizer = hf.Qwen2Tokenizer.from_pretrained(folder)
    tokenizer.chat_template = TEXT_TEMPLATE
    tokenizer.save_pretrained(folder)
    return Path(folder)


def vision_checkpoint(folder, tile=32, **tower):
    tokenizer = make_tokenizer(CONTROLS + IMAGE_CONTROLS)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = hf.Idefics3Config(
        text_config={"model_type": "llama", **DECODER},
        vision_config={"image_size": tile, "patch_size": 8, "layer_norm_eps": 1e-3, **sizes, **tower},
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        scale_factor=2,
    )
    randomise(hf.Idefics3ForConditionalGeneration(config)).save_pretrained(folder)
    images = hf.Idefics3ImageProcessorPil(
        size={"longest_edge": 3 * tile},
        max_image_size={"longest_edge": tile},
        image_mean=[0.4, 0.5, 0.6],
        image_std=[0.3, 0.2, 0.25],
    )
    processor = hf.Idefics3Processor(images, tokenizer, image_seq_len=4, chat_template=VISION_TEMPLATE)
    processor.save_pretrained(folder)
    return Path(folder)


def copy(checkpoint, folder):
    return Path(shutil.copytree(checkpoint, folder))


def edit_json(path, **changes):
    """Set keys; `...` removes one."""
    data = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in data.items() if value is not ...}))


def edit_tensors(checkpoint, change):
    path = checkpoint / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    change(tensors)
    save_file(tensors, path, metadata={"format": "pt"})


def noise(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))
