"""The marks that models put around their reasoning and their calls of tools."""

THOUGHT_START, THOUGHT_END = "<think>", "</think>"
CALL_START, CALL_END = "<tool_call>", "</tool_call>"
MARKS = (
    *(THOUGHT_START, THOUGHT_END, CALL_START, CALL_END),
    *("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
)
