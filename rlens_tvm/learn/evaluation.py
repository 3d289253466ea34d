"""The run behind the `evaluate` command."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing

from rlens_tvm.config.entries import Entry, split_programs
from rlens_tvm.config.options import Options
from rlens_tvm.ir.records import SCORE
from rlens_tvm.ir.result import SCHEMA
from rlens_tvm.learn.scores import score, score_one_compile
from rlens_tvm.policy.policies import Policies
from rlens_tvm.programs.search import PROGRAM
from rlens_tvm.search.program_job import open_program
from rlens_tvm.search.tasks import open_kernels, open_tasks, require_llvm_hints, require_real
from rlens_tvm.store.database import Store
from rlens_tvm.views.progress import counted
from rlens_tvm.views.study import Row

_SAME_SCORE = "identity", "workload", "schedule", "mcpu", "cpu", "seed", "trials"


def evaluate_each(
    entries: Sequence[Entry], options: Options, names: Sequence[str], seeds: int
) -> Iterator[Row]:
    """Each score goes to the store as it is found."""
    require_llvm_hints(entries, options)
    policies = {name: Policies(name) for name in names}
    with closing(Store(options.store)) as store:
        for row in _scores(entries, options, policies, seeds):
            row["identity"] = policies[row["policy"]].name
            store.note(SCORE, [row[field] for field in _SAME_SCORE], row)
            yield row


def _scores(
    entries: Sequence[Entry], options: Options, policies: Mapping[str, Policies], seeds: int
) -> Iterator[Row]:
    """The policies take turns on each kernel, so that they meet the machine in the same mood."""
    trials = options.trials or 1
    if trials == 1 and all(each.checkpoint or each.name == "stock" for each in policies.values()):
        programs, entries = split_programs(entries)
        if programs:
            yield from _whole_programs(programs, options, policies)
        if not entries:
            return
    with open_kernels(entries, options) as (device, kernels):
        require_real(device, "results")
        for kernel, entry in counted([*kernels.items()], "kernels"):
            facts = {
                "workload": str(kernel.runner.workload),
                "schedule": str(kernel.schedule),
                "mcpu": kernel.runner.target.mcpu,
                "cpu": device.cpu,
                "family": entry.family,
                "origin": "C" if entry.workload.language in ("C", "program") else "TVM",
                "tile": entry.tile,
                "hot_spills": kernel.stock.registers.hot_spills,
            }
            for seed in range(options.seed, options.seed + seeds):
                for name, policy in policies.items():
                    policy.require_fit(kernel.runner.target)
                    marks = {max(1, trials // 4), trials}
                    for found in score(kernel, policy.make(kernel, seed), sorted(marks)):
                        yield {"schema": SCHEMA, **facts, "policy": name, "seed": seed, **found}


def _whole_programs(
    entries: Sequence[Entry], options: Options, policies: Mapping[str, Policies]
) -> Iterator[Row]:
    with open_tasks(entries, options) as (_, pool, tasks):
        require_real(pool.device, "results")
        for task in counted(tasks, "programs"):
            facts: Row = {"workload": str(task.workload), "schedule": str(PROGRAM), "family": ""}
            facts |= {"mcpu": task.target.mcpu, "origin": "program", "tile": False}
            facts |= {"hot_spills": None, "seed": options.seed, "trials": 1, "cpu": pool.device.cpu}
            with open_program(task, options, pool) as runner:
                for name, policy in policies.items():
                    policy.require_fit(task.target)
                    found = score_one_compile(runner, name.strip())
                    yield {"schema": SCHEMA, **facts, "policy": name, **found}
