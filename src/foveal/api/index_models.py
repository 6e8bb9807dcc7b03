"""The models of an index: its retriever, and the one that reads its scans."""

import os
import threading
from pathlib import Path
from typing import Any

from foveal.api.loading import full_name, load_model
from foveal.api.model import Model
from foveal.api.page_model import CACHE_MB
from foveal.api.pages import Retriever
from foveal.api.settings import LoadSettings
from foveal.errors import ModelError
from foveal.manifest import is_folder
from foveal.options import DEFAULT_PAGE_MODEL
from foveal.paths import user_path
from foveal.retrieval.record import IndexRecord, VectorRecord

ModelOrName = Model | str | os.PathLike[str]


class IndexModels:
    """`given` is the retriever that the user gave, and `settings` are their options for loading."""

    def __init__(self, given: ModelOrName | None, settings: LoadSettings) -> None:
        self.given, self._settings = given, settings
        self._own: Model | None = None
        self._lock = threading.Lock()

    def retriever_settings(self, record: IndexRecord | None) -> LoadSettings | None:
        """None for an index that has no retriever, and is given none."""
        if isinstance(self.given, Model):
            retriever = Retriever.loaded(self.given)
            return LoadSettings(**retriever.origin, precision=retriever.manifest.precision, cache_mb=0)
        if not isinstance(record, VectorRecord):
            return None if self.given is None else self._settings.model_copy(update={"model": self.given})
        name = record.model if self.given is None else os.fspath(self.given)
        if self.given is None and Path(name).is_absolute() and not Path(name).exists():
            raise ModelError(f"The index's model was at {name}, which is gone. Give its new path with -m.")
        is_recorded = record.model in (name, full_name(name))
        usual: dict[str, Any] = {"revision": record.revision, "base": record.base} if is_recorded else {}
        usual |= {} if is_folder(user_path(name)) else {"precision": record.precision}
        left_open = {key: usual[key] for key in usual.keys() - self._settings.model_fields_set}
        return self._settings.model_copy(update={"model": name, **left_open})

    def retriever(self, record: VectorRecord) -> Model:
        if isinstance(self.given, Model):
            return self.given
        with self._lock:
            if self._own is None:
                settings = self.retriever_settings(record)
                assert settings is not None, "an index with vectors names its retriever"
                self._own = load_model(settings)
            return self._own

    def page_model_settings(self, chosen: ModelOrName | None, record: IndexRecord | None) -> LoadSettings:
        """Beside a retriever, the options that choose a model's files and precision are the retriever's."""
        if isinstance(chosen, Model):
            return chosen._settings
        has_retriever = self.given is not None or isinstance(record, VectorRecord)
        shared = (
            {"device", "threads", "token", "offline"} if has_retriever else self._settings.model_fields_set
        )
        name = chosen or (record and record.convert_model) or DEFAULT_PAGE_MODEL
        options = {option: getattr(self._settings, option) for option in shared}
        return LoadSettings(**options | {"model": name, "cache_mb": CACHE_MB})

    def close(self) -> None:
        own, self._own = self._own, None
        if own:
            own.close()
