"""Reuse compiled code between fits, without ever running a stale model.

`jax.jit` keys its cache on a function's identity. That is wrong both ways for a user's model:
a fresh closure compiles again, and a changed global does not. So every fit traces the user's
code afresh, which takes milliseconds, into a `Program`. The algorithms are jitted once, take
a `Program` as an argument, and compile again only when its operations differ.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax._src import dtypes
from jax.extend.core import Literal

from postbayes.devices import to_host
from postbayes.inputs import is_key

MAX_PROGRAMS = 128
"""About a dozen fits' worth, each of a new model or size. JAX never frees compiled code by itself,
and at about 600 programs Linux runs out of memory mappings and ends the process."""


@dataclass(frozen=True)
class _Code:
    """Traced operations, equal to any others that compute the same thing."""

    fingerprint: Hashable
    output_tree: Any
    jaxpr: Any = field(compare=False)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Program:
    """A traced function, as a pytree whose leaves are its constants and bound arguments."""

    code: _Code = field(metadata={"static": True})
    constants: tuple[Any, ...]
    bound: tuple[Any, ...] = ()

    @classmethod
    def trace(cls, function: Callable[..., Any], *examples: Any) -> Program:
        """Trace `function` on arguments shaped like `examples`."""
        if _interned.cache_info().currsize >= MAX_PROGRAMS:
            forget_compiled_code()
        with _fresh_numpy_constants():
            closed, outputs = jax.make_jaxpr(function, return_shape=True)(*examples)
        code = _Code(_fingerprint(closed.jaxpr), jax.tree.structure(outputs), closed.jaxpr)
        # Copied, so that a later edit to the user's array cannot reach a finished fit.
        constants = [c if isinstance(c, jax.Array) else np.array(c) for c in closed.consts]
        return cls(_interned(code), tuple(jax.device_put(constants)))

    def bind(self, *arguments: Any) -> Program:
        """Fix the leading arguments."""
        leaves = [
            leaf if isinstance(leaf, jax.Array) else jax.device_put(np.asarray(leaf))
            for leaf in jax.tree.leaves(arguments)
        ]
        return replace(self, bound=(*self.bound, *leaves))

    def hoisted(self) -> Program:
        """The same function, with the work that its free arguments do not touch done now."""
        early, late = _split(self.code, len(self.bound))
        return Program(late, tuple(_call(Program(early, self.constants, self.bound))))

    def __call__(self, *arguments: Any) -> Any:
        leaves = (*self.bound, *jax.tree.leaves(arguments))
        outputs = jax.core.eval_jaxpr(self.code.jaxpr, list(self.constants), *leaves)
        return jax.tree.unflatten(self.code.output_tree, outputs)

    def run(self, *arguments: Any) -> Any:
        """Compile and call, returning NumPy arrays."""
        return to_host(_call(self, *arguments))

    def map(self, *stacks: Any) -> Any:
        """Call on each slice along the first axis, one at a time, returning NumPy arrays."""
        return to_host(_map(self, stacks))

    def sum(self, *stacks: Any) -> Any:
        """Add up what `map` would return, without holding it."""
        return to_host(_sum(self, stacks))

    @property
    def width(self) -> int:
        """The size of the largest array that a call makes."""
        made = (variable.aval for step in _steps(self.code.jaxpr) for variable in step.outvars)
        return max((getattr(aval, "size", 1) for aval in made), default=1)

    def uses(self, primitive: str) -> bool:
        """Whether it holds an operation of this name."""
        return primitive in operations(self.code.jaxpr)

    @property
    def reads_last_argument(self) -> bool:
        jaxpr = self.code.jaxpr
        return any(each is jaxpr.invars[-1] for each in _read(jaxpr.eqns, jaxpr.outvars))

    @property
    def output_shapes(self) -> Any:
        """The shape and dtype of each output."""
        avals = [variable.aval for variable in self.code.jaxpr.outvars]
        return jax.tree.unflatten(self.code.output_tree, avals)


@jax.jit
def _call(program: Program, *arguments: Any) -> Any:
    return program(*arguments)


@jax.jit
def _map(program: Program, stacks: tuple[Any, ...]) -> Any:
    return jax.lax.map(lambda arguments: program(*arguments), stacks)


@jax.jit
def _sum(program: Program, stacks: tuple[Any, ...]) -> Any:
    def add(total: Any, arguments: Any) -> tuple[Any, None]:
        return jax.tree.map(jnp.add, total, program(*arguments)), None

    zeros = jax.tree.map(lambda aval: jnp.zeros(aval.shape, aval.dtype), program.output_shapes)
    return jax.lax.scan(add, zeros, stacks)[0]


@contextmanager
def _fresh_numpy_constants() -> Iterator[None]:
    """Keep JAX from confusing the two precisions of a NumPy array that a model closes over.

    JAX 0.10 to 0.12 cache an array's conversion by its identity, whatever the precision in force.
    So a model that ran in NumPyro's float32 would crash in our float64, and the other way round.
    A view has an identity of its own. JAX has no public hook for this.
    """
    convert = dtypes.canonicalize_value
    views: dict[int, tuple[np.ndarray, np.ndarray]] = {}

    def convert_a_view(value: Any) -> Any:
        if type(value) is np.ndarray:
            value, _ = views.setdefault(id(value), (value.view(), value))
        return convert(value)

    dtypes.canonicalize_value = convert_a_view
    try:
        yield
    finally:
        dtypes.canonicalize_value = convert


def forget_compiled_code() -> None:
    jax.clear_caches()
    _interned.cache_clear()
    _split.cache_clear()


@functools.cache
def _interned(code: _Code) -> _Code:
    """The first of equal codes, so that each jitted call compares them by identity."""
    return code


def _read(steps: Any, outputs: Any) -> list[Any]:
    """The variables and literals that these steps and outputs use."""
    return [*(each for step in steps for each in step.invars), *outputs]


@functools.cache
def _split(code: _Code, num_bound: int) -> tuple[_Code, _Code]:
    """The steps that need only what is bound or constant, and the rest, which read them."""
    jaxpr = code.jaxpr
    known = {*jaxpr.constvars, *jaxpr.invars[:num_bound]}
    early: list[Any] = []
    late: list[Any] = []
    for step in jaxpr.eqns:
        is_early = all(isinstance(each, Literal) or each in known for each in step.invars)
        (early if is_early else late).append(step)
        known.update(step.outvars if is_early else ())
    read = _read(late, jaxpr.outvars)
    passed = list(dict.fromkeys(e for e in read if not isinstance(e, Literal) and e in known))
    first = jaxpr.replace(invars=jaxpr.invars[:num_bound], eqns=early, outvars=passed)
    second = jaxpr.replace(constvars=passed, invars=jaxpr.invars[num_bound:], eqns=late)
    return (
        _interned(_Code(_fingerprint(first), jax.tree.structure([0] * len(passed)), first)),
        _interned(_Code(_fingerprint(second), code.output_tree, second)),
    )


def operations(jaxpr: Any) -> set[str]:
    """The names of the operations that `jaxpr` holds, at any depth."""
    return {step.primitive.name for step in _steps(jaxpr)}


def _steps(jaxpr: Any) -> Iterator[Any]:
    """Every operation, including those inside loops and calls."""
    for step in jaxpr.eqns:
        yield step
        for value in step.params.values():
            if hasattr(value, "eqns"):
                yield from _steps(getattr(value, "jaxpr", value))


def _fingerprint(jaxpr: Any) -> Hashable:
    """Everything that decides what `jaxpr` computes, but for its inputs' values."""
    numbers: dict[Any, int] = {}

    def name(variable: Any) -> Hashable:
        if isinstance(variable, Literal):
            return variable.aval, _describe(np.asarray(variable.val))
        return variable.aval, numbers.setdefault(variable, len(numbers))

    inputs = tuple(map(name, [*jaxpr.constvars, *jaxpr.invars]))
    steps = tuple(
        (step.primitive, _describe(_settings(step)), *map(name, [*step.invars, *step.outvars]))
        for step in jaxpr.eqns
    )
    return len(jaxpr.constvars), inputs, steps, tuple(map(name, jaxpr.outvars))


def _settings(step: Any) -> dict[str, Any]:
    # A custom derivative is a new closure at every trace; the function it belongs to names it.
    if step.primitive.name in ("custom_jvp_call", "custom_vjp_call"):
        return {"call_jaxpr": step.params["call_jaxpr"]}
    return step.params


def _describe(value: Any) -> Hashable:
    if hasattr(value, "eqns"):
        constants = _describe(list(getattr(value, "consts", ())))
        return _fingerprint(getattr(value, "jaxpr", value)), constants
    if isinstance(value, dict):
        return tuple((key, _describe(item)) for key, item in sorted(value.items()))
    if isinstance(value, tuple | list):
        return tuple(map(_describe, value))
    if is_key(value):
        return _describe(jax.random.key_data(value))
    if hasattr(value, "__array__") and not isinstance(value, type):
        array = np.asarray(value)
        return array.dtype.str, array.shape, array.tobytes()
    # What cannot be compared never matches, which costs a compilation and risks nothing.
    return value if isinstance(value, Hashable) else object()
