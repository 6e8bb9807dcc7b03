"""The peak memory of a model's largest request."""

import multiprocessing
import signal
import sys
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

import numpy as np

from foveal.api.loading import load, prepared
from foveal.api.settings import LoadSettings
from foveal.errors import RequestError
from foveal.progress import bar
from foveal.prompt.inputs import Framing
from foveal.prompt.largest import largest_request
from foveal.runtime.host import peak_bytes
from foveal.runtime.runners.runner import Segment


def measured_peak(loading: LoadSettings, framing: Framing) -> int:
    """The peak bytes of a new process that loads the compiled model and reads that request."""
    if sys.platform != "linux":
        raise AssertionError("`inspect` refuses to measure on other systems")
    folder = prepared(loading)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        try:
            # The child inherits the mask, so Ctrl-C cannot make it print a traceback.
            before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
            try:
                trial = pool.submit(_run, str(folder), loading.context, framing)
            finally:
                signal.pthread_sigmask(signal.SIG_SETMASK, before)
            return trial.result()
        except BrokenProcessPool as error:
            raise RequestError(
                "The system killed the measuring run, most likely because memory ran out. Lower --context."
            ) from error


def _run(folder: str, context: int | None, framing: Framing) -> int:
    model = load(folder, context=context, max_batch=1)
    graphs, prompts = model._engine.graphs, model._prompts
    tokens = prompts.context
    features = np.empty((0, model._manifest.decoder.feature_width), np.float32)
    for layout in largest_request(prompts.seen_inputs, framing, tokens, model._manifest.most_patches):
        seen = graphs.encode(next(layout.feeds()))  # every other pass would use the same memory again
        features = np.resize(seen, (tokens, seen.shape[1]))
    positions = prompts.positions(tokens)
    graphs.state.start(0)
    with bar("Measuring", tokens) as progress:
        for start in range(0, tokens, graphs.chunk):
            chunk = slice(start, min(start + graphs.chunk, tokens))
            visual = [(np.arange(len(features[chunk])), features[chunk])]
            embeddings = graphs.embed([0] * (chunk.stop - start), visual)
            logits = chunk.stop == tokens and not model._manifest.retrieval
            graphs.run([Segment(0, len(embeddings), int(logits))], embeddings, positions[:, chunk])
            progress.update(chunk.stop - start)
    return peak_bytes()
