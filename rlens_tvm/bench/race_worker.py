"""The helper process that runs race.py."""

from collections.abc import Callable

from rlens_tvm.support.process import Message, serve


def _set_up() -> Callable[[Message], Message]:
    from rlens_tvm.bench import race

    race.keep_freed_memory()
    return race.race


if __name__ == "__main__":
    serve(_set_up)
