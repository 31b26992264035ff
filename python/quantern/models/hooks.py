import torch

# These leave a module's result as it is.
_OBSERVERS = ("transformers.utils.output_capturing", "quantern.models.merging")


def has_hooks(module: torch.nn.Module) -> bool:
    """Whether calling `module` may do more than its class does, so that nothing may stand in."""
    hooks = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
    is_patched = getattr(module.forward, "__func__", None) is not type(module).forward
    return is_patched or any(getattr(hook, "__module__", None) not in _OBSERVERS for hook in hooks)
