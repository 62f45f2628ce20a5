"""Tracks model tensors that a forward pass overwrote, and that could not be restored."""

from torch import nn

from torchlot._core import PrivacyError


class OverwriteTracker:
    """Such a tensor may hold data without noise, so it must be neither trained on nor saved."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._signatures: dict[str, object] = {}

    @property
    def has_overwrites(self) -> bool:
        return bool(self._signatures)

    def record_overwrite(self, name: str) -> None:
        self._signatures[name] = None

    def record_versions(self) -> None:
        """Call it after a failed step or load, once everything possible has been restored."""
        self._signatures = {name: self._get_tensor_signature(name) for name in self._signatures}

    def discard_reloaded(self) -> None:
        """Call it after a load. An engine's state has no weights, so this checks each tensor."""
        self._signatures = {
            name: signature
            for name, signature in self._signatures.items()
            if signature in (None, self._get_tensor_signature(name))
        }

    def validate_no_overwrites(self) -> None:
        if self._signatures:
            raise PrivacyError(
                f"The forward pass wrote into '{min(self._signatures)}', which could not be "
                "restored and may hold data without noise: load a checkpoint (with PrivacyEngine, "
                "the model's state and then the engine's), or start again with a new model"
            )

    def _get_tensor_signature(self, name: str) -> object:
        tensors = dict(self._model.named_buffers(remove_duplicate=False))
        tensors.update(self._model.named_parameters(remove_duplicate=False))
        return (id(tensors[name]), tensors[name]._version) if name in tensors else "absent"
