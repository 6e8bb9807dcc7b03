"""Compile vision-language models to ONNX and run them, without torch.

The names below are the public interface. Submodules are private.
"""

TYPE_CHECKING = False  # as in `typing`, which takes time to import

if TYPE_CHECKING:
    from foveal.api.batches.running import BatchReport, run_batch
    from foveal.api.conversion import convert
    from foveal.api.each import run_each
    from foveal.api.index import Index
    from foveal.api.loading import export, load
    from foveal.api.model import Model
    from foveal.conversion.report import ConversionReport, PageReport
    from foveal.errors import ContextError, FovealError, MediaError, ModelError, RequestError
    from foveal.frontend.answers import Answer, Delta, Logprob
    from foveal.frontend.stream import Stream
    from foveal.media.encoded import EncodedMedium
    from foveal.prompt.boxes import Box
    from foveal.retrieval.hits import Hit
    from foveal.retrieval.scores import maxsim
    from foveal.retrieval.update import IndexReport
    from foveal.server.app import create_app

__all__ = [
    "Answer",
    "BatchReport",
    "Box",
    "ContextError",
    "ConversionReport",
    "Delta",
    "EncodedMedium",
    "FovealError",
    "Hit",
    "Index",
    "IndexReport",
    "Logprob",
    "MediaError",
    "Model",
    "ModelError",
    "PageReport",
    "RequestError",
    "Stream",
    "convert",
    "create_app",
    "export",
    "load",
    "maxsim",
    "run_batch",
    "run_each",
]

# Imported on first use, so that `foveal --help` does not wait for NumPy and ONNX Runtime, and so that a
# command can handle Ctrl-C from its first moment.
_HOMES = {
    "Answer": "foveal.frontend.answers",
    "BatchReport": "foveal.api.batches.running",
    "Box": "foveal.prompt.boxes",
    "ContextError": "foveal.errors",
    "ConversionReport": "foveal.conversion.report",
    "Delta": "foveal.frontend.answers",
    "EncodedMedium": "foveal.media.encoded",
    "FovealError": "foveal.errors",
    "Hit": "foveal.retrieval.hits",
    "Index": "foveal.api.index",
    "IndexReport": "foveal.retrieval.update",
    "Logprob": "foveal.frontend.answers",
    "MediaError": "foveal.errors",
    "Model": "foveal.api.model",
    "ModelError": "foveal.errors",
    "PageReport": "foveal.conversion.report",
    "RequestError": "foveal.errors",
    "Stream": "foveal.frontend.stream",
    "convert": "foveal.api.conversion",
    "create_app": "foveal.server.app",
    "export": "foveal.api.loading",
    "load": "foveal.api.loading",
    "maxsim": "foveal.retrieval.scores",
    "run_batch": "foveal.api.batches.running",
    "run_each": "foveal.api.each",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        from importlib import import_module

        from foveal.api.collector import collection_paused

        if name not in _HOMES:
            raise AttributeError(f"module 'foveal' has no attribute {name!r}")
        with collection_paused():
            return getattr(import_module(_HOMES[name]), name)

    def __dir__() -> list[str]:
        return __all__
