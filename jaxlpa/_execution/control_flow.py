"""The control flow of `jax.lax`, in a form that also traces under `jax.shard_map`.

There, a loop's carry must vary over the same mesh axes before and after a step, and so must both
results of a branch. A constant varies over none, so these functions mark it as varying over all.
"""

from collections.abc import Callable
from typing import Any

from jax import lax

from .arrays import is_traced, to_numpy
from .sharding import mark_varying


def scan(step: Callable, initial: Any, inputs: Any = None, **options: Any) -> tuple[Any, Any]:
    """Call `lax.scan`."""

    def varying_step(carry: Any, item: Any) -> tuple[Any, Any]:
        carry, output = step(carry, item)
        return mark_varying(carry), output

    return lax.scan(varying_step, mark_varying(initial), inputs, **options)


def fori_loop[Carry](
    start: Any, stop: Any, step: Callable[[Any, Carry], Carry], initial: Carry, **options: Any
) -> Carry:
    """Call `lax.fori_loop`."""

    def varying_step(index: Any, carry: Carry) -> Carry:
        return mark_varying(step(index, carry))

    return lax.fori_loop(start, stop, varying_step, mark_varying(initial), **options)


def while_loop[Carry](
    should_continue: Callable[[Carry], Any], step: Callable[[Carry], Carry], initial: Carry
) -> Carry:
    """Call `lax.while_loop`."""
    return lax.while_loop(
        should_continue, lambda carry: mark_varying(step(carry)), mark_varying(initial)
    )


def cond[Tree](condition: Any, if_true: Callable[[], Tree], if_false: Callable[[], Tree]) -> Tree:
    """Evaluate one of two functions: by `lax.cond` if `condition` is traced, else in Python."""
    if not is_traced(condition):
        return if_true() if to_numpy(condition) else if_false()
    return lax.cond(condition, lambda: mark_varying(if_true()), lambda: mark_varying(if_false()))
