"""The benchmark's programs give right answers, and its harness says so only when they do."""

import math
import shutil

import numpy as np
import pytest

import enzyme_mlir
from benchmarks import nests, operators, plan, report, straight_line
from benchmarks.__main__ import main
from benchmarks.case import WrongAnswer, as_arrays, check
from benchmarks.cells import Cell, Job, measure
from benchmarks.contenders import cpp, our_nests, our_passes, ours
from benchmarks.nests import to_mlir
from benchmarks.nests.nest import TINY
from benchmarks.problems import CASES, EVERY_CASE, convolutions
from benchmarks.results import Results
from benchmarks.targets import Ratio, Target

# The two Lorenz-96 cases share a primal, and its wide variations differ only in their width.
PRIMALS = [name for name in CASES if name != "lorenz96-reverse"]
DERIVATIVES = [*CASES, "lorenz96-by-hand", "lorenz96-forward-3", "lorenz96-reverse-3"]
DERIVATIVES += ["matmul", "conv_2d-input-f64", "conv_2d_nhwc_hwcf-filter-f64"]

needs_compiler = pytest.mark.skipif(
    not shutil.which(cpp.COMPILER), reason="there is no C++ compiler"
)


@pytest.mark.parametrize(
    ("name", "role"), [(x, "primal") for x in PRIMALS] + [(x, "derivative") for x in DERIVATIVES]
)
def test_mlir_agrees_with_numpy(name: str, role: str) -> None:
    case = EVERY_CASE[name]
    task, inputs = case.task(role), case.inputs(**case.sizes["tiny"])
    results = task.call(enzyme_mlir.compile(ours.module_of(task))[task.entry], *inputs)
    assert check(results, as_arrays(task.reference(*inputs))) < 1e-12


@pytest.mark.parametrize("convolution", convolutions.CONVOLUTIONS, ids=lambda x: x.op)
def test_gradients_of_convolutions_are_their_transposes(convolution) -> None:
    x, w, seed = inputs = convolution.inputs("f64", side=4, n=2)
    for name, operand in zip(convolutions.OPERANDS, (x, w), strict=True):
        assert enzyme_mlir.parse(convolution.source(name, "f32")).operation.verify()
        slope = np.vdot(convolution.gradient(name, *inputs), operand)
        assert slope == pytest.approx(np.vdot(convolution.primal(*inputs), seed))


@needs_compiler
@pytest.mark.parametrize("name", PRIMALS)
def test_cpp_agrees_with_numpy(name: str) -> None:
    job = Job(name, "tiny", "cpp", "primal")
    expected = plan.expected(job)
    assert expected is not None
    (build,) = cpp.variants(job, [array.shape for array in expected]).values()
    assert check(build()(), expected) < 1e-12


@pytest.mark.parametrize("size", ["tiny", "large"])
def test_operators_agree_with_numpy(size: str) -> None:
    for side in operators.ROWS[size].sides.values():
        assert check(side.build(7)(), [side.reference(7)]) < 1e-12


@needs_compiler
def test_nests_in_c_agree_with_python_and_their_mlir_is_valid() -> None:
    for nest in nests.NESTS.values():
        arrays = nest.inputs(TINY)
        nest.function(TINY, *arrays)
        expected = nests.expected(Job(nest.name, "tiny", "c_nests", "primal"))
        assert check([x for x in arrays if x.dtype == np.float64], expected) < 1e-12
        for request in (("reverse", 1), ("forward", nests.WIDTH)):
            assert enzyme_mlir.parse(to_mlir.source(nest, *request)).operation.verify()


@needs_compiler
@pytest.mark.parametrize(
    ("name", "role"),
    [
        ("sparse_product", "primal"),
        ("sparse_product", "wide gradient"),
        ("neighbour_forces", "gradient"),
        ("neighbour_forces", "wide tangent"),
        ("time_warping", "primal"),
        ("time_warping", "tangent"),
    ],
)
def test_nests_in_mlir_agree_with_c_after_a_reset(name: str, role: str) -> None:
    job = Job(name, "tiny", "our_nests", role)
    run = our_nests.builder(job)()
    with pytest.raises(WrongAnswer):
        check(run.results(), plan.expected(job))
    for _ in range(2):
        run()
        assert check(run.results(), plan.expected(job)) < 1e-12
        run.reset()


