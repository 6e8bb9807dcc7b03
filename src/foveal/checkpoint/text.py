"""The text side of a checkpoint, as transformers reads it: tokenizer, template and generation defaults."""

from codecs import BOM_UTF8
from collections.abc import Iterable
from typing import Any

from pydantic import BaseModel
from tokenizers import AddedToken, Regex, Tokenizer, normalizers, pre_tokenizers

from foveal.checkpoint.source import Checkpoint
from foveal.checkpoint.vocabularies import from_merges
from foveal.errors import ModelError
from foveal.progress import log

# Settings of transformers' generate that change its answer and that Foveal lacks, with their idle values.
_UNSUPPORTED = {
    "bad_words_ids": [],
    "begin_suppress_tokens": [],
    "min_length": 0,
    "min_new_tokens": 0,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "suppress_tokens": [],
    "typical_p": 1.0,
}


class Generation(BaseModel):
    eos_token_id: int | list[int] | None = None
    do_sample: bool | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None

    @property
    def stop_token_ids(self) -> tuple[int, ...]:
        return (self.eos_token_id,) if isinstance(self.eos_token_id, int) else tuple(self.eos_token_id or ())

    @property
    def sampling(self) -> dict[str, int | float]:
        stated = self.model_dump(exclude={"eos_token_id", "do_sample"}, exclude_none=True)
        # transformers samples with these two unless the checkpoint says otherwise.
        return {"temperature": 1.0, "top_k": 50} | stated if self.do_sample else stated | {"temperature": 0.0}


class _Token(BaseModel):
    content: str
    single_word: bool | None = None
    lstrip: bool | None = None
    rstrip: bool | None = None
    normalized: bool | None = None
    special: bool | None = None


class _Declared(BaseModel):
    added_tokens_decoder: dict[int, str | _Token] | None = None
    extra_special_tokens: list[str | _Token] | dict[str, str | _Token] | None = None
    additional_special_tokens: list[str | _Token] | dict[str, str | _Token] | None = None


def read_generation(checkpoint: Checkpoint) -> Generation:
    config = checkpoint.json("config.json")
    data = checkpoint.json("generation_config.json")
    for name, idle in _UNSUPPORTED.items():
        if data.get(name) not in (None, idle):
            log.warning("%s asks for %s=%s, which Foveal does not apply.", checkpoint.name, name, data[name])
    for level in (config, config.get("text_config") or {}):
        if data.get("eos_token_id") is None:
            data["eos_token_id"] = level.get("eos_token_id")
    return checkpoint.parse(Generation, data, "generation_config.json")


def read_chat_template(checkpoint: Checkpoint) -> str | None:
    templates = (
        layer.text("chat_template.jinja") or layer.json("chat_template.json").get("chat_template")
        for layer in checkpoint.layers()
    )
    # The processor's template comes first: the tokenizer's may know nothing of pictures.
    template = next(filter(None, templates), None) or checkpoint.json("tokenizer_config.json").get(
        "chat_template"
    )
    if template is None or isinstance(template, str):
        return template
    for entry in template if isinstance(template, list) else ():
        match entry:
            case {"name": "default", "template": str(default)}:
                return default
    raise ModelError(f"{checkpoint.name} has several chat templates, and none is named default.")


def read_special_tokens(checkpoint: Checkpoint) -> dict[str, str]:
    """The named tokens that a template can use, such as bos_token."""
    settings = checkpoint.json("special_tokens_map.json") | checkpoint.json("tokenizer_config.json")
    tokens = {
        name: value.get("content") if isinstance(value, dict) else value
        for name, value in settings.items()
        if name.endswith("_token")
    }
    return {name: token for name, token in tokens.items() if isinstance(token, str)}


def read_tokenizer(checkpoint: Checkpoint, split_rule: str | None = None) -> Any:
    """A family's own `split_rule` replaces the stored one, as its tokenizer class does in transformers."""
    settings = checkpoint.json("tokenizer_config.json")
    tokenizer = _stored_tokenizer(checkpoint, str(settings.get("tokenizer_class")))
    tokenizer.no_truncation()
    tokenizer.no_padding()
    declared = checkpoint.parse(_Declared, settings, "tokenizer_config.json")
    _add_declared_tokens(tokenizer, declared, read_special_tokens(checkpoint).values())
    if split_rule is None:
        _follow_tokenizer_class(tokenizer, settings)
    else:
        prefix_space = bool(settings.get("add_prefix_space"))
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=prefix_space, use_regex=False)
        split = pre_tokenizers.Split(Regex(split_rule), "isolated")
        tokenizer.normalizer = normalizers.NFC()
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, to_bytes])
    return tokenizer


def _stored_tokenizer(checkpoint: Checkpoint, class_name: str) -> Any:
    if path := checkpoint.file("tokenizer.json"):
        try:  # as a string, a large one would take four times the memory
            return Tokenizer.from_buffer(path.read_bytes().removeprefix(BOM_UTF8))
        except Exception as error:  # the library raises nothing narrower
            raise ModelError(f"{path} is damaged: {error}.") from error
    if class_name.startswith(("Qwen2Tokenizer", "Qwen3_5Tokenizer")):  # a slow tokenizer saves only these two
        vocabulary, merges = checkpoint.file("vocab.json"), checkpoint.file("merges.txt")
        if vocabulary and merges:
            return from_merges(vocabulary, merges)
    raise ModelError(
        f"{checkpoint.name} has no tokenizer.json. Save its tokenizer again with transformers to get one."
    )


def _add_declared_tokens(tokenizer: Any, declared: _Declared, named: Iterable[str]) -> None:
    """A fine-tune may declare tokens in tokenizer_config.json alone. They take the next ids, in order."""
    numbered = declared.added_tokens_decoder or {}
    extra = declared.extra_special_tokens or declared.additional_special_tokens or []
    known = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    for each in (
        *(numbered[key] for key in sorted(numbered)),
        *named,
        *(extra.values() if isinstance(extra, dict) else extra),
    ):
        token = _Token(content=each, special=True) if isinstance(each, str) else each
        if token.content not in known:
            known.add(token.content)
            tokenizer.add_tokens([AddedToken(**token.model_dump(exclude_none=True))])


def _follow_tokenizer_class(tokenizer: Any, settings: dict[str, Any]) -> None:
    """transformers takes the vocabulary from tokenizer.json, but these classes split text their own way."""
    name = str(settings.get("tokenizer_class")).removesuffix("Fast")
    prefix_space = settings.get("add_prefix_space")
    if name == "GPT2Tokenizer":
        tokenizer.normalizer = None
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=bool(prefix_space))
    elif name == "LlamaTokenizer" and getattr(tokenizer.model, "byte_fallback", False):
        scheme = "never" if prefix_space is False else "always" if settings.get("legacy") else "first"
        tokenizer.normalizer = None
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
