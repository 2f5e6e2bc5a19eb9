"""Single calls of attention and convolution, beside every installed peer."""

import contextlib
import threading
from collections.abc import Iterator, Mapping, Sequence

import jax

from benchmarks.harness.contenders import Arrays, Contender, one_call, scratch_megabytes
from benchmarks.harness.results import Row
from benchmarks.harness.timing import at_once, in_batches, relative_error, time_interleaved
from benchmarks.harness.tuning import TUNED, own_measurements
from benchmarks.peers import attention, conv
from benchmarks.peers.closest import is_close_rival
from benchmarks.suites import Options
from benchmarks.workloads.cases import BYTES_PER_SECOND, CASES, Case, random_inputs

OPERATIONS = {"attention": attention, "conv": conv}
NAMES = tuple(dict.fromkeys(name for each in OPERATIONS.values() for name in each.IMPLEMENTATIONS))
_ONE_REFERENCE_AT_A_TIME = threading.Lock()  # Each may take gigabytes of scratch.


def cases(_: Options) -> dict[str, Case]:
    return {f"{case.operation}/{_group(case)}/{case.name}": case for case in CASES}


def _group(case: Case) -> str:
    """Sets decoding apart, because every library runs it at the memory's speed."""
    return "decoding" if case.modes == ("fwd",) and case.group == "irregular" else case.group


class Trial:
    """One pass of one case. An implementation that fails or is wrong gets a reason and no time."""

    def __init__(self, path: str, case: Case, mode: str, closest: bool) -> None:
        self.case, self.operation = case, OPERATIONS[case.operation]
        every = self.operation.IMPLEMENTATIONS
        self.names = [name for name in every if not closest or is_close_rival(name, case, mode)]
        card = jax.devices()[0].device_kind
        floor = round(case.floor(mode, card), 1) if card in BYTES_PER_SECOND else None
        self.row, self.inputs = Row(path, mode, {}, floor), random_inputs(case, mode)
        expected, self.allowed = self.operation.expected(case, self.inputs[0], mode == "train")
        with _ONE_REFERENCE_AT_A_TIME:
            self._wanted = jax.block_until_ready(expected.results())
        self._judge = jax.jit(lambda a, b: relative_error(self.operation.sample(case, a), b))
        self.contenders: dict[str, Contender] = {}

    @contextlib.contextmanager
    def _skipping(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as failure:  # Peers refuse a case with all sorts of exceptions.
            reason = " ".join(str(failure).split())[:160]
            self.row.skipped[name] = f"{type(failure).__name__}: {reason}"

    def compile(self, names: Sequence[str]) -> None:
        for name in filter(self.names.__contains__, names):
            with self._skipping(name):
                self.contenders[name] = self.operation.contender(
                    name, self.case, self.inputs, self.row.mode == "train"
                )

    def call_to_tune(self, arrays: Arrays) -> Arrays:
        function = self.operation.IMPLEMENTATIONS[TUNED](self.case)
        return one_call(function, arrays, self.row.mode == "train")

    def error(self, name: str) -> float:
        return float(self._judge(self.contenders[name].results(), self._wanted))

    def check_and_time(self, rounds: int) -> Row:
        right = {}
        for name, contender in self.contenders.items():
            with self._skipping(name):
                if (error := self.error(name)) <= self.allowed:
                    right[name] = contender
                else:
                    self.row.wrong[name] = f"relative error {error:.3g}"
        self.row.microseconds.update(time_interleaved(right, rounds))
        self.row.scratch_megabytes.update(scratch_megabytes(right))
        return self.row


def run(cases: Mapping[str, Case], options: Options, own: str = "jaxplay") -> Iterator[Row]:
    names = list(dict.fromkeys([own, *(NAMES if options.peers is None else options.peers)]))
    # XLA's autotuners take turns at the GPU. Those of other libraries, and `tune`, do not.
    serial = [name for name in names if name.startswith(("torch", "tokamax"))]

    def prepare(work: tuple[str, Case, str]) -> Trial:
        trial = Trial(*work, options.closest)
        trial.compile([name for name in names if name not in (*serial, TUNED)])
        with contextlib.suppress(Exception):  # The real check records any failure.
            trial.error(own)  # Compiles the check while other threads work.
        return trial

    def add_tuned(batch: Sequence[Trial]) -> None:
        if TUNED in names and (trials := [each for each in batch if TUNED in each.names]):
            inputs = [each.inputs[0] for each in trials]
            with own_measurements() as tune:
                tune(lambda inputs: list(map(Trial.call_to_tune, trials, inputs)), inputs)
                at_once(lambda each: each.compile([TUNED]), trials)

    work = [(path, case, mode) for path, case in cases.items() for mode in case.modes]
    for trial in in_batches(prepare, work, options.jobs, add_tuned):
        trial.compile(serial)
        yield trial.check_and_time(options.rounds)
