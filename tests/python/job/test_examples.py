"""Each example does what it says. Most run in forked worlds, which spares them the import of torch."""

import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from harness import environment

from .parts import run_out_of_memory, same_bits

ROOT = Path(__file__).parents[3]


def example(name):
    return runpy.run_path(str(ROOT / "examples" / f"{name}.py"))


def trained(ranks, size, name):
    """The figures, which all ranks must agree on, as they must on the parameters."""

    def body(rank):
        figures, model = example(name)["train"]()
        return getattr(figures, "step_count", figures), dict(model.named_parameters())

    outcome = ranks(size, body)
    figures, parameters = outcome.results[0]
    assert all(theirs == figures and same_bits(other, parameters) for theirs, other in outcome.results)
    return figures, parameters, [(skip["rank"], skip["batch"]) for skip in outcome.of("skip")]


def test_out_of_memory_costs_one_batch(ranks):
    steps, parameters, skips = trained(ranks, 2, "out_of_memory")
    assert (steps, skips) == (40, [(1, 17)])
    torch.testing.assert_close(parameters["module.weight"], torch.ones(1, 8), atol=0.01, rtol=0)


def test_uneven_data_trains_both_models_and_skips_only_the_short_batches(ranks):
    losses, _, skips = trained(ranks, 3, "uneven_data")
    assert skips == [(0, 2), (1, 4)] * 3
    assert losses[-1] < losses[0] / 3


def test_early_stop_ends_all_ranks_at_one_step_though_only_one_reached_the_goal(ranks):
    (steps, loss), (other_steps, other_loss) = ranks(2, lambda _: example("early_stop")["train"](0.1)).results
    assert steps == other_steps < 500 and loss < 0.02 < other_loss


def test_validation_on_one_rank_gives_all_the_score(ranks):
    scores, _, skips = trained(ranks, 2, "validation")
    assert len(scores) == 4 and scores[-1] > 0.9 and not skips


def test_language_model_learns_and_stops_at_its_last_step(ranks):
    losses, _, skips = trained(ranks, 2, "language_model")
    assert list(losses) == [20, 40, 60] and not skips
    assert losses[60] < min(losses[20], 3.5)  # a guess among 256 bytes has 5.5


def test_gan_learns_through_a_failure_that_follows_the_critics_update(ranks):
    def body(rank):
        gan, calls = example("gan"), iter(range(10**6))

        def softplus(scores):
            if (rank, next(calls)) == (1, 3 * 5 + 2):
                run_out_of_memory()
            return torch.nn.functional.softplus(scores)

        gan["train"].__globals__["softplus"] = softplus
        average = gan["train"]()
        return average.state_dict(), (average(torch.randn(1000, 2)).mean(0) - gan["CENTRE"]).norm().item()

    outcome = ranks(2, body)
    (first, distance), (second, _) = outcome.results
    assert same_bits(first, second) and first["n_averaged"] == 300 and distance < 0.5
    assert [(skip["rank"], skip["batch"]) for skip in outcome.of("skip")] == [(1, 5)]


PRINTED = {
    "out_of_memory": r"finished 40 steps\n",
    "early_stop": r"(rate [\d.]+: the ranks stopped at steps \[(\d+), \2\]\n){2}",
    "uneven_data": r"loss in each epoch:( 0\.\d+){3}\n",
    "validation": r"accuracy after each epoch:( 0\.\d+){3} 0\.9\d+\n",
    "gan": r"generated points lie around \[[12]\.\d, -[01]\.\d\], .*\n",
    "language_model": r"(step \d+: loss \d\.\d+\n){3}",
}


@pytest.mark.timeout(300)
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(path.stem, marks=[] if path.stem == "out_of_memory" else pytest.mark.slow)
        for path in sorted(ROOT.glob("examples/*.py"))
    ],
)
def test_command_in_the_docstring_runs_the_example(guard, tmp_path, name):
    program, *words = shlex.split(re.search("Run it with: (.*)", example(name)["__doc__"])[1])
    command = [sys.executable, *{"python": [], "instep": ["-m", "instep"]}[program], *words]
    run = subprocess.run(
        command, cwd=ROOT, env=environment(tmp_path), capture_output=True, text=True, timeout=250
    )
    assert run.returncode == 0 and re.fullmatch(PRINTED[name], run.stdout), run.stdout + run.stderr
