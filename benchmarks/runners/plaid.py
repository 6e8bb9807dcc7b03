"""Builds a fast-plaid index with its defaults, and searches it. It runs in that library's environment."""

import json
import sys
import time

import numpy as np
import torch
from fast_plaid.search import FastPlaid


def main(arrays: str, folder: str, k: str) -> None:
    pages, *queries = map(torch.from_numpy, np.load(arrays).values())
    started, index = time.perf_counter(), FastPlaid(folder, device="cpu")
    index.create(list(pages), start_from_scratch=0)  # or it keeps a copy of a small index's vectors
    build_s, found = time.perf_counter() - started, []
    for query in [queries[0], *queries]:
        started = time.perf_counter()
        (best,) = index.search(query[None], top_k=int(k), show_progress=False)
        found.append(([page for page, _ in best], time.perf_counter() - started))
    print(f"\n{json.dumps([build_s, found[1:]])}")


if __name__ == "__main__":
    main(*sys.argv[1:])
