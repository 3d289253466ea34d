"""`tune --budget 0`: a kernel for any target, which is neither run nor timed."""

from collections.abc import Iterator, Sequence

from rlens_tvm.backends import catalog
from rlens_tvm.backends.built import Built
from rlens_tvm.config.entries import Entry, split_programs
from rlens_tvm.config.options import Options, prepare_folder
from rlens_tvm.ir.result import Result
from rlens_tvm.policy.policies import POLICIES
from rlens_tvm.search.fixed_kernel import FixedKernel
from rlens_tvm.search.publisher import Publisher
from rlens_tvm.search.records import best_known
from rlens_tvm.search.runner import Candidate, CandidateBuilder, Choice
from rlens_tvm.search.tasks import (
    fixed_schedule,
    kind_of,
    open_builder,
    require_sense,
    target_request,
)
from rlens_tvm.support.errors import InputError, quote


def build_each(entries: Sequence[Entry], options: Options) -> Iterator[Result]:
    """The store's best for that CPU, or else the default schedule with the policy's one compile."""
    backend = require_sense(entries, options)
    for flag in ("tracker", "trials", "require_gpu"):
        if getattr(options, flag):
            raise InputError(f"--budget 0 runs nothing, so it takes no --{flag.replace('_', '-')}")
    for entry in split_programs(entries)[0]:
        raise InputError(
            f"{quote(entry.workload)} is a program, whose hints need a run; with no device, "
            "build it with rlens-cc"
        )
    policies = POLICIES[backend.kind](options.policy)
    if not policies.checkpoint and policies.name not in ("stock", "learned:occupancy"):
        raise InputError("with --budget 0, --policy is learned, stock or a file")
    prepare_folder(options.out)
    with open_builder(entries, options.timeout) as builder:
        for entry in entries:
            target = backend.offline_target(target_request(entry, options), builder)
            policies.require_fit(target)
            workload = kind_of(entry.workload).inspect(entry.workload, target, options, builder)
            if fixed := fixed_schedule(entry, options):
                catalog.family_for(workload, fixed, target.kind)
                choice = Choice(target, Candidate(fixed), False)
            else:
                own = options.model_copy(update={"winograd": options.winograd and not entry.plain})
                choice = best_known(builder, workload, target, own)
            bench, winner = CandidateBuilder(builder, workload, choice.target), choice.candidate
            publisher = Publisher(bench, None, options, fixed)
            if not choice.tuned and isinstance(bench.build(winner), Built):
                kernel = FixedKernel(bench, winner.schedule)
                winner = winner._replace(hints=kernel.one_compile(policies.checkpoint))
            origin = "the store's best" if choice.tuned else "untuned"
            note = f"{origin}, and built with no device: this run neither checked nor timed it"
            result = publisher.result("ok", notes=[note], repeats=entry.repeats)
            yield publisher.ship(winner, bench.build(winner), result)
