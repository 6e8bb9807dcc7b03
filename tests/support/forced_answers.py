"""Compares logits with transformers' along an answer that is forced on both."""

import numpy as np
import torch


def followed_by(inputs, tokens):
    """A processor's inputs, with these text tokens after the prompt."""
    answer = torch.tensor([tokens])
    tails = {"input_ids": answer, "attention_mask": 1 + 0 * answer}
    tails |= dict.fromkeys(["mm_token_type_ids", "token_type_ids"], 0 * answer)
    return {
        name: torch.cat([each, tails[name]], dim=1) if name in tails else each
        for name, each in inputs.items()
    }


def relative_error(ours, theirs):
    """The length of each row's error over the length of the reference's row, averaged."""
    return np.mean(np.linalg.norm(ours - theirs, axis=1) / np.linalg.norm(theirs, axis=1))
