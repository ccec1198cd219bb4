"""`from_optax_state`: walking gradx's stages and Optax's states side by side."""

import dataclasses
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradx.conversion.counterparts import Counterpart, counterpart_of
from gradx.conversion.records import Chain, Record, arrays, as_record, stage_records, unboxed
from gradx.core import GradientTransformation, Stage, State, precision
from gradx.core.foreign import Foreign
from gradx.core.layout import Layout, Path, show_paths
from gradx.core.module import BaseSchedule, modules, show
from gradx.core.pipeline import Step
from gradx.core.ranges import is_traced
from gradx.core.types import OptState, Params
from gradx.rules import scale_by_optimistic_gradient
from gradx.wrappers import MultiSteps, apply_if_finite, flatten, partition
from gradx.wrappers.groups import MaskedState, PartitionState
from gradx.wrappers.injection import InjectHyperparamsState

_SAME_CHAIN = "Build tx as the chain that Optax ran, with the same masks, and pass the same params."


def from_optax_state(state: OptState, tx: GradientTransformation, params: Params) -> State:
    """The state of `tx`, from that of the same chain in Optax, so that a run can switch halfway.

    The next steps are those that Optax would have taken. A stage that cannot be matched raises a `ValueError` that
    names it. Optax's state does not record hyperparameters, nor whether its moments are Adam's or Yogi's, so `tx`
    must be built with the same names and arguments.

    Args:
        state: Optax's state, either live or restored by Flax or Orbax as plain dicts and lists.
        tx: The same chain, built with gradx. It may hold Optax's own stages, which keep their state.
        params: The params at the step of `state`. The result gets the types and shardings that `init` gives them.
    """
    if not isinstance(tx, Stage):
        raise TypeError(
            f"from_optax_state: tx must be built with gradx, but is a {type(tx).__name__}. "
            "The order is (state, tx, params)."
        )
    if isinstance(state, State):
        raise TypeError("from_optax_state: this state is gradx's already. Pass it to tx.update as it is.")
    layout = Layout(params)
    untrained = {
        path
        for index, (path, leaf) in enumerate(zip(layout.paths, layout.leaves, strict=True))
        if index in layout.settings or not precision.is_float(leaf)
    }
    return _Converter(untrained).state(tx, tx.init(params), as_record(state), _StepCounter(), ())


def _refusal(where: Path, problem: str, remedy: str = _SAME_CHAIN) -> ValueError:
    return ValueError(f"from_optax_state: {'/'.join(where) or 'tx'} {problem}. {remedy}")


@dataclasses.dataclass
class _StepCounter:
    """What Optax's stages say about one of gradx's step counts."""

    counts: list[Any] = dataclasses.field(default_factory=list)
    # For when Optax counted nothing. No step then depends on the exact number.
    estimate: Any = 0
    scheduled: list[Path] = dataclasses.field(default_factory=list)

    def read(self, where: Path) -> Any:
        """The count, on which they must all agree."""
        if not self.counts:
            if self.scheduled:
                raise _refusal(
                    self.scheduled[0], "follows a schedule, but Optax's state counts no steps there"
                )
            return self.estimate
        if not is_traced(self.counts) and len(distinct := set(map(int, self.counts))) > 1:
            raise _refusal(
                where,
                f"keeps one step count for all its stages, but Optax's have the counts {sorted(distinct)}",
                "Make them equal, or keep Optax's own stage in the chain for one that must differ.",
            )
        return self.counts[0]


