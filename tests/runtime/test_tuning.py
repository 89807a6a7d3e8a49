"""PYEMBED_TUNING, and the command that finds a value for it."""

import numpy as np
import pytest
from click.testing import CliRunner
from helpers import make_table, run_python
from numpy.testing import assert_array_equal

import pyembed as pe
from pyembed._kernels import runtime
from pyembed._runtime.tuning import RECORDS, describe, parse
from pyembed.cli import _tune, main

BUILT_IN = RECORDS[runtime.MICROARCHITECTURE]


@pytest.mark.parametrize(
    ("text", "record", "changes"),
    [
        ("", runtime.MICROARCHITECTURE, {}),
        (" Zen4 ", "zen4", {}),
        ("l2_distance=5", runtime.MICROARCHITECTURE, {"l2_distance": 5}),
        ("zen5, l3_bytes = 8589934592,", "zen5", {"l3_bytes": 2**33}),
        ("generic,PREFETCH_TWICE=True,prefetch_twice=1", "generic", {"prefetch_twice": True}),
    ],
)
def test_values(text, record, changes):
    assert parse(text) == RECORDS[record] | changes == parse(describe(parse(text)))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("zen9", "'zen9' is not a built-in record; they are: generic, "),
        ("zen4,zen5", "'zen5' is not of the form field=value"),
        ("distance=4", "'distance' is not a field; they are: l2_bytes, "),
        ("l2_distance=-1", "l2_distance must be a whole number of 0 or more, not '-1'"),
        ("l2_distance=1.5", "must be a whole number"),
        ("l2_distance=", "must be a whole number"),
        ("l2_distance=²", "must be a whole number"),
        ("l2_distance=4294967296", "l2_distance is too large"),
        ("l2_bytes=" + "9" * 19, "l2_bytes is too large"),
        ("prefetch_ids=2", "prefetch_ids must be 0 or 1"),
        ("l2_distance=4,l2_distance=5", "l2_distance is given two values"),
    ],
)
def test_bad_values_name_the_cause(text, cause):
    with pytest.raises(ValueError, match=cause):
        parse(text)


def test_the_environment_applies_a_value():
    shown = run_python(
        "import pyembed; pyembed.show_runtime()", PYEMBED_TUNING="zen5,l2_distance=5"
    )
    assert " zen5,l2_distance=5\n" in shown.stdout


@pytest.mark.parametrize("text", ["fast", "memory_distance=97", "zen4,memory_distance=96"])
def test_a_bad_value_fails_the_import(text):
    stderr = run_python("import pyembed", check=False, PYEMBED_TUNING=text).stderr
    assert stderr.splitlines()[-1].startswith(f"ImportError: PYEMBED_TUNING={text!r}: ")


def test_no_value_changes_a_result(isa, rng, tuning):
    tables = [make_table(rng, fmt, dim, rows=500) for fmt, dim in [("int4", 72), ("fp32", 130)]]
    ids = rng.integers(0, 500, (9, 50))

    def results():
        ops = pe.embedding_bag, pe.embedding
        pooled = [
            op(given, table) for op in ops for table in tables for given in (ids, ids.T[:, :2])
        ]
        return np.hstack([result.ravel() for result in pooled])

    expected = results()
    for _ in range(12):
        fields = {}
        for name, value in BUILT_IN.items():
            values = [0, 1] if isinstance(value, bool) else [0, 1, 7, 64, 96]
            fields[name] = int(rng.choice([0, 10**9] if name.endswith("bytes") else values))
        tuning(**fields | {"prefetch_in_bursts": fields["memory_distance"] in (0, 1, 64)})
        assert_array_equal(results(), expected)


def model(rng, gain_of, noise):
    """A timer for a processor on which each tuning has a known gain."""
    return lambda workload, tunings: [
        rng.lognormal(0, noise) / gain_of(workload, tuning) for tuning in tunings
    ]


def test_the_search_finds_what_is_faster(rng):
    def gain_of(workload, tuning):
        return 1.3 ** (tuning["l2_distance"] == 16) * 1.2 ** (tuning["warm_distance"] == 48)

    best, gain = _tune.search(model(rng, gain_of, 0.002), BUILT_IN, 0)
    assert best == BUILT_IN | {"l2_distance": 16, "warm_distance": 48}
    assert gain.overall == pytest.approx(1.56, rel=0.01)


@pytest.mark.parametrize(
    ("gain", "noise", "suffix"), [(1.5, 0.002, ",l2_distance=4"), (1.04, 0.002, ""), (1, 0.1, "")]
)
def test_only_a_clear_gain_displaces_the_built_in_record(rng, monkeypatch, gain, noise, suffix):
    timer = model(rng, lambda _, tuning: gain ** (tuning["l2_distance"] == 4), noise)
    search = _tune.search
    monkeypatch.setattr(_tune, "search", lambda _, record, seconds: search(timer, record, 0))
    output = CliRunner().invoke(main, ["tune", "--table-mb=4"]).output
    assert output.endswith(f"\nPYEMBED_TUNING={runtime.MICROARCHITECTURE}{suffix}\n")
    assert f"Gain: {gain:.2f}x" in output or noise > 0.01


def test_a_small_gain_does_not_excuse_a_large_loss(rng):
    def gain_of(workload, tuning):
        return (0.7 if workload.name == "bags of 2 in RAM" else 1.15) ** (
            tuning["l2_distance"] == 4
        )

    assert _tune.search(model(rng, gain_of, 0.002), BUILT_IN, 0) == (BUILT_IN, None)


def test_every_choice_is_accepted_with_every_record(tuning):
    for changes, _ in _tune.CHOICES:
        for change in changes:
            tuning(**change)
            assert runtime.get_tuning().items() >= change.items()


def test_the_command_times_real_lookups_and_restores_the_settings(monkeypatch):
    monkeypatch.setattr(_tune, "_LEAST_ROUNDS", 1)
    pe.set_num_threads(3)
    before = runtime.get_tuning()
    done = CliRunner().invoke(main, ["tune", "--seconds=1", "--table-mb=4"])
    variable, _, value = done.output.splitlines()[-1].partition("=")
    assert (done.exit_code, variable, parse(value).keys()) == (0, "PYEMBED_TUNING", before.keys())
    assert (runtime.get_tuning(), pe.get_num_threads()) == (before, 3)
