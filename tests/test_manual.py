"""The commands in the README, the manual and the recipes."""

import csv
import json
import os
import re
import shlex
import subprocess
from pathlib import Path

import pytest

from foldstream.cli import COMMANDS, app
from foldstream_stream import synthetic
from foldstream_stream.broker import free_port
from tests.serving import installed

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def commands(page):
    lines = re.findall(r"^    foldstream (.*)", page.read_text().replace("\\\n", " "), re.MULTILINE)
    return [shlex.split(line, comments=True) for line in lines]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_command_parses_and_every_link_leads_somewhere(page, monkeypatch):
    monkeypatch.chdir(ROOT)
    for command in commands(page):
        app.parse_args(command, exit_on_error=False)
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        assert (target := page.parent / path if path else page).exists()
        assert not anchor or re.search(f"^#+ {anchor.replace('-', '.')}$", target.read_text(), re.M | re.I)


@pytest.mark.parametrize(
    "recipe", sorted((ROOT / "export" / "recipes").iterdir()), ids=lambda path: path.name
)
def test_every_recipe_parses(recipe):
    _, bound, _ = app.parse_args(
        ["train", "data.csv", "--out=bundle", f"--recipe={recipe}"], exit_on_error=False
    )
    assert bound.kwargs["options"].label
    bound.kwargs["options"].check()


def test_every_command_is_in_the_manual():
    manual = "".join(page.read_text() for page in PAGES)
    assert [name for name in COMMANDS if f"foldstream {name}" not in manual] == []


def test_the_walk_from_a_csv_to_a_service(tmp_path, kafka):
    for name, posts in (("posts.csv", synthetic.posts(600)), ("new.csv", synthetic.posts(100, 1, 600))):
        rows = list(posts)
        with (tmp_path / name).open("w", newline="") as file:
            csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
    env = os.environ | {"FOLDSTREAM_HTTP": f"127.0.0.1:{free_port()}", "XDG_STATE_HOME": str(tmp_path)}
    steps = {}
    for step in commands(ROOT / "docs" / "walkthrough.md"):
        kind = "TRAINING" if step[0] in ("train", "evaluate") else "SERVICE"
        steps[step[0]] = [*installed(kind), *(word.replace("127.0.0.1:9092", kafka.address) for word in step)]

    def run(name):
        return subprocess.run(
            steps[name], cwd=tmp_path, env=env, check=True, stdout=subprocess.PIPE, timeout=300
        ).stdout

    for name in ("train", "evaluate", "predict"):
        run(name)
    with subprocess.Popen(steps["serve"], cwd=tmp_path, env=env) as worker:
        try:
            run("feed")
            kafka.wait_for("predictions", 100)
            online = [json.loads(line) for line in run("tail").splitlines()]
        finally:
            worker.terminate()
    with (tmp_path / "predictions.csv").open(newline="") as file:
        offline = {row["id"]: row["mood"] for row in csv.DictReader(file)}
    assert {each["id"]: each["predictions"]["mood"]["label"] for each in online} == offline
    assert len(offline) == 100 and (tmp_path / "new.html").exists()
