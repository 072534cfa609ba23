"""Counting the arithmetic in a traced function.

XLA's own analysis needs a compilation and counts a scan's body once. This walks the jaxpr, skips what no output
depends on, and multiplies scans by their length. A branch counts as its most expensive side, and a while loop as one
iteration.
"""

import math
from collections.abc import Sequence
from typing import Any

from jax.extend import core

_DATA_MOVEMENT = frozenset({
    "broadcast_in_dim", "concatenate", "convert_element_type", "copy", "dynamic_slice", "dynamic_update_slice",
    "gather", "pad", "reshape", "rev", "slice", "split", "squeeze", "stop_gradient", "transpose",
})  # fmt: skip


def count(traced: Any, skipped_outputs: int = 0) -> float:
    """Return the floating-point operations in a result of `jax.make_jaxpr`, if its first outputs are not needed."""
    return _jaxpr_cost(traced, [index >= skipped_outputs for index in range(len(_unwrap(traced).outvars))])[0]


def _unwrap(jaxpr: Any) -> Any:
    """Return the plain jaxpr inside a closed one."""
    return getattr(jaxpr, "jaxpr", jaxpr)


def _jaxpr_cost(jaxpr: Any, wanted: Sequence[bool]) -> tuple[float, list[bool]]:
    """Return the cost of the wanted outputs, and for each input whether they need it."""
    jaxpr, total = _unwrap(jaxpr), 0.0
    live = _variables(jaxpr.outvars, wanted)
    for equation in reversed(jaxpr.eqns):
        outputs = [variable in live for variable in equation.outvars]
        if any(outputs):
            cost, inputs = _equation_cost(equation, outputs)
            total += cost
            live |= _variables(equation.invars, inputs)
    return total, [variable in live for variable in jaxpr.invars]


def _variables(atoms: Sequence[Any], chosen: Sequence[bool]) -> set[Any]:
    return {atom for atom, keep in zip(atoms, chosen, strict=True) if keep and not isinstance(atom, core.Literal)}


def _equation_cost(equation: Any, wanted: list[bool]) -> tuple[float, list[bool]]:
    """Return the cost of one equation's wanted outputs, and for each input whether they need it."""
    name, params = equation.primitive.name, equation.params
    all_inputs = [True] * len(equation.invars)
    if name == "cond":
        costs, inputs_by_branch = zip(*(_jaxpr_cost(branch, wanted) for branch in params["branches"]), strict=True)
        # Branches for different platforms compute one thing; the cheapest has the least padding.
        cost = min(costs) if params.get("branches_platforms") else max(costs)
        needed = [any(by_branch) for by_branch in zip(*inputs_by_branch, strict=True)]
        return cost, [True, *needed]  # The first input chooses the branch.
    bodies = [value for value in params.values() if hasattr(_unwrap(value), "eqns")]
    if name in ("scan", "while"):
        return params.get("length", 1) * sum(count(body) for body in bodies), all_inputs
    is_call = len(bodies) == 1 and len(_unwrap(bodies[0]).invars) == len(all_inputs)
    # The body of a scatter or a reduction only combines two elements.
    if is_call and not name.startswith(("scatter", "reduce")):
        return _jaxpr_cost(bodies[0], wanted)
    return _primitive_cost(equation), all_inputs


def _primitive_cost(equation: Any) -> float:
    name, params = equation.primitive.name, equation.params
    shapes = [getattr(variable.aval, "shape", ()) for variable in (*equation.invars, *equation.outvars)]
    if name == "dot_general":
        (contracted_axes, _), _ = params["dimension_numbers"]
        return 2 * math.prod(shapes[-1]) * math.prod(shapes[0][axis] for axis in contracted_axes)
    if name == "conv_general_dilated":
        taps = math.prod(shapes[1]) / shapes[1][params["dimension_numbers"].rhs_spec[0]]
        return 2 * math.prod(shapes[-1]) * taps / math.prod(params["lhs_dilation"])
    largest = max(map(math.prod, shapes))
    if name == "fft":
        return 2.5 * largest * math.log2(math.prod(params["fft_lengths"]))
    return 0 if name in _DATA_MOVEMENT else largest
