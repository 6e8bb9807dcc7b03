"""Lays out a long command's help under headings, as plain text. Typer does that only with Rich's boxes."""

from typing import Any

from typer.core import TyperCommand

COMMON = "Common options"
OTHER = "Other options"

# The flags under each heading, by the names of their Python arguments. Help keeps both orders.
_SECTIONS = {
    "Many files or prompts": "each batch output continue_final_message",
    "What to search": "mode model instruction",
    "What to index": "convert_model compact drop_missing",
    "Images, videos and PDFs": "detail max_pixels pages password fps max_frames start end",
    "The answer": "answer_model answer_pages max_tokens schema prefill draw stop "
    "include_stop_str_in_output skip_special_tokens logprobs top_logprobs",
    "Sampling": "temperature top_k top_p min_p seed n",
    "Repetition": "repetition_penalty presence_penalty frequency_penalty no_repeat_ngram_size "
    "repetition_detection",
    "Reasoning": "thinking reasoning_effort preserve_thinking",
    "Tool calls": "tools tool_choice parallel_tool_calls",
    "Access": "served_model_name allowed_origins allowed_media_domains allowed_local_media_path",
    "Request limits": "max_queue max_body_mb max_media max_input_pixels fetch_timeout drain_timeout",
    "Fixed shapes": "vision_buckets context_buckets batch_sizes prefill_chunk",
    "Compiling": "precision calibrate base hico text_only",
    "Hardware": "device threads tower_device stages ray",
    "Speed and memory": "context max_batch cache_mb prompt_lookup draft",
    "Hugging Face Hub": "revision token offline",
}


def in_sections(*common: str) -> type[TyperCommand]:
    """A class of command whose help lists the `common` flags first, and the others by subject."""

    class Command(TyperCommand):
        def format_options(self, ctx: Any, formatter: Any) -> None:  # their types vary with Typer's version
            parameters = self.get_params(ctx)
            left = {str(each.name): row for each in parameters if (row := each.get_help_record(ctx))}
            sections = {
                "Arguments": [str(each.name) for each in parameters if each.param_type_name == "argument"],
                COMMON: list(common),
                **{heading: names.split() for heading, names in _SECTIONS.items()},
                OTHER: list(left),
            }
            for heading, names in sections.items():
                if rows := [left.pop(name) for name in names if name in left]:
                    with formatter.section(heading):
                        formatter.write_dl(rows, col_max=26)

    return Command
