"""Which special tokens are part of what a model says, and which only frame a conversation."""

import re
from collections.abc import Iterable

# The tags that models put around their reasoning and their tool calls.
THOUGHT_START, THOUGHT_END = "<think>", "</think>"
CALL_START, CALL_END = "<tool_call>", "</tool_call>"
# Other models reason in a channel, which starts with its name, and put a delimiter around a call's strings.
# These tags count only where the model writes their own token. Spelt out in other tokens, they are text.
CHANNEL_START, CHANNEL_NAME, CHANNEL_END = "<|channel>", "thought", "<channel|>"
DELIMITED_START, DELIMITED_END, DELIMITER = "<|tool_call>", "<tool_call|>", '<|"|>'
TOKEN_MARKS = (CHANNEL_START, CHANNEL_END, DELIMITED_START, DELIMITED_END, DELIMITER)
DELIMITED_RESULT_START = "<|tool_response>"  # the model writes it after its calls, and then waits
MARKS = (
    *(THOUGHT_START, THOUGHT_END, CALL_START, CALL_END),
    *("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
    *TOKEN_MARKS,
    *("[THINK]", "[/THINK]"),  # reasoning between these stays in the content, so they must show there
)
# Templates put these around what a tool returned.
RESULT_START, RESULT_END = "<tool_response>", "</tool_response>"
RESULT_MARKS = (RESULT_START, RESULT_END, DELIMITED_RESULT_START, "<tool_response|>")
# In the text that the answer's parser reads, this follows each of TOKEN_MARKS that was one token.
# It is half of a surrogate pair, so no model can write it.
AS_TOKEN = "\udc00"

# Spelt as in XML, unlike <|im_end|> or [INST]. A tag may lack its end, as <loc_ does before a number.
_TAG = re.compile(r"</?[A-Za-z][^|<>]*>?")
# Control tokens that are spelt as tags, and that a chat template need not mention.
_CONTROL = re.compile(
    r"</?(s|bos|eos|unk|pad|mask|row_\d+_col_\d+|(start|end)_of_\w+|.*(img|image|video|audio).*)>",
    re.IGNORECASE,
)
_TABLE_CELL = "<fcel>"  # of OTSL, a markup for tables that has no closing tags


def content_tags(special_tokens: Iterable[str], framing: str) -> frozenset[str]:
    """The special tokens that are markup in a model's answers, such as DocTags.

    No checkpoint declares them, so this goes by their spelling. A token that occurs in `framing`, which
    holds the chat template and the tokens with a role such as eos_token, is a control token.
    """
    tags = frozenset(
        token
        for token in special_tokens
        if _TAG.fullmatch(token) and not (_CONTROL.fullmatch(token) or token in framing or token in MARKS)
    )
    # Many vocabularies have lone separators from pretraining, such as <file_sep>. Those are no markup.
    has_markup = _TABLE_CELL in tags or any(tag.startswith("</") for tag in tags)
    return tags if has_markup else frozenset()
