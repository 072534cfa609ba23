"""Counting the kernels of a program that was compiled for a GPU, from its HLO text.

A kernel's traffic is the size of its operands and results, without caches. Every loop counts with all its turns, or
once if their number is not known, and every condition counts as true. The figures compare programs, and are no timings.
"""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

_LARGEST_WINDOW = 64
"""Only grouped layers have more taps. Any other such convolution is a gradient that XLA did not recognise."""
_NO_KERNEL = re.compile(
    r"parameter|constant|bitcast|tuple|get-tuple-element|opt-barrier|after-all|partition-id|.*-done"
)
_COMPUTATION = re.compile(r"^(?P<entry>ENTRY )?%(?P<name>\S+) \(.*\{\n(?P<body>(?:\s.*\n)*)", re.MULTILINE)
_INSTRUCTION = re.compile(
    r"%(?P<name>\S+) = (?P<type>.*?) (?P<opcode>[a-z][\w-]*)\((?P<operands>[^)\n]*)\)(?P<attributes>.*)"
)
_NAME = r"%([\w.-]+)"


class Census(NamedTuple):
    launches: int
    traffic: int
    """In bytes."""
    convolution_traffic: int
    unrecognised_gradients: int


def take(hlo: str) -> Census:
    bodies = {"" if found["entry"] else found["name"]: found["body"] for found in _COMPUTATION.finditer(hlo)}
    return Census(*map(sum, zip(*_kernels(bodies, "", 1), strict=True)))


def _kernels(bodies: dict[str, str], computation: str, turns: int) -> Iterator[Census]:
    sizes: dict[str, int] = {}
    for name, result_type, opcode, operands, attributes in _INSTRUCTION.findall(bodies[computation]):
        sizes[name] = _bytes(result_type)
        if opcode == "while":
            known = re.findall(r'"known_trip_count":\{"n":"(\d+)"', attributes)
            yield from _kernels(bodies, re.findall(f"body={_NAME}", attributes)[0], turns * int(*known or [1]))
        elif opcode in ("conditional", "call"):
            called = re.findall(r"(?:true_computation=|to_apply=|branch_computations=\{[^}]*)" + _NAME, attributes)
            yield from _kernels(bodies, called[0], turns)
        elif not _NO_KERNEL.fullmatch(opcode):
            traffic = turns * _traffic(name, sizes[name], [sizes[operand] for operand in re.findall(_NAME, operands)])
            window = re.search(r"window=\{size=([\dx]+)", attributes) if "__cudnn" in attributes else None
            taps = math.prod(map(int, window[1].split("x"))) if window else 0
            unrecognised = taps > _LARGEST_WINDOW and "feature_group_count" not in attributes
            yield Census(turns, traffic, traffic if window else 0, turns * unrecognised)


def _traffic(name: str, result: int, operands: list[int]) -> int:
    """A kernel that reads or writes a slice leaves the rest of the array alone."""
    if "update_slice" in name:
        index_bytes = 8
        return 2 * min((size for size in operands if size > index_bytes), default=0)
    return min(result + sum(operands), 2 * result) if "slice" in name else result + sum(operands)


def _bytes(hlo_type: str) -> int:
    """The size of a type such as `(bf16[32,75], u8[0])`. Arrays of bytes are a library's scratch space, and count 0."""
    total = 0
    for element, shape in re.findall(r"(\w+)\[([\d,]*)\]", hlo_type):
        bits = re.search(r"\d+", element)
        if element not in ("u8", "s8"):
            total += (int(bits[0]) // 8 if bits else 1) * math.prod(map(int, filter(None, shape.split(","))))
    return total
