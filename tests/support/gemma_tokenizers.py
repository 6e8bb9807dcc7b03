"""A small tokenizer of Gemma's kind, with the control tokens of Gemma 3 and 4 and a published template."""

import json

import transformers as hf

from tests.support.helpers import PUBLISHED

GEMMA_3, GEMMA_4 = "gemma-3-4b-it", ["gemma-4-E2B-it", "gemma-4-31B-it"]
CONTROLS = [
    *("<start_of_turn>", "<end_of_turn>", "<start_of_image>", "<|turn>", "<turn|>", "<|think|>", "<|image|>"),
    *("<|channel>", "<channel|>", "<|tool>", "<tool|>", "<|tool_call>", "<tool_call|>", '<|"|>'),
    *("<|tool_response>", "<tool_response|>"),
]
ORDINARY = ["\n\n", "<td>"]  # added tokens that are not special, as in Gemma 3
# Some reach across a space, or across the punctuation of a call.
_MERGES = [("▁", "c"), ("a", "t"), ("▁c", "at"), ("▁", "▁"), (">", "▁"), (":", "{"), ("}", ","), ("t", "h")]


def gemma_style_tokenizer(template=None):
    """Any character but a letter, a digit or one of a few signs falls back to its bytes."""
    pieces = [
        *("<pad>", "<eos>", "<bos>", "<unk>", "<mask>", *CONTROLS, *ORDINARY),
        *(f"<0x{byte:02X}>" for byte in range(256)),
        *'▁\nabcdefghijklmnopqrstuvwxyz0123456789<>|":,{}[].',
        *map("".join, _MERGES),
    ]
    tokenizer = hf.GemmaTokenizer(
        vocab={piece: id_ for id_, piece in enumerate(pieces)}, merges=_MERGES, add_bos_token=True
    )
    tokenizer.add_tokens(CONTROLS, special_tokens=True)
    tokenizer.add_tokens(ORDINARY)
    if template:
        (path,) = (PUBLISHED / template).glob("chat_template.*")
        text = path.read_text()
        tokenizer.chat_template = json.loads(text)["chat_template"] if path.suffix == ".json" else text
    return tokenizer


def as_transformers_takes(messages):
    """It wants a call's arguments as an object, where OpenAI's form has JSON."""

    def call(each):
        return each | {
            "function": each["function"] | {"arguments": json.loads(each["function"]["arguments"])}
        }

    return [
        each | {"tool_calls": list(map(call, each["tool_calls"]))} if "tool_calls" in each else each
        for each in messages
    ]


def reference_ids(tokenizer, messages, **options):
    options["add_generation_prompt"] = "continue_final_message" not in options
    return tokenizer.apply_chat_template(as_transformers_takes(messages), **options)["input_ids"]
