"""A quantised checkpoint's tensors, with the parts of each joined."""

import re
from collections.abc import Iterable

from foveal.checkpoint.quantised import by_columns, by_rows
from foveal.checkpoint.quantised.settings import Quantisation
from foveal.checkpoint.quantised.tensor import Quantised
from foveal.checkpoint.stored import Stored
from foveal.errors import ModelError

# These say how a GPU runtime rounds activations and the KV cache. Foveal rounds those in its own way.
_OF_ACTIVATIONS = re.compile(
    r"(\.|_proj_)(input|output|activation|[qkv]|kv|prob)_(global_)?(scale|zero_point)$|_proj\.[kv]_bias$"
)


def joined(tensors: Iterable[Stored], settings: Quantisation | None) -> list[Stored | Quantised]:
    if settings is None:
        return list(tensors)
    stored: dict[str, Stored] = {}
    for tensor in tensors:
        if (first := stored.setdefault(tensor.name, tensor)) is not tensor:
            raise ModelError(f"The tensor {first.name} is in both {first.shard} and {tensor.shard}.")
    find = by_columns.find if settings.method in ("AWQ", "GPTQ") else by_rows.find
    quantised = list(find(stored, settings))
    used = {part.name for each in quantised for part in each.parts}
    plain = [each for name, each in stored.items() if name not in used and not _OF_ACTIVATIONS.search(name)]
    return [*plain, *quantised]
