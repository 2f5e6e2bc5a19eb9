"""The benchmarks' own checks and tables, on tiny cases. No time is judged."""

import dataclasses
from unittest import mock

import jax
import pytest

from benchmarks import __main__ as command
from benchmarks.harness import results
from benchmarks.harness.results import Row
from benchmarks.peers import attention, conv
from benchmarks.peers.closest import is_close_rival
from benchmarks.report import pages, tables
from benchmarks.suites import (
    Options,
    attention_kinds,
    calls,
    derivatives,
    drawn,
    eight_bits,
    first_step,
    forms,
    layouts,
    offsets,
    precision,
    products,
    serving,
    steps,
    tracing,
    tuning,
)
from benchmarks.workloads import models
from benchmarks.workloads.cases import CASES, Attention, Conv
from jaxplay._dispatch.tuning import files
from tests.support.helpers import kernel_calls, lower_for_cuda, on_cpu, recording, shaped, training

ATTENTION = Attention("tiny", "dense", 2, 16, 16, 4, 2, 8, causal=True, dtype="float32")
CONV = Conv("small", "dense", 2, (9, 9), 4, 4, (3, 3), "float32")
ONCE = Options(rounds=1, jobs=2)


@pytest.fixture(autouse=True)
def _rank_promotion_in_every_thread():
    before = jax.config.jax_numpy_rank_promotion
    jax.config.update("jax_numpy_rank_promotion", "allow")
    yield
    jax.config.update("jax_numpy_rank_promotion", before)


def test_a_wrong_or_refusing_implementation_gets_no_time():
    faulty = {
        "unmasked": lambda case: jax.nn.dot_product_attention,
        "refusing": lambda case: attention._refuse(case, "causal"),
    }
    options = dataclasses.replace(ONCE, peers=("jax-xla", "lax.conv", *faulty))
    with mock.patch.dict(attention.IMPLEMENTATIONS, faulty):
        _, row = calls.run({"tiny": ATTENTION}, options)
    assert (row.mode, list(row.microseconds)) == ("train", ["jaxplay", "jax-xla"])
    assert row.skipped == {"refusing": "UnsupportedError: causal"}
    assert "unmasked is WRONG" in tables.describe(row)


def test_drawn_shapes_repeat():
    assert drawn.draw(5, 8) == drawn.draw(5, 8) != drawn.draw(6, 8)
    assert drawn.draw(5, 8, "conv") == drawn.draw(5, 8, "conv") != drawn.draw(6, 8, "conv")


def test_every_peer_is_a_close_rival_somewhere_and_every_case_has_one():
    for name, operation in calls.OPERATIONS.items():
        work = [(case, mode) for case in CASES if case.operation == name for mode in case.modes]
        peers = [each for each in operation.IMPLEMENTATIONS if not each.startswith("jaxplay")]
        for peer in operation.IMPLEMENTATIONS.keys() - {"jaxplay-auto"}:  # The next test has that.
            assert any(is_close_rival(peer, *each) for each in work), peer
        for each in work:
            assert any(is_close_rival(peer, *each) for peer in peers), each


@pytest.mark.slow
@pytest.mark.nvrtc
@pytest.mark.usefixtures("hopper")
def test_automatic_choice_is_timed_wherever_it_hands_a_product_to_xla():
    for case in (case for case in CASES if case.operation == "conv"):
        arrays = [shaped(*shape, dtype=case.dtype) for shape in case.shapes]
        with recording():
            found = kernel_calls(lower_for_cuda(training(conv.jaxplay_conv(case)), *arrays))
        assert is_close_rival("jaxplay-auto", case, "train") == (len(found) < 3), case.name


