"""transformers in float32, with its Pillow resizer."""

import torch
import transformers as hf


def user_turn(text, pictures=()):
    parts = [{"type": "image", "image": picture} for picture in pictures]
    return {"role": "user", "content": [*parts, {"type": "text", "text": text}]}


class Oracle:
    def __init__(self, checkpoint):
        self.sees = hasattr(hf.AutoConfig.from_pretrained(checkpoint), "vision_config")
        model = hf.AutoModelForImageTextToText if self.sees else hf.AutoModelForCausalLM
        self.model = model.from_pretrained(checkpoint, dtype=torch.float32)
        self.processor = (hf.AutoProcessor if self.sees else hf.AutoTokenizer).from_pretrained(checkpoint)

    def inputs(self, messages, **options):
        text = self.processor.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        if self.sees:
            parts = [part for message in messages for part in message["content"]]
            options["images"] = [part["image"] for part in parts if part["type"] == "image"] or None
        return self.processor(text=text, add_special_tokens=False, return_tensors="pt", **options)

    def answer(self, messages, tokens, generation=None, **options):
        """The prompt's ids, the first logits and the greedy tokens."""
        inputs = self.inputs(messages, **options)
        output = self.model.generate(
            **inputs,
            max_new_tokens=tokens,
            do_sample=False,
            output_logits=True,
            return_dict_in_generate=True,
            **generation or {},
        )
        ids = inputs["input_ids"][0].tolist()
        return ids, output.logits[0][0].numpy(), output.sequences[0, len(ids) :].tolist()
