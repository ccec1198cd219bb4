"""Tunes a policy-gradient learner that balances a pole on a cart, over several seeds.

The learner makes its own data, so it is no job for `sweep`. JAX can trace it, so `tune` runs it in compiled chunks.
"""

import jax
import jax.numpy as jnp

import gradx

UPDATES, EPISODES, HORIZON = 40, 16, 100


def simulate(state, push):
    """A step of the cart and pole of Barto, Sutton and Anderson (1983)."""
    _, speed, angle, spin = state
    shared = (10 * push + 0.05 * spin**2 * jnp.sin(angle)) / 1.1
    turning = (9.8 * jnp.sin(angle) - jnp.cos(angle) * shared) / (2 / 3 - jnp.cos(angle) ** 2 / 22)
    return state + 0.02 * jnp.array([speed, shared - turning * jnp.cos(angle) / 22, spin, turning])


def episode(weights, key, discount):
    """REINFORCE's gradient of each action's log-probability, its discounted return, and the episode's length."""

    def act(carry, draw):
        state, is_up = carry
        chance = jax.nn.sigmoid(state @ weights)
        goes_right = draw < chance
        after = simulate(state, jnp.where(goes_right, 1, -1))
        stays_up = is_up & (abs(after[0]) < 2.4) & (abs(after[2]) < 0.21)
        return (jnp.where(stays_up, after, 0), stays_up), ((goes_right - chance) * state, is_up)

    def add_up(later, reward):
        return (reward + discount * later,) * 2

    draws = jax.random.uniform(key, (4 + HORIZON,))
    _, (slopes, rewards) = jax.lax.scan(act, (0.1 * draws[:4] - 0.05, True), draws[4:])
    return slopes, jax.lax.scan(add_up, 0.0, rewards, reverse=True)[1], rewards.sum()


def learn(key, learning_rate, discount):
    tx = gradx.adam(learning_rate)

    def improve(carry, key):
        weights, opt_state = carry
        keys = jax.random.split(key, EPISODES)
        slopes, returns, lengths = jax.vmap(episode, (None, 0, None))(weights, keys, discount)
        advantages = returns - returns.mean(axis=0)
        updates, opt_state = tx.update(-jnp.einsum("et,etw->w", advantages, slopes), opt_state)
        return (gradx.apply_updates(weights, updates), opt_state), lengths.mean()

    start = jnp.zeros(4)
    _, lengths = jax.lax.scan(improve, (start, tx.init(start)), jax.random.split(key, UPDATES))
    # The mean over the whole run rewards learning soon, and staying up.
    return {"length": lengths.mean(), "curve": lengths}


space = gradx.search(24, learning_rate=gradx.log_uniform(1e-2, 1e3), discount=gradx.uniform(0.5, 1))
result = gradx.tune(learn, space, seeds=4, monitor="length", maximize=True)
print(result)
curve = result.metrics["curve"][result.best.index].mean(axis=0)
print("The winner's mean episode at every fifth update:", curve[::5].round())
