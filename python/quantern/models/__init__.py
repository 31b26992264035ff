"""Whole transformers models on Quantern's layers. docs/transformers.md is the manual."""

try:
    import transformers  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("models need `pip install 'quantern[models]'`") from error
