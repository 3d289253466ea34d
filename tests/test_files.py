"""No command replaces a file that it did not write, and two at once leave one whole result."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from rlens_tvm import InputError
from rlens_tvm.support.files import locked, marked, replace_file, replace_files

OURS = marked(b"# ours")


def contents(folder):
    return {str(p.relative_to(folder)): p.is_file() and p.read_bytes() for p in folder.rglob("*")}


@pytest.mark.parametrize(
    "make",
    [
        lambda path: path.write_text("my notes\n# ours"),
        lambda path: path.mkdir(),
        lambda path: path.symlink_to("other"),
        lambda path: path.symlink_to("missing"),
        os.mkfifo,
    ],
)
def test_what_is_not_ours_is_refused(tmp_path, make):
    (tmp_path / "other").write_text("# ours")
    make(tmp_path / "file")
    before = contents(tmp_path)
    with pytest.raises(InputError, match="file' is in the way"):
        replace_file(tmp_path / "file", b"# ours", OURS)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("old", [b"", b"# ours, and old"])
def test_our_file_is_replaced_and_no_other(tmp_path, old):
    (tmp_path / "file").write_bytes(old)
    (tmp_path / "file.partial").write_text("mine")
    replace_file(tmp_path / "file", b"# ours", OURS)
    assert contents(tmp_path) == {"file": b"# ours", "file.partial": b"mine"}
    assert (tmp_path / "file").stat().st_mode == (tmp_path / "file.partial").stat().st_mode


def test_a_failed_write_changes_nothing(tmp_path):
    replace_files(tmp_path, {"a": b"old", "lib/b": b"old"})
    with pytest.raises(InputError, match=r"cannot write .*lib/b"):
        replace_files(tmp_path, {"a": b"new", "lib/b": lambda path: path.read_bytes()}, ["a"])
    assert contents(tmp_path) == {"a": b"old", "lib": False, "lib/b": b"old"}


def test_a_reader_sees_the_files_of_one_writer(tmp_path):
    def write_and_read(number):
        with locked(tmp_path):
            replace_files(tmp_path, dict.fromkeys("abcdef", b"%d" % number))
        with locked(tmp_path, shared=True):
            return len(set(contents(tmp_path).values()))

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(write_and_read, range(24))) == {1}
