"""Worker threads that inherit the JAX settings of their caller."""

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax

_worker = threading.local()


def get_cpu_count() -> int:
    """Return how many cores this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def map_in_threads[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item]
) -> Iterator[Result]:
    """Map `function` over `items` on every core. XLA itself keeps cache-sized work on one."""
    items = list(items)
    if len(items) == 1:
        yield function(items[0])
        return
    pool = _get_pool(getattr(_worker, "depth", 0), os.getpid())
    yield from pool.map(bind_settings(function), items)


def call_in_new_thread[Result](function: Callable[..., Result], *arguments: Any) -> Result:
    """Call `function` outside the caller's trace and device mesh, which are thread-local."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(bind_settings(function), *arguments).result()


@functools.cache
def _get_pool(depth: int, process_id: int) -> ThreadPoolExecutor:
    """Return the pool for a nesting `depth`. One pool for all depths could deadlock."""
    return ThreadPoolExecutor(get_cpu_count(), "jaxlpa", setattr, (_worker, "depth", depth + 1))


def bind_settings[Result](
    function: Callable[..., Result], **overrides: Any
) -> Callable[..., Result]:
    """Return `function` for another thread or process, under the caller's JAX settings.

    `overrides` replace some of them, such as ``jax_default_device=device``.
    """
    settings = {
        name: value
        for name, value in (jax.config.values | overrides).items()
        if _find_context_manager(name) is not None
    }
    return functools.partial(_call_with_settings, settings, function)


@functools.cache
def _find_context_manager(setting_name: str) -> Any:
    """Return the context manager of a setting, such as `jax.debug_nans`, or None.

    A setting without one has the same value in all threads.
    """
    candidate = vars(jax).get(setting_name.removeprefix("jax_"))
    return candidate if callable(candidate) else None


def _call_with_settings(settings: dict[str, Any], function: Callable, *arguments: Any) -> Any:
    """Call `function` inside the context manager of each setting that differs in this thread."""
    current_settings = jax.config.values
    with contextlib.ExitStack() as stack:
        for name, value in settings.items():
            if current_settings[name] != value:
                stack.enter_context(_find_context_manager(name)(value))
        return function(*arguments)
