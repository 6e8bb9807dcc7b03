"""Gemma's tokenizer."""

from typing import Any

from tokenizers import decoders, models, normalizers

from foveal.checkpoint.source import Checkpoint


def gemma_tokenizer(checkpoint: Checkpoint) -> Any:
    """transformers' GemmaTokenizer takes the vocabulary from tokenizer.json, and splits text its own way.

    A space is a character like any other, so none is added at the start, and a merge can reach across one.
    """
    from foveal.checkpoint.text import read_tokenizer  # needed only to compile

    tokenizer = read_tokenizer(checkpoint)
    name = checkpoint.json("tokenizer_config.json").get("tokenizer_class")
    if name in (None, "GemmaTokenizer", "GemmaTokenizerFast") and isinstance(tokenizer.model, models.BPE):
        tokenizer.model.byte_fallback = True
        tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.Replace(" ", "▁"), None
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer
