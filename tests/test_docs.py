"""Runs the manual's snippets, and follows its links."""

import importlib.util
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import typer
from markdown_it import MarkdownIt

import fp8plan
from fp8plan.cli.app import app
from tests.support import build_llama

ROOT = Path(__file__).parents[1]
PAGES = {
    path: MarkdownIt().enable("table").parse(path.read_text(encoding="utf-8"))
    for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
}


def find_snippets(language):
    fences = ((path, token) for path, tokens in PAGES.items() for token in tokens if token.type == "fence")
    return {f"{path.name}:{token.map[0] + 1}": token.content for path, token in fences if token.info == language}


def parametrize_text(text_by_id):
    return pytest.mark.parametrize("text", text_by_id.values(), ids=text_by_id)


SHELL_LINES = [line for text in find_snippets("sh").values() for line in text.splitlines()]
SCRIPT = """
import torch, fp8plan
from torch.distributed.fsdp import fully_shard
from tests.support import build_llama, train_steps

torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
model = build_llama().to("cuda" if torch.cuda.is_available() else "cpu")
optimizer = torch.optim.AdamW(model.parameters())
{}
losses = train_steps(model, optimizer, 3)
print(losses[-1] < losses[0], fp8plan.verify(model).state_bytes < 7 * model.num_parameters())
"""


def select_tier(text_by_id):
    """Keep the README's snippets in the quick tier. Each snippet starts a process."""
    return [
        pytest.param(text, id=name, marks=() if name.startswith("README") else pytest.mark.full)
        for name, text in text_by_id.items()
    ]


@pytest.mark.parametrize("text", select_tier(find_snippets("python")))
def test_python_snippet_trains_a_model_with_the_planned_state(text):
    assert subprocess.check_output([sys.executable, "-c", SCRIPT.format(text)], text=True, cwd=ROOT) == "True True\n"


@parametrize_text(find_snippets("yaml"))
def test_yaml_snippet_changes_the_plan(text, tmp_path):
    (path := tmp_path / "my.yaml").write_text(text)
    with torch.device("meta"):
        model = build_llama(hidden_size=4096, intermediate_size=14336, num_hidden_layers=3)
    assert fp8plan.diff(fp8plan.analyze(model, path), fp8plan.analyze(model))


@pytest.mark.parametrize("line", [line for line in SHELL_LINES if re.match("fp8plan (?!launch)", line)])
def test_shell_snippet_succeeds(line, tmp_path, command):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    exit_code, output, _ = command(*shlex.split(line, comments=True)[1:])
    assert exit_code == 0
    assert "GiB" in output


def test_commands_and_options_match_the_documentation():
    commands = typer.main.get_command(app).commands
    page = (ROOT / "docs/commands.md").read_text(encoding="utf-8")
    parameters = [parameter for command in commands.values() for parameter in command.params]
    options = {name for parameter in parameters for name in parameter.opts if name.startswith("--")}
    assert set(re.findall(r"(?<![\w-])--[a-z][a-z-]*", page)) == options
    assert set(re.findall(r"fp8plan ([a-z]+)", page)) == set(commands)


def test_api_matches_the_documentation():
    page = (ROOT / "docs/training.md").read_text(encoding="utf-8")
    assert [name for name in fp8plan.__all__ if not re.search(f"`{name}[(`]", page)] == []


def test_documented_benchmarks_exist():
    names = {name for path in PAGES for name in re.findall(r"python -m ([\w.]+)", path.read_text(encoding="utf-8"))}
    assert [name for name in names if not importlib.util.find_spec(name)] == []


def get_anchors(path):
    titles = (PAGES[path][index + 1].content for index, token in enumerate(PAGES[path]) if token.type == "heading_open")
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_links_have_targets(path):
    links = (part.attrs.get("href") or part.attrs.get("src") for token in PAGES[path] for part in token.children or ())
    for link in (link for link in links if link and "://" not in link):
        name, _, anchor = link.partition("#")
        target = (path.parent / name).resolve() if name else path
        assert target.exists(), link
        assert not anchor or anchor in get_anchors(target), link
