import runpy
from pathlib import Path

import pytest

from tests.helpers import import_nnx

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize(("name", "bound"), [("flax_nnx", 0.05), ("equinox_mlp", 0.005)])
def test_the_model_learns_a_sine(name, bound):
    if "nnx" in name:
        import_nnx()
    assert runpy.run_path(str(EXAMPLES / f"{name}.py"))["loss"] < bound


@pytest.mark.thorough
def test_a_learned_schedule_decays_and_beats_the_best_constant():
    result = runpy.run_path(str(EXAMPLES / "learned_schedule.py"))
    assert result["after"] < 0.8 * result["before"]
    assert result["learned"][-1] < result["learned"][0]


@pytest.mark.parametrize("library", ["nnx", "equinox"])
@pytest.mark.thorough
def test_a_network_with_batch_norm_and_dropout_reads_digits(library):
    if library == "nnx":
        import_nnx()
    assert min(runpy.run_path(str(EXAMPLES / f"digits_{library}.py"))["accuracies"]) >= 0.96


@pytest.mark.thorough
def test_learned_first_weights_fit_a_new_wave_from_ten_points():
    result = runpy.run_path(str(EXAMPLES / "few_shot.py"))
    assert result["after"] < 0.3 * result["before"]


def test_the_best_setting_reaches_rosenbrock_s_minimum():
    assert runpy.run_path(str(EXAMPLES / "plain_function.py"))["result"].best.params == pytest.approx(
        1, abs=0.02
    )


def test_the_masked_language_model_is_scored_by_its_mean_over_hidden_words():
    example = runpy.run_path(str(EXAMPLES / "masked_language_model.py"))
    run = example["run"]
    loss, metrics = example["loss_fn"](run.eval_params, example["validation"])
    assert run.evaluations["loss"][-1] == pytest.approx(float(loss), rel=1e-3)
    assert run.evaluations["accuracy"][-1] == pytest.approx(float(metrics["accuracy"]), rel=1e-5)
    assert metrics["accuracy"] > 0.95


def test_the_vae_s_bound_is_best_at_the_true_weight_of_its_kl_term():
    result = runpy.run_path(str(EXAMPLES / "vae.py"))["result"]
    assert result.best.hyperparams["kl_weight"] == 1
    assert result.history["weight"][:5, 3, 0] == pytest.approx([0.25, 0.5, 0.75, 1, 1], rel=1e-5)


def test_the_tuned_learner_balances_the_pole():
    curve = runpy.run_path(str(EXAMPLES / "cart_pole.py"))["curve"]
    assert curve[0] < 40 and curve[-10:].mean() > 90
