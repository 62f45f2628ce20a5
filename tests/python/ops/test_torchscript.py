import copy
import io
import subprocess
import sys
import zipfile

import pytest
import torch
from torch import nn

import torchlot
from deployed import (
    AllOperators,
    GeneratorProbe,
    NoiseProbe,
    assert_all_distinct,
    make_operator_inputs,
)
from forks import run_in_fork
from reference import are_tensors_equal, make_classification_dataset, make_trainer
from torchscript import deserialize_module, freeze, ignore_warnings, script, serialize_module, trace

pytestmark = ignore_warnings
classes = torch.classes.torchlot

# The executor profiles a graph's first run, and optimises it for the later ones.
RUN_COUNT = 4

CONVERTERS = {
    "script": lambda module, _: script(module),
    "trace": lambda module, inputs: trace(module, inputs, check_trace=False),
    "script and freeze": lambda module, _: freeze(script(module.eval())),
    "trace and freeze": lambda module, inputs: freeze(
        trace(module.eval(), inputs, check_trace=False)
    ),
}


class TwoBatches(nn.Module):
    def __init__(self, sampler):
        super().__init__()
        self.sampler = sampler

    def forward(self):
        return self.sampler.take(), self.sampler.take()


@pytest.mark.parametrize("conversion", CONVERTERS)
def test_saved_module_keeps_every_operator_and_its_gradient(conversion):
    module = deserialize_module(
        serialize_module(CONVERTERS[conversion](AllOperators(), make_operator_inputs(9)))
    )
    for row_count in range(40, 40 + RUN_COUNT):
        inputs = make_operator_inputs(row_count, requires_grad=True)
        actual, expected = module(*inputs), AllOperators()(*inputs)
        assert are_tensors_equal(actual, expected)
        torch.testing.assert_close(
            *(torch.autograd.grad(each[0].sum(), inputs[0]) for each in (actual, expected))
        )


@pytest.mark.parametrize("conversion", CONVERTERS)
@pytest.mark.parametrize("make", [NoiseProbe, lambda: GeneratorProbe(classes.GaussianNoise())])
def test_no_call_or_load_repeats_noise(conversion, make):
    x = torch.zeros(50, dtype=torch.float64)
    original = CONVERTERS[conversion](make(), x)
    serialized = serialize_module(original)
    modules = [
        original,
        deserialize_module(serialized),
        deserialize_module(serialized),
        copy.deepcopy(original),
    ]
    assert_all_distinct(
        sample for module in modules for _ in range(RUN_COUNT) for sample in module(x)
    )


@pytest.mark.parametrize("conversion", ["trace", "trace and freeze"])
def test_trace_of_the_python_generator_samples_new_noise(conversion):
    x = torch.zeros(50, dtype=torch.float64)
    serialized = serialize_module(
        CONVERTERS[conversion](GeneratorProbe(torchlot.GaussianNoise()), x)
    )
    modules = [deserialize_module(serialized), deserialize_module(serialized)]
    assert_all_distinct(
        sample for module in modules for _ in range(RUN_COUNT) for sample in module(x)
    )


def test_trace_records_the_python_generator_and_not_its_seed():
    def add_noise(x):
        x = x.clone()
        noise.add_(x, 1.0)
        return x

    x = torch.zeros(50, dtype=torch.float64)
    noise = torchlot.GaussianNoise(seed=7)
    expected = [add_noise(x) for _ in range(3)]
    noise = torchlot.GaussianNoise(seed=7)
    traced = trace(add_noise, x, check_trace=False)
    assert are_tensors_equal([traced(x), traced(x)], expected[1:])
    noise = None
    with pytest.raises(RuntimeError, match="seeded GaussianNoise that was destroyed"):
        traced(x)


def test_seeded_noise_matches_python_and_resumes_after_loading():
    x = torch.zeros(50)
    reference = GeneratorProbe(torchlot.GaussianNoise(seed=-5))
    expected = [*reference(x), *reference(x)]
    module = script(GeneratorProbe(classes.GaussianNoise(seed=-5)))
    assert are_tensors_equal(
        [*module(x), *deserialize_module(serialize_module(module))(x)], expected
    )


@pytest.mark.parametrize("seed", [0, -1, 2**40 + 3])
@pytest.mark.parametrize(
    ("class_name", "options"),
    [
        ("PoissonSampler", {}),
        ("PoissonSampler", {"max_batch_size": 21, "rank": 1, "world_size": 2, "steps": 3}),
        ("StratifiedSampler", {"shuffle_block_size": 8, "rank": 2, "world_size": 3}),
        ("StratifiedSampler", {"method": "per_stream"}),
    ],
)
def test_sampler_matches_python_and_resumes_after_loading(class_name, options, seed):
    def make(library):
        streams = [library.Stream(300, repeat=0.5, name="web"), library.Stream(70, choose=90)]
        return getattr(library, class_name)(streams, 20, seed=seed, **options)

    reference, module = make(torchlot), script(TwoBatches(make(classes)))
    before = module()
    restored = deserialize_module(serialize_module(module))
    assert restored.sampler.position() == 2
    assert restored.sampler.__len__() == len(reference)
    assert are_tensors_equal([*before, *restored()], [reference.batch(step) for step in range(4)])
    assert torch.equal(restored.sampler.batch(99), reference.batch(99))


