"""`foveal verify`: finds the reference, and runs the stages up to the first that differs."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec

from foveal.api.loading import load, located, prepared
from foveal.api.model import Model
from foveal.api.settings import LoadSettings
from foveal.checkpoint.quantised.widened import widened
from foveal.checkpoint.source import Checkpoint, find_alone, locate
from foveal.compiler.cache import compiled
from foveal.compiler.recipe import Recipe, has_prefill_strategy
from foveal.errors import FovealError, RequestError
from foveal.families.family import Blueprint
from foveal.families.registry import family_of
from foveal.manifest import Manifest, damaged_files, is_folder, read_manifest
from foveal.options import Precision
from foveal.paths import user_path
from foveal.progress import log
from foveal.verify.cases import MAX_TOKENS, Case, cases
from foveal.verify.stages import Stage, compare, stage
from foveal.verify.trace import FovealTrace, Trace

_EXTRA = ("torch", "torchvision", "transformers")


@dataclass(frozen=True)
class Report:
    precision: str
    reference: str
    stages: list[Stage]
    skipped: list[str]  # cases that the reference cannot run, or that no bucket holds

    @property
    def first_difference(self) -> str | None:
        return next((each.name for each in self.stages if not each.passed), None)


def verify(loading: LoadSettings, reference: str | None) -> Report:
    exported = is_folder(user_path(loading.model))
    if loading.precision == "f32" and not exported:
        checkpoint = located(loading)
        _why_no_reference(
            family_of(checkpoint).read(checkpoint), "f32"
        )  # before a long download and compiling
    placing = loading.model_dump(include={"device", "tower_device", "stages", "threads"})
    folder = user_path(loading.model) if exported else prepared(loading)
    manifest = read_manifest(folder)
    stages = []
    if manifest.checksums:
        # Every file is read, since a failing disk changes bytes without changing a file's times.
        damaged = damaged_files(folder, manifest, rehash=True)
        stages.append(stage("files", manifest.precision, {", ".join(damaged) or None: len(damaged)}))
        if damaged:
            return Report(manifest.precision, "the checksums in its manifest", stages, [])
    if exported:
        # This refuses options that the folder was not compiled for. The base is for its reference.
        prepared(loading.model_copy(update={"base": None}))
    name, trace = _reference(_checkpoint(loading, reference, manifest), manifest)
    log.info("Comparing with %s", name)
    with load(folder, **placing) as model:
        vision = model._prompts.vision
        takes_video, one_medium = bool(vision and vision.inputs.takes_video), has_prefill_strategy(manifest)
        chosen = cases(
            sees=manifest.sees,
            takes_video=takes_video,
            one_medium=one_medium,
            retrieves=bool(manifest.retrieval),
        )
        theirs = [(case, trace(case) if _fits(model, case) else None) for case in chosen]
        pairs = {case.name: (FovealTrace(model, case), each) for case, each in theirs if each is not None}
        if not pairs:
            raise FovealError(
                "None of the test inputs fits this folder's buckets. Verify an export with larger buckets."
            )
        for result in compare(pairs, manifest.precision):
            stages.append(result)
            if not result.passed:
                break
    return Report(manifest.precision, name, stages, [case.name for case, each in theirs if each is None])


def _fits(model: Model, case: Case) -> bool:
    """A static folder's buckets can be too small for a case."""
    if model._manifest.buckets is None:
        return True
    try:
        trace = FovealTrace(model, case)
        model._engine.budget.fit(len(trace.ids), 0, trace.layouts)
    except RequestError:
        return False
    return len(trace.ids) + (0 if trace.retrieves else MAX_TOKENS) <= model._manifest.context


def _checkpoint(loading: LoadSettings, reference: str | None, manifest: Manifest) -> Checkpoint:
    exported, base = is_folder(user_path(loading.model)), loading.base
    if reference is None and not exported:
        return located(loading)
    if reference is None and "/" not in manifest.source:
        raise FovealError(
            f"{loading.model} was compiled from a directory named {manifest.source}. "
            "Give that checkpoint's path with --reference."
        )
    reference = manifest.source if reference is None else reference
    if is_folder(user_path(reference)):
        raise FovealError(f"{reference} is a compiled folder. The reference must be a checkpoint.")
    same = reference == manifest.source and not user_path(reference).is_dir()
    revision, token, offline = manifest.revision if same else None, loading.token, loading.offline
    find = partial(locate, reference, revision=revision, token=token, offline=offline)
    if manifest.base is None:
        return find(base=base)
    # An adapter with a chosen base can be compared with a whole model, such as one that PEFT merged.
    if not find_alone(reference, revision, token, offline).needs_base():
        return find()
    if base is None and "/" not in manifest.base:
        raise FovealError(
            f"{loading.model} was merged into a directory named {manifest.base}. "
            "Give that checkpoint's path with --base."
        )
    return find(base=base or manifest.base)


def _reference(checkpoint: Checkpoint, manifest: Manifest) -> tuple[str, Callable[[Case], Trace | None]]:
    family = family_of(checkpoint)
    if family.name != manifest.family:
        raise FovealError(
            f"{checkpoint.name} is a {family.name} model, and the folder is {manifest.family}. "
            "Check --reference."
        )
    if manifest.retrieval:
        checkpoint.shards()  # downloads them, as only they tell a retriever for sure
    blueprint = family.read(checkpoint)
    if bool(blueprint.retrieval) != bool(manifest.retrieval):
        raise FovealError(f"Only one of {checkpoint.name} and the folder is a retriever. Check --reference.")
    if (vocabulary := blueprint.decoder.vocabulary) != manifest.decoder.vocabulary:
        raise FovealError(
            f"{checkpoint.name} has {vocabulary:,} tokens in its vocabulary, and the folder has "
            f"{manifest.decoder.vocabulary:,}. Check --reference."
        )
    reason = _why_no_reference(blueprint, manifest.precision)
    if blueprint.reference and reason is None:
        from foveal.verify.transformers_retriever import TransformersRetriever
        from foveal.verify.transformers_trace import Transformers

        with widened(checkpoint, blueprint.naming) as in_floats:
            transformers = (
                TransformersRetriever(in_floats, blueprint)
                if blueprint.retrieval
                else Transformers(in_floats, blueprint.reference, blueprint.vision)
            )
        how = "" if in_floats is checkpoint else ", on the quantised weights as Foveal widens them"
        return transformers.name + how, transformers.trace
    log.warning("%s, so this checks only what %s changes.", reason, manifest.precision)
    exact = compiled(checkpoint, Recipe.exact(manifest))
    return "Foveal in f32", partial(FovealTrace, load(exact))


def _why_no_reference(blueprint: Blueprint, precision: Precision) -> str | None:
    """Why transformers cannot be the reference, or None if it can. In f32 a reason is an error."""
    if blueprint.reference is None:
        reason, advice = "transformers does not contain this model", "Verify another precision"
    elif missing := [name for name in _EXTRA if find_spec(name) is None]:
        reason, advice = (
            f"This environment lacks {', '.join(missing)} of the extra foveal[verify]",
            "Install it",
        )
    else:
        return None
    if precision == "f32":
        raise FovealError(f"{reason}, and an f32 model has nothing else to be compared with. {advice}.")
    return reason