def test_nests_fail_without_a_compiler(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(cpp, "COMPILER", "no-such-compiler")
    cells = dict(measure(nests.jobs("cholesky", "tiny")[:3], plan.expected, rounds=1, timeout=120))
    assert [cell.failure.partition(":")[0] for cell in cells.values()] == ["no reference"] * 3


def test_held_out_nests_run_only_when_asked_for() -> None:
    held_out = {nest.name for nest in nests.SETS["held out"]}
    assert not held_out & plan.groups(["nests"], plan.SIZES, peers=True).keys()
    assert held_out <= plan.groups(plan.PARTS, plan.SIZES, peers=True).keys()


def test_report_of_nests_has_means_and_targets() -> None:
    results = Results({"cores": "2"})
    for name, seconds in (("cholesky", 0.2), ("spline_fit", 0.8)):
        jobs = nests.jobs(name)
        results.groups[name] = {
            jobs.gradient: Cell(seconds, compile_seconds=0.2, call_bytes=8 * 400 * 400 * 5),
            **dict.fromkeys([jobs.primal, jobs.c, jobs.tangent], Cell(0.1)),
            jobs.wide_tangent: Cell(0.2),
            jobs.wide_gradient: Cell(6 * seconds),
            jobs.enzyme: Cell(0.6),
        }
    text = report.render(Results.from_json(results.to_json()), markdown=True)
    assert "| cholesky | 400 | 200 ms | 2.00 | 1.00 | 3.00 | 0.25 | 0.75 | 5.00 | 0.40 |" in text
    assert "| geometric mean |  |  | 4.00 | 1.00 | 1.50 | 0.25 | 0.75 |" in text
    for verdict in (
        "| missed | Nests, tuning: gradient / C, each | ≤ 5 | 8.00 at spline_fit;",
        "| missed | Nests, tuning: Enzyme LLVM / ours, each | ≥ 1 | 0.75 at spline_fit;",
        "| met | Nests, tuning: width 8 forward / 8 single runs, geometric mean | ≤ 0.5 | 0.25",
        "| missed | Tape of a factorization / its matrix, in bytes | ≤ 4 | 5.00 at cholesky",
    ):
        assert verdict in text


def test_straight_line_request_is_expanded() -> None:
    source = straight_line.source(straight_line.SIZES["tiny"])
    our_passes.expand(source)
    with pytest.raises(ValueError, match="not expanded"):
        straight_line.require_expanded(source)


@pytest.mark.parametrize("answer", [[1, math.nan], [1, math.inf], [0, 0], [1, 2 + 1e-8], [[1, 2]]])
def test_check_refuses(answer: list[float]) -> None:
    with pytest.raises(WrongAnswer):
        check(np.array(answer), [np.array([1.0, 2.0])])


def test_a_wrong_answer_costs_only_its_cell() -> None:
    right, wrong = Job("llsq", "tiny", "ours", "primal"), Job("llsq", "tiny", "ours")
    answers = {right: plan.expected(right), wrong: (np.ones(11),)}
    cells = dict(measure([wrong, right], answers.get, rounds=1, timeout=120))
    assert "relative error" in cells[wrong].failure and math.isnan(cells[wrong].seconds)
    assert not cells[right].failure and cells[right].seconds > 0


def test_a_cell_times_out() -> None:
    cells = dict(measure([Job("llsq", "tiny", "ours")], plan.expected, rounds=1, timeout=0.001))
    assert [cell.failure for cell in cells.values()] == ["timed out after 0.001 s"]


FAST, SLOW, FAILED = Cell(seconds=1.0), Cell(seconds=4.0), Cell(failure="crashed")


@pytest.mark.parametrize(
    ("pairs", "is_mean", "verdict"),
    [
        ([(SLOW, FAST), (FAST, FAST)], False, "missed"),
        ([(SLOW, FAST), (FAST, FAST)], True, "met"),
        ([(SLOW, FAST), (FAILED, FAST)], False, "met"),
        ([(SLOW, FAST), (SLOW, FAILED)], True, "missed"),
        ([(Cell(), FAST)], False, "not measured"),
    ],
)
def test_verdicts(pairs: list[tuple[Cell, Cell]], is_mean: bool, verdict: str) -> None:
    ratios = {str(i): Ratio(peer, own) for i, (peer, own) in enumerate(pairs)}
    assert Target("", ratios, 1.5, is_floor=True, is_mean=is_mean).verdict == verdict


def suite(**rows: dict[str, Cell]) -> Results:
    results = Results({"cores": "2"})
    for case, cells in rows.items():
        jobs = plan.row_jobs(case, "small")
        results.groups[f"{case} small"] = {jobs[name]: cell for name, cell in cells.items()}
    return Results.from_json(results.to_json())


def test_report_shows_losses_and_failures_after_json() -> None:
    text = report.render(suite(det={"ours": SLOW, "jax": FAST, "enzyme": FAILED}), markdown=True)
    assert "| det | order=8 | 4.00 s | - | 0.25 | - | failed |" in text
    assert "| missed | JAX / ours, each | ≥ 0.8 | 0.25 |" in text
    assert "| det small | Enzyme LLVM, derivative, one core | crashed |" in text


def test_report_compares_one_core_with_one_and_has_a_mean_without_lorenz96() -> None:
    cells = {"ours": FAST, "jax": FAST, "ours_alone": SLOW, "enzyme": FAST}
    lorenz96 = {"lorenz96-forward": cells | {"jax": Cell(seconds=27.0)}}
    text = report.render(suite(det=cells, lse=cells, **lorenz96), markdown=True)
    assert "| geometric mean | all rows |  |  | 3.00 | - | 0.25 |" in text
    assert "| geometric mean | without Lorenz-96 |  |  | 1.00 | - | 0.25 |" in text
    assert "| missed | Enzyme LLVM / ours on one core, each | ≥ 1 | 0.25" in text


def test_report_judges_products_and_convolutions() -> None:
    groups = plan.groups(plan.PAIRS, plan.SIZES, peers=True).items()
    cells = {title: {ours: SLOW, peer: Cell(seconds=3.0)} for title, (ours, peer) in groups}
    text = report.render(Results({"cores": "2"}, cells), markdown=True)
    assert "| matmul, one core | 4.00 s | 3.00 s | 0.75 |" in text
    assert "| met | OpenBLAS / linalg.matmul and its gradient, each | ≥ 0.7 | 0.75" in text
    assert "| missed | JAX / the gradients of linalg's convolutions, each | ≥ 1 | 0.75" in text


def test_print_gives_the_requests(capsys: pytest.CaptureFixture[str]) -> None:
    assert main(["--print", "kmeans"]) == 0
    assert "enzyme.fwddiff @gradient" in capsys.readouterr().out
