"""The reference lists every config key, command, flag and public name, and the manual's links lead somewhere."""

import argparse
import ast
import importlib
import re
from pathlib import Path

import config_reference
import pytest

from moe.cli import COMMANDS
from moe.training.config import Config

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
PLUG_INS = sorted(f"moe.integrations.{path.parent.name}" for path in ROOT.glob("moe/integrations/*/__init__.py"))


def section(text, level, title):
    """What is under a heading, up to the next one of that level."""
    parts = re.split(rf"^{'#' * level} (.*)\n", text, flags=re.MULTILINE)
    found = dict(zip(parts[1::2], parts[2::2], strict=True))
    assert title in found, f"there is no heading for {title}"
    return found[title]


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_config_key_has_a_description():
    outer = list(config_reference.keys(Config))
    inner = [each for key in outer for each in config_reference.inner_keys(key)]
    assert {"parallel.dp", "faults.N.rank", "megatron.checkpoint"} <= {key.name for key in inner}
    assert [key.name for key in outer + inner if not key.description] == []


def test_the_config_reference_is_current():
    page = config_reference.PAGE.read_text(encoding="utf-8")
    assert page == config_reference.render(), "run `python scripts/checks/config_reference.py`"


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_and_flag_is_listed(name):
    parser = argparse.ArgumentParser(add_help=False)
    importlib.import_module(f"moe.cli.{name}").add_arguments(parser)
    flags = {flag for action in parser._actions for flag in action.option_strings}
    text = section((ROOT / "docs/reference/commands.md").read_text(encoding="utf-8"), 2, name)
    first_column = " ".join(re.findall(r"^\| (.*?) \|", text, re.MULTILINE))
    assert set(re.findall(r"`(--?[\w-]+)", first_column)) == flags


@pytest.mark.parametrize("package", ["nonuniform", "nonuniform.layers", "moe", *PLUG_INS])
def test_every_public_name_is_listed(package):
    # Read, not imported: the plug-ins need packages that are optional and slow to load.
    source = ROOT.joinpath(*package.split("."), "__init__.py").read_text(encoding="utf-8")
    names = ast.literal_eval(re.search(r"^__all__ = (\[.*?\])", source, re.DOTALL | re.MULTILINE)[1])
    text = section((ROOT / "docs/reference/api.md").read_text(encoding="utf-8"), 2, package)
    assert set(re.findall(r"^### (\w+)", text, re.MULTILINE)) == set(names)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_relative_links_resolve(page):
    broken = []
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and target.suffix == ".md" and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []
