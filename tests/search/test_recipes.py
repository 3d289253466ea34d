"""Follows docs/extending.md on a copy of the package."""

import os
import re
import shutil
import subprocess
import sys

import pytest
from support import ROOT

PAGE = (ROOT / "docs/extending.md").read_text()
COMMANDS = re.findall(r"```sh\n(.*)\n```", PAGE)


@pytest.fixture(scope="module")
def extended(tmp_path_factory):
    folder = tmp_path_factory.mktemp("extended")
    shutil.copytree(ROOT / "rlens_tvm", folder / "rlens_tvm")
    files = re.findall(r"This is\s`(\S+)`:\n\n```python\n(.*?)```", PAGE, re.S)
    assert len(files) == PAGE.count("```python")
    for path, text in files:
        (folder / path).write_text(text)
    for path, lines in re.findall(r"(?m)^--- (\S+)\n((?:(?!---)[-+ ].*\n)+)", PAGE):
        old, new = (re.sub(rf"(?m)^[{gone}].*\n|^.", "", lines) for gone in "+-")
        text = (folder / path).read_text()
        assert text.count(old) == 1, path
        (folder / path).write_text(text.replace(old, new))
    return folder


@pytest.mark.long
@pytest.mark.parametrize("command", COMMANDS)
def test_each_recipe_works(extended, command):
    paths = os.pathsep.join([str(extended), *os.environ.get("PYTHONPATH", "").split(os.pathsep)])
    done = subprocess.run(
        command.replace("python", sys.executable, 1).split(),
        cwd=extended,
        env=os.environ | {"PYTHONPATH": paths},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert "failed" not in done.stdout + done.stderr
