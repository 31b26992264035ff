"""Quantern's ops under the interfaces of other libraries. docs/vllm.md lists the differences."""
