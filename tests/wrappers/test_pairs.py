"""Every wrapper around every entry of the catalogue either finds a known minimum, or is refused with the reason."""

import itertools
import random
import re
import sys

import pytest

import gradx
from tests.wrappers.pairs import ENTRIES, WRAPPINGS, descent_of, errors

# Runs start 0.4 away. At a constant rate, Adam's family never comes to rest, and wanders up to half of this.
TOLERANCE = 0.05

PROJECTIONS = ["keep_params_nonnegative", "projected:box", "projected:ball"]
CONSTRAINTS = [*PROJECTIONS, "proximal_l1"]
ALTER_STEPS = ["cautious", "mechanize", "schedule_free"]
KEEP_AN_ITERATE = [
    *("conventions.textbook.nesterov", "dadapt_adamw", "mechanize", "momo"),
    *("schedule_free_sgd", "schedule_free_adamw", "optax.schedule_free_sgd"),
]
SEARCH = ["conjugate_gradient", "lbfgs", "scale_by_backtracking_linesearch"]
MIX_ENTRIES = [
    *("centralize", "galore", "kron", "muon", "normuon", "shampoo", "soap", "optax.muon"),
    *("bfgs", "lbfgs:fixed", *SEARCH),
]
READ_THE_LOSS = [
    *("momo", "momo_adam", "polyak_sgd", "reduce_on_plateau", "sam:opaque", "scale_by_polyak", "sophia"),
    *SEARCH,
]
MUST_BE_REFUSED = {
    pair: reason
    for wrappings, entries, reason in [
        (CONSTRAINTS + ALTER_STEPS, KEEP_AN_ITERATE, "keeps an iterate of its own"),
        (PROJECTIONS, MIX_ENTRIES, "mixes entries"),
        (["cautious", "mechanize"], [*CONSTRAINTS, "projected"], "break the constraint"),
        (ALTER_STEPS, ["lookahead", "sam"], "returns to earlier params"),
        (["MultiSteps"], READ_THE_LOSS, "only the last microbatch"),
        (["cautious"], ["MultiSteps", "inject_hyperparams"], "Put cautious inside it"),
        (["projected:ball"], ["sam:opaque"], "Put projected inside sam"),
        (["proximal_l1"], ["sam:opaque", "sophia", *SEARCH], "would not see the penalty"),
        (["proximal_l1"], ["MultiSteps"], "inside MultiSteps"),
        (["proximal_l1"], ["conventions.pytorch.adam"], "Negate the loss"),
    ]
    for pair in itertools.product(wrappings, entries)
}
# These have conditions of their own on what they hold, or on what holds them, which other tests go through.
WRAPPERS_MAY_REFUSE = {
    "cautious_weight_decay": "found no weight decay",
    "flatten": "flatten leaves one vector|matches no leaf",
    "quantized": "found no elementwise rule|cannot keep the steps",
}
ENTRIES_MAY_REFUSE = {"dpsgd": "must come once, first", "loss_scaled": "must be outermost"}


def check(pairs):
    faults, descents = {}, {}
    for pair in pairs:
        wrapping, entry = pair
        try:
            descents[pair] = descent_of(wrapping, entry)
        except (TypeError, ValueError) as error:
            reasons = (
                MUST_BE_REFUSED.get(pair),
                WRAPPERS_MAY_REFUSE.get(wrapping),
                ENTRIES_MAY_REFUSE.get(entry),
            )
            if not any(reason and re.search(reason, str(error)) for reason in reasons):
                faults[pair] = repr(error)
    for pair, error in zip(descents, errors(descents.values()), strict=True):
        if pair in MUST_BE_REFUSED:
            faults[pair] = "It was not refused."
        elif not error < TOLERANCE:
            faults[pair] = f"It ended {error:.3g} from the answer."
    assert not faults


@pytest.mark.parametrize("wrapping", WRAPPINGS)
def test_a_sample_of_pairs_is_right_or_refused(wrapping):
    check((wrapping, entry) for entry in random.Random(wrapping).sample(sorted(ENTRIES), 3))


@pytest.mark.thorough
@pytest.mark.parametrize("entry", ENTRIES)
def test_every_pair_is_right_or_refused(entry):
    check((wrapping, entry) for wrapping in WRAPPINGS)


def test_what_is_declared_is_refused():
    for (wrapping, entry), reason in MUST_BE_REFUSED.items():
        with pytest.raises((TypeError, ValueError), match=reason):
            descent_of(wrapping, entry)


def test_the_problems_show_the_faults_that_the_refusals_prevent(monkeypatch):
    for module in ("core.boundary", "core.chain", "wrappers.base"):
        monkeypatch.setattr(sys.modules[f"gradx.{module}"], "check_stages", lambda *_: None)
    pairs = [
        ("projected:box", "schedule_free_adamw"),
        ("projected:box", "muon"),
        ("mechanize", "schedule_free_sgd"),
    ]
    assert min(errors([descent_of(*pair) for pair in pairs])) > TOLERANCE


def test_the_table_has_every_wrapper():
    other_names = {"multi_transform", "selective_transform", "train_only"}
    hold_no_optimizer = {
        *(
            "Wrapper",
            "abstract_state",
            "apply_every",
            "freeze",
            "layerwise_decay",
            "normalize",
            "scale_by_path",
        ),
        *("schedule_free_eval_params", "skip_large_updates", "skip_not_finite"),
    }
    in_the_table = {name.partition(":")[0] for name in WRAPPINGS}
    assert set(gradx.wrappers.__all__) - in_the_table == other_names | hold_no_optimizer
