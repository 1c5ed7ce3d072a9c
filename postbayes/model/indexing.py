"""Refuse an index out of bounds, which JAX would move to the nearest element in silence."""

from __future__ import annotations

from functools import partial
from typing import Any

import jax
from jax.experimental import checkify
from jax.extend.core import Literal

from postbayes.caching import compiled
from postbayes.compilation import Program
from postbayes.jaxprs import operations
from postbayes.model import latents
from postbayes.model.bound import BoundModel, Run


def check_indices(bound: BoundModel) -> None:
    """Run the model once, at the middle of its prior."""

    def run_once(run: Run) -> None:
        run(latents.central_value)

    program = bound.program(run_once)
    if not program.uses("gather"):
        return
    for error in _checked_reads(program):
        if message := error.get():
            raise ValueError(
                f"The model makes an {message.strip().rstrip('.')}. Codes for groups must run from "
                "0 to their number less 1, as pandas.factorize gives them, and a prediction can "
                "use only the groups that were fitted."
            )


@compiled
def _checked_reads(program: Program) -> list[checkify.Error]:
    """Run the program a step at a time, since only some steps may be held to their bounds."""
    jaxpr, errors = program.code.jaxpr, []
    inputs = [*jaxpr.constvars, *jaxpr.invars], [*program.constants, *program.bound]
    values = dict(zip(*inputs, strict=True))
    for step in jaxpr.eqns:
        variables = list(dict.fromkeys(v for v in step.invars if not isinstance(v, Literal)))
        alone = jaxpr.replace(constvars=[], invars=variables, outvars=step.outvars, eqns=[step])
        apply = partial(jax.core.eval_jaxpr, alone, [])
        operands = [values[v] for v in variables]
        if _is_plain_read(step, operations(alone)):
            error, results = checkify.checkify(apply, errors=checkify.index_checks)(*operands)
            errors.append(error)
        else:
            results = apply(*operands)
        values.update(zip(step.outvars, results, strict=True))
    return errors


def _is_plain_read(step: Any, names: set[str]) -> bool:
    """JAX's own helpers, such as `tril_indices`, write out of bounds to drop a value on purpose."""
    is_clipped = step.params.get("mode") is jax.lax.GatherScatterMode.CLIP
    return "gather" in names and not is_clipped and not any("scatter" in name for name in names)