@dataclasses.dataclass(frozen=True)
class _Converter:
    """Fills in a fresh state. Either library may keep slots for the `untrained` leaves, which are never read."""

    untrained: Collection[Path]

    def state(self, tx: Step, fresh: State, source: Any, counter: _StepCounter, where: Path) -> State:
        """The state of `tx`, from the whole of Optax's `source`."""
        chain = Chain(source, counter.counts)
        state = self._stages(tx, fresh, chain, counter, where)
        if leftover := chain.leftover():
            raise _refusal(where, f"has no stage for what comes next in Optax's state, {leftover}")
        if fresh.count is None:
            return state
        return state._replace(count=_like(fresh.count, counter.read(where), (*where, "count")))

    def _stages(self, tx: Step, fresh: State, chain: Chain, counter: _StepCounter, where: Path) -> State:
        pipeline, stages = tx.pipeline, {}
        for key, part, slots in zip(pipeline.keys, pipeline.parts, pipeline.slots(fresh), strict=True):
            is_innermost = slots is None or not part.stage.nested(slots)
            if is_innermost and any(isinstance(module, BaseSchedule) for module in modules(part.stage)):
                counter.scheduled.append((*where, key))
            if slots is not None:
                stages[key] = self._slots(part.stage, slots, chain, counter, (*where, key))
        return fresh._replace(stages=stages)

    def _slots(self, stage: Step, fresh: Any, chain: Chain, counter: _StepCounter, where: Path) -> Any:
        if counterpart := counterpart_of(stage):
            return self._by_field(stage, counterpart, fresh, chain, counter, where)
        if isinstance(stage, Foreign):
            return self._foreign(fresh, chain, where)
        if isinstance(stage, partition):
            return self._groups(stage, fresh, chain, counter, where)
        if isinstance(fresh, InjectHyperparamsState):
            return self._injected(stage, fresh, chain, counter, where)
        if isinstance(stage, flatten):  # Optax's has no state of its own.
            return fresh._replace(
                inner_state=self._stages(stage.inner, fresh.inner_state, chain, counter, where)
            )
        if isinstance(fresh, State) and (member := stage.nested(fresh)[0]).label is not None:
            return self.state(member.stage, fresh, chain.take_named(member.label) or Record(), counter, where)
        raise _refusal(
            where,
            "cannot continue from Optax's state, since Optax lacks it, stores other values or takes other steps",
            "Leave it out, keep Optax's own stage in its place, or start afresh with tx.init(params).",
        )

    def _by_field(
        self,
        stage: Step,
        counterpart: Counterpart,
        fresh: Any,
        chain: Chain,
        counter: _StepCounter,
        where: Path,
    ) -> Any:
        inner_states = [name for name, slot in fresh._asdict().items() if isinstance(slot, State)]
        fields = {
            name: counterpart.renamed.get(name, name)
            for name, slot in fresh._asdict().items()
            if name not in inner_states and jax.tree.leaves(slot)
        }
        required = {*fields.values(), counterpart.count} - {None}
        optional = {*inner_states, *counterpart.optional}
        record = chain.take(lambda record: _fits(record, required, optional, counterpart.kind))
        if record is None and not jax.tree.leaves(fresh):  # Its mask leaves it no params.
            return fresh
        if record is None:
            raise _missing(where, f"{counterpart.kind} with the fields {sorted(map(str, required))}", chain)

        values = {
            name: self._tree(getattr(fresh, name), record[field], (*where, name), field in optional)
            for name, field in fields.items()
        }
        if counterpart.count:
            counter.counts.append(unboxed(record[counterpart.count]) - counterpart.first_count)
        for name, inner in zip(inner_states, stage.nested(fresh), strict=True):
            template = getattr(fresh, name)
            inner_counter = counter if template.count is None else _StepCounter()
            if isinstance(stage, MultiSteps):
                inner_counter.counts.append(values["gradient_step"])
            values[name] = self.state(inner.stage, template, record.get(name, Record()), inner_counter, where)
        slots = fresh._replace(**values)
        counter.estimate = jnp.maximum(counter.estimate, _calls_so_far(stage, slots, record))
        return slots

    def _groups(
        self, stage: Step, fresh: PartitionState, chain: Chain, counter: _StepCounter, where: Path
    ) -> Any:
        record = chain.take(lambda record: _fits(record, {"inner_states"}))
        groups = Record() if record is None else record["inner_states"]
        states = {}
        for inner in stage.nested(fresh):
            label, template = str(inner.label), inner.state or State(None, {})
            state = self.state(inner.stage, template, groups.pop(label, Record()), counter, (*where, label))
            if inner.state is not None:
                states[label] = MaskedState(state)
        for label, group in groups.items():
            if Chain(group, counter.counts).leftover():
                raise _refusal(where, f"has no transformation for Optax's label {label!r}")
        return PartitionState(states)

    def _injected(self, stage: Any, fresh: Any, chain: Chain, counter: _StepCounter, where: Path) -> Any:
        optional = {"hyperparams", "hyperparams_states", "inner_state"}
        required = {"count", "hyperparams"} if fresh.hyperparams else {"count"}
        record = chain.take(lambda record: _fits(record, required, optional))
        if record is None:
            raise _missing(where, "the state of inject_hyperparams", chain)
        counter.counts.append(unboxed(record["count"]))
        # Optax takes a type such as `jnp.float32` for a schedule, since it is callable, and stores what it returns.
        types = {name for name, value in stage.fixed.items() if isinstance(value, type)}
        for name, schedule in record.get("hyperparams_states", {}).items():
            if Chain(schedule, counter.counts).leftover():
                raise _refusal(
                    where, f"cannot follow the stateful schedule of {name}", "Use a plain schedule."
                )
            if name not in types and not callable(stage.values.get(name)):
                raise _refusal(where, f"has no schedule for {name}, but Optax's had one")
        hyperparams = dict(fresh.hyperparams)
        for name, value in record.get("hyperparams", {}).items():
            if name in hyperparams:  # The state's value wins, since a script may have assigned it.
                hyperparams[name] = _like(hyperparams[name], unboxed(value), (*where, name))
            elif name not in types and not _is_close(stage.fixed.get(name), unboxed(value)):
                raise _refusal(
                    where, f"has {name}={show(stage.fixed.get(name))}, but Optax's is {unboxed(value)}"
                )
        inner, source = stage.nested(fresh)[0].stage, record.get("inner_state", Record())
        return InjectHyperparamsState(
            hyperparams, self.state(inner, fresh.inner_state, source, counter, where)
        )

    def _foreign(self, fresh: Any, chain: Chain, where: Path) -> Any:
        """The state of one of Optax's own transformations, which may be a whole chain."""
        found: dict[Path, Any] = {}
        for path, wanted in stage_records(as_record(fresh)):
            record = chain.take(lambda record, wanted=wanted: _same_fields(record, wanted))  # type: ignore[misc]
            if record is None:
                raise _missing(where, str(wanted) if isinstance(wanted, Record) else "an array", chain)
            found |= {(*path, *rest): array for rest, array in arrays(record).items()}
        return self._filled(fresh, found, where)

    def _tree(self, fresh: Any, source: Any, where: Path, has_placeholders: bool) -> Any:
        found = arrays(source)
        if has_placeholders:  # Adafactor keeps an array of one entry for each slot that a param does not use.
            layout = Layout(fresh)
            for path, slot in zip(layout.paths, layout.leaves, strict=True):
                if slot is None:
                    _pop(found, path)
        return self._filled(fresh, found, where)

    def _filled(self, fresh: Any, found: dict[Path, Any], where: Path) -> Any:
        """`fresh`, with each array taken from `found`, all of which must be used."""
        layout, values = Layout(fresh), []
        for path, slot in zip(layout.paths, layout.leaves, strict=True):
            value = None if slot is None else _pop(found, path)
            if slot is not None and value is None and not self._is_untrained(path):
                raise _refusal(where, f"needs a value at {show_paths([path])}, which Optax's state lacks")
            values.append(slot if value is None else _like(slot, value, (*where, *path)))
        if unused := [path for path in found if not self._is_untrained(path)]:
            raise _refusal(where, f"has no place for Optax's values at {show_paths(unused)}")
        return layout.tree(values)

    def _is_untrained(self, path: Path) -> bool:
        return any(path[:length] in self.untrained for length in range(len(path) + 1))


