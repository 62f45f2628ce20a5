"""`torchlot.NAME` bypasses `torch.ops` for exact types, with no observable difference."""

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import torchlot
from deployed import AllOperators, make_operator_inputs
from reference import are_tensors_equal


def make_arguments():
    data, offsets = torch.arange(12.0).view(4, 3), torch.tensor([0, 0, 4])
    mask = torch.tensor([True, False, True, True])
    return {
        "segment_reduce": {
            "data": data,
            "offsets": offsets,
            "reduce": "max",
            "empty": 7,
            "dtype": torch.half,
        },
        "example_norms": {"grads": [data, data], "mask": mask},
        "clipped_sum": {"grads": (data,), "max_norm": 2, "mask": mask},
        "pad_to_multiple": {"indices": offsets, "multiple": 2},
        "add_noise_": {"tensor": data, "std": 0.0, "scale": 3.0},
    }


@pytest.fixture(params=make_arguments())
def name(request):
    return request.param


def test_exact_types_use_the_direct_binding(name, monkeypatch):
    monkeypatch.setattr(
        torch.ops.torchlot, name, lambda *_, **__: pytest.fail("torch.ops was called")
    )
    getattr(torchlot, name)(**make_arguments()[name])


def make_edge_case_values():
    numbers = [
        True,
        0,
        -1,
        100,
        -1.0,
        2**24 + 1,
        2**63,
        0.5,
        float("nan"),
        1j,
        np.int64(2),
        np.float64(2),
    ]
    tensors = [torch.tensor(2), torch.ones(4), torch.nn.Parameter(torch.ones(4), False)]
    others = [None, "sum", "süm", b"sum", torch.int8, float, np.ones(4)]
    return [*numbers, *tensors, *others, [], [None], [1.0], tensors[1:]]


def test_results_and_errors_are_those_of_torch_ops(name):
    def get_outcome(library, parameter, index):
        arguments = make_arguments()[name] | {parameter: make_edge_case_values()[index]}
        options = {key: arguments.pop(key) for key in ("empty", "dtype") if key in arguments}
        try:
            result = getattr(library, name)(*arguments.values(), **options)
        except Exception as error:
            return type(error), str(error)
        if name == "add_noise_" and parameter != "std":
            return result, repr(arguments["tensor"])
        return type(result), repr(result)

    for parameter in make_arguments()[name]:
        for index in range(len(make_edge_case_values())):
            assert get_outcome(torchlot, parameter, index) == get_outcome(
                torch.ops.torchlot, parameter, index
            )


def test_subclass_in_any_argument_overrides_the_call(name):
    class OverridingTensor(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            raise LookupError(func)

    for parameter, value in make_arguments()[name].items():
        if isinstance(tree_leaves(value)[0], torch.Tensor):
            wrapped = tree_map_only(torch.Tensor, lambda t: t.as_subclass(OverridingTensor), value)
            with pytest.raises(LookupError, match=f"torchlot.{name}"):
                getattr(torchlot, name)(**make_arguments()[name] | {parameter: wrapped})


@pytest.mark.parametrize(
    ("base", "hook"),
    [(TorchFunctionMode, "__torch_function__"), (TorchDispatchMode, "__torch_dispatch__")],
)
def test_modes_observe_the_same_calls_as_with_torch_ops(name, base, hook):
    def record_calls(library):
        def record(self, func, types, args=(), kwargs=None):
            calls.append(func)
            return func(*args, **kwargs or {})

        calls, arguments = [], make_arguments()[name]
        with type("RecordingMode", (base,), {hook: record})():
            getattr(library, name)(**arguments)
        return calls

    assert record_calls(torchlot) == record_calls(torch.ops.torchlot) != []


def test_fx_records_every_operator():
    inputs = make_operator_inputs(9)
    assert are_tensors_equal(
        torch.fx.symbolic_trace(AllOperators())(*inputs), AllOperators()(*inputs)
    )
