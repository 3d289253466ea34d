"""The helper process that holds TVM's compiler, and runs users' schedule files."""

from collections.abc import Callable

from rlens_tvm.support.process import Message, hide_tvms_extras, serve


def _set_up() -> Callable[[Message], Message]:
    hide_tvms_extras()
    from rlens_tvm.backends.tvm_requests import handle

    return handle


if __name__ == "__main__":
    serve(_set_up)
