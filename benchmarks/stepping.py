"""A training loop's optimizer step, `update` plus `apply_updates`, ready to be timed."""

import time

import jax
import numpy as np


class Run:
    """Each call takes `calls` steps. If compiled, params and state are donated."""

    def __init__(self, tx, apply_updates, params, grads, *, calls=1, compiled=True, **extra):
        self.params, self.grads, self.calls, self.state = params, grads, calls, tx.init(params)
        self.state_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(self.state))

        def step(params, state, grads):
            updates, state = tx.update(grads, state, params, **extra)
            return apply_updates(params, updates), state

        self.step = self._plain_step = step
        if compiled:
            self.first_call = self.compile()
            self.temporary_bytes = self.step.memory_analysis().temp_size_in_bytes

    def compile(self):
        """Traces and compiles the step from nothing, and returns the seconds that this took."""
        jax.clear_caches()
        start = time.perf_counter()
        lowered = jax.jit(self._plain_step, donate_argnums=(0, 1)).lower(self.params, self.state, self.grads)
        self.step = lowered.compile()
        return time.perf_counter() - start

    def __call__(self):
        for _ in range(self.calls):
            self.params, self.state = self.step(self.params, self.state, self.grads)
        return self.params


def check_same_numbers(case, ours, theirs, rtol=1e-4, atol=1e-6):
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        # A sign near a tie may round either way, so a few entries may differ.
        agree = np.isclose(np.asarray(a, np.float32), np.asarray(b, np.float32), rtol=rtol, atol=atol)
        assert agree.mean() > 0.999, f"{case}: the contenders disagree"
