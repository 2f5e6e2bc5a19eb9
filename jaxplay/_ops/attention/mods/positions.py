"""Splits quotients and remainders of a position, so that a thread's scores can share their work.

A kernel gives each position in the parts of a `ModPosition`, from attention/scores/mods.cuh. On a
grid whose sides are powers of two, a thread's 32 columns then have only a few coordinates along
each axis, and the compiler sees which are equal.
"""

import dataclasses
from collections.abc import Hashable
from typing import NamedTuple

from jaxplay._codegen.build import apply, rewritten
from jaxplay._codegen.nodes import INT32, Node, in_order, is_float, named
from jaxplay._ops.attention.mods.dependence import Varies, dependence
from jaxplay._ops.attention.mods.expressions import KEY, QUERY

# The bits in which the positions of a thread's columns differ, in a tile of 128.
_BITS_OF_COLUMNS = frozenset({0, 3, 4, 5, 6})


class _Parts(NamedTuple):
    """The members of a `ModPosition`."""

    corner: Node
    alignment: Node
    run: Node
    low: Node


def _parts_of(position: Node) -> _Parts:
    bounds = position.bounds, (1, 256), (0, 248), (0, 7)
    names = (f"{position.detail}.{name}" for name in _Parts._fields)
    return _Parts(*(named(name, INT32, own) for name, own in zip(names, bounds)))


_PARTS = {each: _parts_of(each) for each in (QUERY, KEY)}
# The C++ of each input.
NAMES: dict[Hashable, str] = {
    **{each.detail: f"{each.detail}.value" for each in _PARTS},
    **{each.detail: each.detail for parts in _PARTS.values() for each in parts},
}


def in_parts(root: Node) -> Node:
    """Rewrites `key // 128`, `key % 16` and their kin in terms of the position's parts."""
    known = dict(_PARTS)  # The positions, and their remainders by powers of two.

    def change(node: Node) -> Node:
        if not (divisor := _divisor(node)) or node.args[0] not in known:
            return node
        whole, (corner, alignment, run, low) = node.args[0], known[node.args[0]]
        of_corner = apply(node.op, corner, divisor)
        if divisor < 8 or divisor.bit_count() > 1:  # Only a multiple of the alignment splits.
            if node.op == "rem":
                of_corner = apply("add", of_corner, apply("sub", whole, corner))
            splits = apply("eq", apply("rem", divisor, alignment), 0)
            return dataclasses.replace(apply("select", splits, node, of_corner), bounds=node.bounds)
        of_run = apply(node.op, run, divisor)
        if node.op == "div":
            return Node("add", INT32, (of_corner, of_run), bounds=node.bounds)
        of_corner = apply("select", apply("lt", alignment, divisor), 0, of_corner)
        result = Node("add", INT32, (apply("add", of_corner, of_run), low), bounds=node.bounds)
        known[result] = _Parts(of_corner, alignment, of_run, low)
        return result

    return rewritten(root, change)


def shares(root: Node) -> dict[Node, float]:
    """Estimates how often a kernel computes each node of a mod, as a fraction of once a score.

    A thread holds 32 columns of scores. A node such as `key // 128` has the same value in many of
    them, and is computed once for each distinct value.
    """
    fields = dict.fromkeys(_PARTS, range(31))  # The nodes that are a run of a position's bits.
    bits: dict[Node, frozenset[int]] = {}
    for node in in_order(root):
        if (divisor := _divisor(node)).bit_count() == 1 and node.args[0] in fields:
            field, low = fields[node.args[0]], divisor.bit_length() - 1
            fields[node] = field[low:] if node.op == "div" else field[:low]
        read = fields.get(node, [bit for arg in node.args for bit in bits[arg]])
        bits[node] = _BITS_OF_COLUMNS.intersection(read)
    varies = dependence(root)
    return {
        node: 2 ** len(own) / 32 if varies[node] in (Varies.WITH_KEY, Varies.WITH_QUERY) else 1
        for node, own in bits.items()
    }


def _divisor(node: Node) -> int:
    """The positive constant by which an integer node divides, or else zero."""
    divides = node.op in ("div", "rem") and not is_float(node.dtype)
    return max(int(node.args[1].detail), 0) if divides and node.args[1].is_constant() else 0