def short(name):
    case = next(case for case in CASES if case.name == name)
    return dataclasses.replace(case, queries=160, keys=160)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("suite", "path", "case", "timed"),
    [
        (drawn, "conv/small", CONV, ["jaxplay", "lax.conv"]),
        (products, "small", CONV, ["jaxplay-auto", "lax.conv"]),
        (layouts, "channels/small", CONV, ["lax, channels first"]),
        (layouts, "large/small", CONV, ["batch 1", "batch 2"]),
        (serving, "batches/small", serving.Batch((40, 9), 2, 8, 2, 1, 16, "int8"), ["jaxplay"]),
        (precision, "matmul", (jax.numpy.matmul, [(8, 8)] * 2, 1), list(precision.MODES)),
        slow(
            eight_bits,
            "small",
            eight_bits.call(jax.numpy.matmul, (32, 64), (64, 32), is_stock=True),
            ["jaxplay-forced", "stock"],
        ),
        slow(attention_kinds, "small", attention_kinds.top_keys(3, 2, 20, 5, 16, 8), ["gather"]),
        slow(tracing, "1 layer", 1, ["jit", "accelerate", "autocast"]),
        slow(steps, "edited/small", models.Model(models.conformer, (2, 16, 64)), ["stock"]),
        slow(tuning, "small", models.Model(models.conformer, (2, 16, 64)), ["second run"]),
        slow(derivatives, "small", ((2, 24, 2, 16), True), ["jvp", "vjp_of_vjp"]),
        slow(offsets, "small", ATTENTION, ["unguarded", "none", "offset"]),
        *(
            slow(calls, name, short(name), ["jaxplay"])
            for name in ("alibi-8k", "relative-4k", "prefix-4k", "blocks-32k")
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_suite_checks_and_times_its_cases(suite, path, case, timed):
    options = dataclasses.replace(ONCE, peers=("lax.conv",))
    with on_cpu():
        rows = list(suite.run({path: case}, options))
    assert rows
    assert all(row.case == path and set(timed) <= set(row.microseconds) for row in rows), rows


@pytest.mark.slow
@pytest.mark.kernel
def test_a_tuned_contender_leaves_the_others_untuned():
    case = dataclasses.replace(CONV, dtype="bfloat16")
    options, tables_seen = dataclasses.replace(ONCE, peers=("jaxplay-tuned",)), {}
    compile = conv.contender

    def contender(name, *arguments):
        tables_seen.setdefault(name, set()).add(len(files.current().entries))
        return compile(name, *arguments)

    with mock.patch.object(conv, "contender", contender):
        rows = list(drawn.run({"small": case}, options))
    assert all({"jaxplay", "jaxplay-tuned"} == set(row.microseconds) for row in rows), rows
    assert tables_seen == {"jaxplay-auto": {0}, "jaxplay-tuned": {3}}
    assert not files.current().entries


@pytest.mark.slow
def test_each_form_agrees_with_its_call_by_hand():
    smaller = {4096: 16, 8192: 32, 384: 8}

    def shrunk(shape):
        return tuple(smaller.get(size, size) for size in shape)

    cases = {
        path: case._replace(
            shapes=[*map(shrunk, case.shapes)],
            fixed=tuple(x[tuple(map(slice, shrunk(x.shape)))] for x in case.fixed),
            modes=case.modes[-1:],
        )
        for path, case in forms.cases(ONCE).items()
    }
    with on_cpu():
        assert [row.case for row in forms.run(cases, ONCE)] == list(cases)


def test_every_recorded_case_is_one_that_can_be_run(capsys):
    command.main(["list"])
    listed = set(capsys.readouterr().out.splitlines())
    assert {row.case for row in results.load()} <= listed
    assert {f"first_step/{name}" for name in first_step.cases(ONCE)} <= listed
    command.main(["list", "calls/*/d128-1k", "ring"])
    assert capsys.readouterr().out.split() == ["calls/attention/dense/d128-1k", "ring/128k-on-8"]


def test_a_part_is_run_shown_and_recorded(tmp_path, capsys):
    output, recorded = tmp_path / "run.jsonl", tmp_path / "recorded.jsonl"
    with mock.patch.object(tracing, "_microseconds", return_value=7):
        command.main(["run", "tracing/48 layers", "--output", str(output)])
    capsys.readouterr()
    command.main(["show", "--file", str(output)])
    assert capsys.readouterr().out.startswith("tracing/48 layers fwd: jit 7, accelerate 7")

    results.save(results.load(output), recorded)
    new = Row("ring/small", "fwd", {"unsharded": 1}, card="another")
    results.save([new], output)
    with mock.patch.object(results, "RECORDED", recorded), mock.patch.object(pages, "redraw"):
        command.main(["record", str(output)])
    assert [row.case for row in results.load(recorded)] == ["tracing/48 layers", "ring/small"]
    with pytest.raises(SystemExit):
        command.main(["run", "nothing"])
    assert "no case matches" in capsys.readouterr().err


def stem(**fields):
    times = {"jaxplay": 100, "jaxplay-auto": 50, "lax.conv": 300, "torch-nhwc": 200}
    return Row(**{"case": "calls/stem", "mode": "fwd", "microseconds": times, "floor": 80} | fields)


def test_a_row_replaces_the_old_one_with_its_peers_on_the_same_card():
    old = [stem(microseconds={"jaxplay": 9, "jnp-by-hand": 1}), stem(case="calls/other")]
    page = "<!-- table: cases calls -->\n\n| old |\n\nText"
    page = pages.with_tables(page, results.merged(old, [stem()]))
    assert "| stem | 100 | 80% | 2.00x torch-nhwc |" in page
    assert "old" not in page
    assert page.endswith("|\n\nText")
    with pytest.raises(ValueError, match="calls would mix"):
        results.merged(old, [stem(card="NVIDIA A100")])
    with pytest.raises(ValueError, match="jaxplay is wrong on calls/stem"):
        results.merged(old, [stem(wrong={"jaxplay": "relative error 1"})])


def test_the_worst_come_first_and_a_slowed_peer_gives_only_a_bound():
    def row(name, own, peer, flags=""):
        times = {"jaxplay": own, "jax-xla": peer}
        return stem(case=f"drawn/{name}", microseconds=times, xla_flags=flags)

    rows = [row("ahead", 20, 160, "--xla_gpu_autotune_level=0"), row("behind", 100, 50)]
    _, *lines = tables.worst([*rows, row("too short", 10, 1)], "drawn")
    assert [(line[0], line[-1]) for line in lines] == [
        ("behind", "0.50x jax-xla"),
        ("ahead", "at most 8.00x jax-xla"),
    ]


def test_tuning_is_judged_against_stock_jax_on_calls_that_are_long_enough():
    def row(name, untuned, tuned):
        times = {"jaxplay": untuned, "jaxplay-tuned": tuned, "lax.conv": 100, "torch-nhwc": 1}
        return stem(case=f"drawn/conv/{name}", microseconds=times)

    rows = [row("mended", 200, 100), row("ahead", 25, 25), row("too short", 20, 20)]
    _, line = tables.tuning([*rows, stem(case="drawn/conv/not tuned")], "drawn")
    assert line == ["conv", "Forward", "2", "1.41x", "0.50x", "2.00x", "1.00x"]
