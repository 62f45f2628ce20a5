"""TorchScript's entry points. The newest torch keeps them, but no longer under `torch.jit`."""

import io

import pytest

_REASON = "this torch has no TorchScript"
script = pytest.importorskip("torch.jit._script", reason=_REASON).script
trace = pytest.importorskip("torch.jit._trace", reason=_REASON).trace
freeze = pytest.importorskip("torch.jit._freeze", reason=_REASON).freeze
load = pytest.importorskip("torch.jit._serialization", reason=_REASON).load

ignore_warnings = pytest.mark.filterwarnings(
    r"ignore:`torch\.jit\.", "ignore::torch.jit.TracerWarning"
)


def serialize_module(module):
    return module.save_to_buffer()


def deserialize_module(serialized):
    return load(io.BytesIO(serialized))
