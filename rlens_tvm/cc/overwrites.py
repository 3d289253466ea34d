"""Finds a command line whose output is one of its own inputs, which clang would destroy."""

import os
from itertools import pairwise


def may_overwrite(words: list[str]) -> bool:
    """A quick look, so that an ordinary compile need not start clang once more."""
    if any(word.startswith(("@", "-x", "--language", "-emit-llvm")) for word in words):
        return True
    joined = ("-o", "-MF", "-MJ", "--output=")
    paths = words + [w[len(flag) :] for w in words for flag in joined if w.startswith(flag)]
    files = list(filter(None, map(_identity, paths)))
    return len(set(files)) < len(files)


def overwritten_input(command: list[str]) -> str | None:
    """clang says which words are inputs and outputs, so every spelling of its flags is met."""
    import re
    import subprocess

    done = subprocess.run([*command, "-ccc-print-bindings"], capture_output=True, check=False)
    jobs = re.findall(r'inputs: \[(.*)\], output: "(.*)"$', os.fsdecode(done.stderr), re.MULTILINE)
    outputs = [output for _, output in jobs]
    lists = "-MF", "-MJ"  # of dependencies and commands, which are no job's own output
    outputs += (word[3:] or after for word, after in pairwise([*command, ""]) if word[:3] in lists)
    written = set(filter(None, map(_identity, outputs)))
    inputs = (name for names, _ in jobs for name in re.findall(r'"(.*?)"(?:, |$)', names))
    return next((name for name in inputs if _identity(name) in written), None)


def _identity(path: str) -> tuple[int, int] | None:
    """The same for every link to a plain file. /dev/null may be both read and written."""
    if not os.path.isfile(path):
        return None
    found = os.stat(path)
    return found.st_dev, found.st_ino
