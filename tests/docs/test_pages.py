"""Every link in the manual leads somewhere, and every command in it exists as it is written."""

import re
import shlex
from pathlib import Path

import pytest
import typer

from otoflow_cli.reference import iterate_commands, render_reference

ROOT = Path(__file__).parents[2]
COMMANDS = dict(iterate_commands())
COMMAND_PATTERN = re.compile(
    r"(?:^\s*|\$ |\$\(|-- |&& |\| |/bin/)(?:\w+=\S+ )*(otoflow [^#&;>)\n]+?)\s*(?:[#&;>)]|\| |$)", re.M
)


def extract_code(tokens):
    """Each piece of code, and whether it is a block that someone might paste."""
    for token in tokens:
        if token.type == "code_inline":
            yield token.content, False
        elif token.type in ("fence", "code_block") and token.info in ("", "sh", "console"):
            yield token.content.replace("\\\n", " "), True


def check_command_line(line, is_complete):
    """A mention or a synopsis may leave things out. A `is_complete` line must parse, and lack nothing."""
    words = shlex.split(re.sub(r"[][]", "", line) if "[" in line.split("'")[0].split('"')[0] else line)
    length = next((n for n in (3, 2) if " ".join(words[:n]) in COMMANDS), None)
    if length is None:
        is_group = any(path.startswith(" ".join(words[:2]) + " ") for path in COMMANDS)
        assert words[1] == "--help" or (is_group and len(words) == 2), f"{line}: no such command"
        return
    command, arguments = COMMANDS[" ".join(words[:length])], words[length:]
    known = {"--help", *(name for parameter in command.params for name in parameter.opts)}
    assert {word.partition("=")[0] for word in arguments if word.startswith("--")} <= known, line
    if is_complete and " [-" not in line and "--help" not in arguments:
        values, extra, _ = command.make_parser(typer.Context(command)).parse_args(arguments)
        assert not extra, line
        assert all(
            values.get(parameter.name)
            for parameter in command.params
            if parameter.required and not parameter.envvar
        ), line


@pytest.mark.parametrize(
    "line",
    ["otoflow train x", "otoflow site join", "otoflow run x --epochs 3", "otoflow ingest", "otoflow ui x"],
)
def test_a_wrong_line_would_be_noticed(line):
    [found] = COMMAND_PATTERN.findall(f"$ OTOFLOW_HOME=h {line}   # a remark")
    with pytest.raises(AssertionError):
        check_command_line(found, is_complete=True)


def test_commands_scripts_and_make_targets_exist(page, parse_page):
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.M)
    for code, whole in extract_code(parse_page(page)):
        for line in COMMAND_PATTERN.findall(code):
            check_command_line(line, whole)
        for script in re.findall(r"\b(?:benchmarks|tests)/[\w/]+\.(?:py|sh)\b", code):
            assert (ROOT / script).is_file(), script
        for target in re.findall(r"^(?:\$ )?make ([a-z-]+)", code, re.M):
            assert target in targets, f"make {target}"


def extract_links(tokens):
    for token in tokens:
        if token.type in ("link_open", "image"):
            yield token.attrs.get("href") or token.attrs["src"]
        elif token.type in ("html_block", "html_inline"):
            yield from re.findall(r'(?:src|href)="([^"]+)"', token.content)


def extract_anchors(tokens):
    titles = (tokens[at + 1].content for at, token in enumerate(tokens) if token.type == "heading_open")
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


def test_links_and_anchors_resolve(page, parse_page):
    for link in extract_links(parse_page(page)):
        if not link.startswith(("https://", "http://")):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            assert target.exists(), link
            assert not anchor or anchor in extract_anchors(parse_page(target)), link


def test_the_index_lists_every_page(parse_page):
    listed = {link.partition("#")[0] for link in extract_links(parse_page("docs/README.md"))}
    assert {page.name for page in ROOT.glob("docs/*.md")} - listed == {"README.md"}


def test_the_command_reference_is_current():
    assert (ROOT / "docs/commands.md").read_text() == render_reference(), "run `make compile`"
