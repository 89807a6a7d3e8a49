"""How a workload is described, and how asv comes to time it."""

import functools
import itertools
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import numpy as np

import pyembed as pe

ISAS = ["avx512", "avx2", "sse4", "neon", "scalar"]
Call = Callable[[Any], Any]


def close(ours: Any, theirs: Any) -> bool:
    tolerance = 4e-3 if ours.dtype == np.float16 else 2e-5
    error = np.abs(ours.astype(np.float64) - theirs).max()
    return bool(ours.shape == theirs.shape and error <= tolerance * np.abs(theirs).max())


def unchanged(item: Any) -> Any:
    return item


def tensor(array: Any) -> Any:
    import torch

    return None if array is None else torch.from_numpy(array)


@dataclass
class Job:
    """Built outside the timing. Each call takes one of `inputs`, in turn."""

    ours: Call
    inputs: Sequence[Any]
    items: int  # rows or elements, for each call
    bytes_moved: int
    peer: Callable[[], Call] | None = None  # imports the peer when asked
    numpy: Callable[[], Call] | None = None
    agree: Callable[[Any, Any], bool] = close
    fetched_rows: Any = None  # the bytes that the inputs index, if memory sets the pace
    our_input: Call = unchanged  # these two turn an input into each side's argument, untimed
    peer_input: Call = tensor
    cleanup: Callable[[], object] | None = None  # ends its files, threads or processes


@dataclass
class Case:
    build: Callable[..., Job]
    tag: str
    title: str
    parameters: dict[str, Any] = field(default_factory=dict)
    threads: int = 1

    @property
    def operator(self) -> str:
        return self.build.__name__

    @property
    def module(self) -> str:
        return self.build.__module__.rpartition(".")[2]

    @property
    def label(self) -> str:
        shown = self.parameters | ({"threads": self.threads} if self.threads > 1 else {})
        return ",".join(key if value is True else f"{key}={value}" for key, value in shown.items())

    @property
    def name(self) -> str:
        return f"{self.operator}({self.label})"

    @property
    def workload(self) -> str:
        """The row of the published table that the case counts towards."""
        title = self.title or f"`{self.operator}`"
        return title if self.threads == 1 else f"{title}, {self.threads} threads"

    def job(self) -> Job:
        return self.build(np.random.default_rng(0), **self.parameters)


def grid(build: Callable[..., Job], tag: str, title: str = "", /, **choices: Any) -> list[Case]:
    """A case for each combination of the parameters that are given as lists."""
    lists = {key: value if isinstance(value, list) else [value] for key, value in choices.items()}
    cases = []
    for values in itertools.product(*lists.values()):
        chosen = {
            key: value for key, value in zip(lists, values, strict=True) if value is not False
        }
        cases.append(Case(build, tag, title, chosen, chosen.pop("threads", 1)))
    return cases


def suite(name: str, cases: Sequence[Case], tag: str) -> type:
    """An asv benchmark class for the cases with this tag."""
    by_label = {case.name: case for case in cases if case.tag == tag}

    @functools.lru_cache(1)  # asv calls setup before every sample
    def prepare(label: str) -> tuple[Job, Any]:
        job = by_label[label].job()
        return job, itertools.cycle(list(map(job.our_input, job.inputs)))

    class Suite:
        params = list(by_label), ISAS
        param_names = "case", "isa"
        timeout = 300
        warmup_time = 0.03
        repeat = 3, 6, 2.0

        def setup(self, label: str, isa: str) -> None:
            self.stack = ExitStack()
            if isa not in pe.available_isas():
                raise NotImplementedError(f"this machine cannot run {isa}")
            try:
                job, self.inputs = prepare(label)
            except ModuleNotFoundError as error:  # asv's own environments have no extras
                raise NotImplementedError(f"this workload needs {error.name}") from None
            self.call = job.ours
            if job.cleanup:
                self.stack.callback(prepare.cache_clear)
                self.stack.callback(job.cleanup)
            pe.set_num_threads(by_label[label].threads)
            self.stack.enter_context(pe.use_isa(isa))

        def teardown(self, label: str, isa: str) -> None:
            self.stack.close()

        def time_call(self, label: str, isa: str) -> None:
            self.call(next(self.inputs))

        # asv cannot see changes to the workloads themselves: raise this when one changes.
        time_call.version = "2"  # type: ignore[attr-defined]

    Suite.__name__ = name
    return Suite
