"""The layout of --help."""

import re

import pytest
import typer
from typer.testing import CliRunner

from foveal.cli.main import app

COMMANDS = typer.main.get_command(app).commands
LONG = sorted(name for name, command in COMMANDS.items() if len(command.params) > 8)


def help_of(*words):
    """As a terminal of 80 columns shows it."""
    return CliRunner().invoke(app, [*words, "--help"], prog_name="foveal", terminal_width=78).output


def flags_by_heading(name):
    _, *parts = re.split(r"^(\S.*):\n", help_of(name), flags=re.MULTILINE)
    terms = (re.findall(r"^  (-\S+(?: \S+)*)", body, flags=re.MULTILINE) for body in parts[1::2])
    flags = (re.findall(r"(?<!\S)--?[a-z][a-z-]*", " ".join(each)) for each in terms)
    return dict(zip(parts[::2], flags, strict=True))


@pytest.mark.parametrize("name", LONG)
def test_a_long_command_lists_each_flag_once_under_its_subject_with_the_common_ones_first(name):
    sections = flags_by_heading(name)
    flags = [flag for each in COMMANDS[name].params for flag in (*each.opts, *each.secondary_opts)]
    expected = ["-h", "--help", *(flag for flag in flags if flag.startswith("-"))]
    assert sorted(flag for listed in sections.values() for flag in listed) == sorted(expected)
    assert next(heading for heading in sections if heading != "Arguments") == "Common options"
    assert sections["Other options"] == ["-h", "--help"]  # a new flag needs a place in help_sections.py


@pytest.mark.parametrize("name", COMMANDS)
def test_help_is_plain_text_that_fits_80_columns_and_explains_every_parameter(name):
    text = help_of(name)
    assert text.isascii() and "\x1b" not in text
    assert [line for line in text.splitlines() if len(line) > 80] == []
    assert [each.name for each in COMMANDS[name].params if not each.help] == []


def test_the_list_of_commands_cuts_no_summary_short():
    rows = help_of().partition("Commands:\n")[2].splitlines()
    assert [row.split()[0] for row in rows] == list(COMMANDS)
    assert [row for row in rows if row.endswith("...")] == []