def _fits(record: Any, required: set[Any], optional: Collection[str] = (), kind: str | None = None) -> bool:
    if not isinstance(record, Record) or (kind and record.kind and kind != record.kind):
        return False
    return required <= record.keys() <= {*required, *optional}


def _same_fields(record: Any, wanted: Any) -> bool:
    if isinstance(wanted, Record):
        return _fits(record, set(wanted), kind=wanted.kind)
    return not isinstance(record, Record)


def _missing(where: Path, wanted: str, chain: Chain) -> ValueError:
    return _refusal(where, f"needs {wanted}, but next in Optax's state is {chain.leftover() or 'nothing'}")


def _pop(found: dict[Path, Any], path: Path) -> Any:
    """The array at `path`, perhaps inside what a checkpoint left of one of Flax's boxes, or else `None`."""
    return found.pop(path) if path in found else found.pop((*path, "value"), None)


def _is_close(ours: Any, theirs: Any) -> bool:
    """Whether a static argument is Optax's value, which its state holds in float32."""
    return isinstance(ours, int | float) and (is_traced(theirs) or bool(np.allclose(ours, theirs, 1e-6, 0)))


def _calls_so_far(stage: Step, slots: Any, record: Record) -> Any:
    """What a stage without a count of its own still shows about the number of calls."""
    if isinstance(stage, scale_by_optimistic_gradient):  # It asks only whether a step is the first.
        return jnp.where(unboxed(record["is_initial_step"]), 0, 1)
    if isinstance(stage, MultiSteps):
        length = 1 if callable(stage.every_k_schedule) else jnp.asarray(stage.every_k_schedule, jnp.int32)
        return slots.gradient_step * length + slots.mini_step
    if isinstance(stage, apply_if_finite):
        return slots.inner_state.count + slots.total_notfinite
    return 0


def _is_key(value: Any) -> bool:
    return jnp.issubdtype(value.dtype, jax.dtypes.prng_key)


def _like(slot: Any, value: Any, where: Path) -> Any:
    """A copy of `value`, with the type and the sharding of `slot`."""
    if not isinstance(slot, jax.Array):
        slot = jnp.asarray(slot)
    if not isinstance(value, jax.Array):
        value = np.asarray(value)
    if _is_key(slot):
        data = _like(jax.random.key_data(slot), value, where)
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(slot))
    if _is_key(value):
        value = jax.random.key_data(value)
    if value.shape != slot.shape:
        raise _refusal(where, f"has shape {slot.shape}, but Optax's has shape {value.shape}")
    if jnp.iscomplexobj(value) and not jnp.iscomplexobj(slot):
        value = value.real  # Optax keeps squared magnitudes in the type of the params.
    sharding = slot.sharding if not is_traced(slot) and slot.committed else None
    # Sharing no buffer, either state can be donated.
    return jax.device_put(value.astype(slot.dtype), sharding, may_alias=False)
