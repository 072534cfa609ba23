"""Counting the arithmetic in a traced function.

XLA's own analysis needs a compilation and counts a scan's body once. This walks the jaxpr, skips what no output
depends on, and multiplies scans by their length. A branch counts as its dearest side, a while loop as one turn.
"""

import math
from collections.abc import Sequence
from typing import Any

from jax.extend import core

_MOVES = frozenset({
    "broadcast_in_dim", "concatenate", "convert_element_type", "copy", "dynamic_slice", "dynamic_update_slice",
    "gather", "pad", "reshape", "rev", "slice", "split", "squeeze", "stop_gradient", "transpose",
})  # fmt: skip


def count(traced: Any) -> float:
    """Floating-point operations of a result of `jax.make_jaxpr`."""
    return _walk(traced, [True] * len(_open(traced).outvars))[0]


def _open(jaxpr: Any) -> Any:
    return getattr(jaxpr, "jaxpr", jaxpr)


def _walk(jaxpr: Any, wanted: Sequence[bool]) -> tuple[float, list[bool]]:
    """The cost of the wanted outputs, and which inputs they need."""
    jaxpr, total = _open(jaxpr), 0.0
    live = _variables(jaxpr.outvars, wanted)
    for equation in reversed(jaxpr.eqns):
        if any(outputs := [variable in live for variable in equation.outvars]):
            cost, inputs = _equation(equation, outputs)
            total += cost
            live |= _variables(equation.invars, inputs)
    return total, [variable in live for variable in jaxpr.invars]


def _variables(atoms: Sequence[Any], chosen: Sequence[bool]) -> set[Any]:
    return {atom for atom, keep in zip(atoms, chosen, strict=True) if keep and not isinstance(atom, core.Literal)}


def _equation(equation: Any, wanted: list[bool]) -> tuple[float, list[bool]]:
    name, params, everything = equation.primitive.name, equation.params, [True] * len(equation.invars)
    if name == "cond":
        costs, inputs = zip(*(_walk(branch, wanted) for branch in params["branches"]), strict=True)
        # Branches for different platforms compute one thing; the cheapest has the least padding.
        return (min if params.get("branches_platforms") else max)(costs), [True, *map(any, zip(*inputs, strict=True))]
    inner = [value for value in params.values() if hasattr(_open(value), "eqns")]
    if name in ("scan", "while"):
        return params.get("length", 1) * sum(map(count, inner)), everything
    if (
        len(inner) == 1
        and len(_open(inner[0]).invars) == len(everything)
        and not name.startswith(("scatter", "reduce"))
    ):
        return _walk(inner[0], wanted)
    return _primitive(equation), everything


def _primitive(equation: Any) -> float:
    name, params = equation.primitive.name, equation.params
    shapes = [getattr(variable.aval, "shape", ()) for variable in (*equation.invars, *equation.outvars)]
    if name == "dot_general":
        return 2 * math.prod(shapes[-1]) * math.prod(shapes[0][axis] for axis in params["dimension_numbers"][0][0])
    if name == "conv_general_dilated":
        taps = math.prod(shapes[1]) / shapes[1][params["dimension_numbers"].rhs_spec[0]]
        return 2 * math.prod(shapes[-1]) * taps / math.prod(params["lhs_dilation"])
    largest = max(map(math.prod, shapes))
    if name == "fft":
        return 2.5 * largest * math.log2(math.prod(params["fft_lengths"]))
    return 0 if name in _MOVES else largest
