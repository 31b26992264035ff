"""Overrides a loaded model's methods. One set on the model itself would outlive `del model`."""

import functools
from typing import Any


@functools.cache
def _subclass(bases: tuple[type, ...]) -> type:
    """It has the name and module of the last, by which transformers knows a model."""

    def reduce(model: Any, protocol: int) -> tuple[Any, ...]:
        return _blank, (bases,), model.__getstate__()

    members = {"__module__": bases[-1].__module__, "__reduce_ex__": reduce, "_own_bases": bases}
    return type(bases[-1].__name__, bases, members)


def _blank(bases: tuple[type, ...]) -> Any:
    return object.__new__(_subclass(bases))


def mix_in(model: Any, mixin: type) -> None:
    if not isinstance(model, mixin):
        model.__class__ = _subclass((mixin, *getattr(model, "_own_bases", [type(model)])))