def test_objects_can_be_made_in_a_script():
    def sample_second_batch(size: int):
        sampler = torch.classes.torchlot.PoissonSampler(size, 10.0, seed=3)
        sampler.skip_to(1)
        sampler.skip_to(0)
        return sampler.take(), sampler.rates(), len(sampler)

    batch, rates, steps = script(sample_second_batch)(100)
    assert torch.equal(batch, torchlot.PoissonSampler(100, 10, seed=3).batch(1))
    assert (rates, steps) == ([0.1], 10)


@pytest.mark.parametrize("conversion", CONVERTERS)
def test_unseeded_sampler_gets_a_new_key_when_loaded(conversion):
    module = CONVERTERS[conversion](TwoBatches(classes.PoissonSampler(10**15, 50)), ())
    serialized = serialize_module(module)
    modules = [
        module,
        deserialize_module(serialized),
        deserialize_module(serialized),
        copy.deepcopy(module),
    ]
    assert_all_distinct(batch for each in modules for _ in range(RUN_COUNT) for batch in each())


@pytest.mark.parametrize(
    "make",
    [
        lambda: TwoBatches(classes.PoissonSampler(1000, 50)),
        lambda: GeneratorProbe(classes.GaussianNoise()),
    ],
)
def test_no_key_is_written_to_a_file(make):
    # Two objects have different keys, so equal files hold neither.
    first, second = (
        zipfile.ZipFile(io.BytesIO(serialize_module(script(make())))) for _ in range(2)
    )
    assert first.read("archive/data.pkl") == second.read("archive/data.pkl")
    assert not [name for name in first.namelist() if name.startswith("archive/data/")]


def test_a_fork_does_not_repeat_its_parents_batches():
    sampler = classes.PoissonSampler(10**15, 50)
    assert not set(run_in_fork(lambda: sampler.take().tolist())) & set(sampler.take().tolist())


@pytest.mark.parametrize(
    "sample", [lambda sampler: sampler.take(), lambda sampler: sampler.batch(0)]
)
def test_only_a_seeded_poisson_sampler_is_rejected_after_a_fork(sample):
    poisson, stratified = (
        classes.PoissonSampler(100, 10, seed=1),
        classes.StratifiedSampler(100, 10),
    )
    with pytest.raises(RuntimeError, match="made before a fork"):
        run_in_fork(lambda: sample(poisson).tolist())
    assert torch.equal(sample(poisson), torchlot.PoissonSampler(100, 10, seed=1).batch(0))
    assert run_in_fork(lambda: sample(stratified).tolist()) == sample(stratified).tolist()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: classes.PoissonSampler(100, 10, world_size=2), "same secret seed"),
        (lambda: classes.PoissonSampler(100, 200), "above 1"),
        (lambda: classes.PoissonSampler([100], 10), "list of torch.classes.torchlot.Stream"),
        (lambda: classes.PoissonSampler(100, 10, steps=0), "steps is 0"),
        (lambda: classes.PoissonSampler(100, 10).batch(-1), "step is -1"),
        (lambda: classes.PoissonSampler(100, 10).skip_to(-1), "position is -1"),
        (lambda: classes.StratifiedSampler(100, 10, rank=1), "rank is 1"),
        (lambda: classes.StratifiedSampler(100, 10, method="other"), "method is 'other'"),
        (lambda: classes.GaussianNoise().add_([torch.ones(1)], -1.0), "std is -1"),
    ],
)
def test_invalid_arguments_are_rejected(call, message):
    with pytest.raises((ValueError, RuntimeError), match=message):
        call()


class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.factor = nn.Parameter(torch.full((2,), 1.5))

    def forward(self, x):
        return x * self.factor


LIBRARY_ONLY_PROGRAM = """
import sys, torch
from torch.jit._serialization import load
torch.ops.load_library(sys.argv[1])
inputs, x = torch.load("inputs.pt")
outputs = load("operators.pt")(*inputs)
outputs[0].sum().backward()
torch.save(
    {
        "operators": [*outputs, inputs[0].grad],
        "batches": load("sampler.pt")(),
        "model": load("model.pt")(x),
        "weights": torch.load("weights.pt"),
    },
    "outputs.pt",
)
assert "torchlot" not in sys.modules
"""


def test_saved_modules_and_weights_load_in_a_process_with_only_the_library(tmp_path):
    def make_model():
        return nn.Sequential(nn.Linear(3, 2), Scale())

    model, x = make_model(), torch.randn(5, 3)
    features, labels = make_classification_dataset().tensors
    make_trainer(model, torch.utils.data.TensorDataset(features[:, :3], labels % 2)).step()
    inputs = make_operator_inputs(9, requires_grad=True)
    sampler = script(TwoBatches(classes.StratifiedSampler(100, 10)))
    torch.save((inputs, x), tmp_path / "inputs.pt")
    torch.save(model.state_dict(), tmp_path / "weights.pt")
    script(model).save(tmp_path / "model.pt")
    script(AllOperators()).save(tmp_path / "operators.pt")
    sampler.save(tmp_path / "sampler.pt")

    command = [sys.executable, "-c", LIBRARY_ONLY_PROGRAM, torchlot.library_path()]
    subprocess.run(command, cwd=tmp_path, check=True)

    actual, outputs = torch.load(tmp_path / "outputs.pt"), AllOperators()(*inputs)
    assert are_tensors_equal(
        actual["operators"], [*outputs, *torch.autograd.grad(outputs[0].sum(), inputs[0])]
    )
    assert are_tensors_equal(actual["batches"], sampler())
    eager_model = make_model()
    eager_model.load_state_dict(actual["weights"])
    assert are_tensors_equal([actual["model"], eager_model(x)], [model(x)] * 2)
