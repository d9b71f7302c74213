"""What all backends share, on small kernels that are right, wrong or broken on purpose."""

import logging

import pytest
import torch

from mixedq import MixedQError
from mixedq.backends import Backend, backend_for, backend_for_target
from mixedq.backends.kernel import LinearKernel, Rounding
from mixedq.backends.reference import ExpertLoop, Reference
from mixedq.backends.samples import random_expert, random_inputs, random_routing, random_weight
from mixedq.schemes import Gating, linear_scheme, mix, moe_scheme, registry
from tests.exported import relative_error

W8A8 = linear_scheme("W8A8_DYNAMIC")


class Plain(LinearKernel):
    """The schemes' arithmetic, after which `fault` may spoil the result."""

    def __init__(self, name, fault=None, reason=None, kind=Rounding.EXACT):
        self.name, self.fault, self.reason, self.kind, self.calls = name, fault, reason, kind, 0

    def declines(self, problem):
        return "fuses no transform" if problem.scheme.transform.spans_input else self.reason

    def rounding(self, problem):
        return self.kind

    def run(self, problem, x, bias, tensors, float_activations):
        self.calls += 1
        y = self.unpack(problem, tensors).linear(x, float_activations) + (0 if bias is None else bias)
        return (self.fault(y, bias) if self.fault else y).to(x.dtype)


class Own(Backend):
    name, architectures = "own", ("one",)

    def __init__(self, *kernels, moe=(), driver="1"):
        super().__init__("one", torch.device("cpu"))
        self.kernels, self.moe, self.driver = kernels, moe, driver

    @classmethod
    def architecture_of(cls, device):
        return "one"

    def linear_kernels(self):
        return self.kernels

    def moe_kernels(self):
        return self.moe

    def fingerprint(self):
        return self.driver


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MIXEDQ_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("MIXEDQ_DISABLE_KERNELS", raising=False)


def build(backend, weight=None, dtype=torch.float32):
    weight = weight or random_weight(W8A8, 100, 64)
    layer = backend.create_weights(weight.scheme, *weight.shape, dtype)
    backend.process(layer, weight)
    return layer


def build_experts(backend):
    group = [random_expert(moe_scheme(W8A8.name), 32, 48, seed=seed) for seed in range(3)]
    layer = backend.create_moe_weights(group[0].scheme, 3, 32, 48, torch.float32)
    for index, expert in enumerate(group):
        backend.process_expert(layer, index, expert)
    backend.finish_experts(layer, range(3))
    return layer, group


def crash(y, bias):
    raise RuntimeError("no such instruction")


FAULTS = {
    "scaled": lambda y, bias: y * 1.05,
    "last output": lambda y, bias: y.index_fill(1, torch.tensor([y.shape[1] - 1]), 0),
    "last token": lambda y, bias: y.index_fill(0, torch.tensor([len(y) - 1]), 0) if len(y) > 1 else y,
    "no bias": lambda y, bias: y - bias,
    "nan": lambda y, bias: y * torch.nan,
    "shape": lambda y, bias: y[:, :-1],
    "crash": crash,
}


def test_the_first_kernel_that_accepts_is_chosen_and_the_reasons_are_kept():
    layer = build(Own(Plain("a", reason="too narrow"), Plain("b"), Plain("c", reason="unseen")))
    assert (layer.kernel.name, layer.choice.refusals) == ("b", {"a": "too narrow"})
    assert build(Own(Plain("a", reason="too narrow"))).kernel.name == "reference"


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_kernel_is_caught_once_and_the_next_is_taken(fault, caplog):
    backend, weight = Own(bad := Plain("bad", FAULTS[fault]), Plain("good")), random_weight(W8A8, 100, 64)
    with caplog.at_level(logging.WARNING, "mixedq"):
        build(backend)
        calls, layer = bad.calls, build(backend)
    assert layer.kernel.name == "good" and layer.choice.refusals["bad"].startswith("failed its check")
    assert bad.calls == calls and len(caplog.records) == 1 and "the kernel bad failed" in caplog.text
    x = random_inputs(3, 64, torch.float32)
    assert torch.equal(layer(x), weight.linear(x))
    assert build(Own(Plain("bad", FAULTS[fault]))).kernel.name == "reference"  # a failure leaves no pass behind


def test_a_kernel_must_round_as_it_says():
    class Unrounded(Plain):
        def run(self, problem, x, bias, tensors, float_activations):
            return super().run(problem, x, bias, tensors, True)

    backend = Own(Unrounded("silent"), Unrounded("honest", kind=Rounding.NONE))
    assert build(backend, random_weight(linear_scheme("W4A4_DYNAMIC"), 40, 64)).kernel.name == "honest"


@pytest.mark.parametrize("kind", [Rounding.EXACT, Rounding.VENDOR])
def test_a_right_kernel_passes_with_a_single_output(kind):
    def noisy(y, bias):  # as 16-bit sums are: by the size of a typical result, however small this one is
        return y + 0.003

    for seed in range(20):
        backend, weight = Own(Plain("a", noisy, kind=kind), driver=str(seed)), random_weight(W8A8, 1, 256, seed=seed)
        assert build(backend, weight, torch.bfloat16).kernel.name == "a"


def test_a_weight_of_zeros_proves_nothing():
    backend, weight = Own(Plain("bad", FAULTS["scaled"])), random_weight(W8A8, 100, 64)
    weight.codes.zero_()
    assert build(backend, weight).kernel.name == "bad" and build(backend).kernel.name == "reference"


def test_running_out_of_memory_is_not_the_kernel_s_fault():
    def exhaust(y, bias):
        raise torch.OutOfMemoryError

    with pytest.raises(torch.OutOfMemoryError):
        build(Own(Plain("a", exhaust)))


def test_passes_are_remembered_by_shape_and_driver():
    def checks(weight=None, **options):
        return build(Own(Plain("a"), **options), weight).kernel.calls

    assert checks() > 0 and checks() == 0
    assert checks(driver="2") > 0 and checks(random_weight(W8A8, 100, 128)) > 0


def test_a_cache_that_cannot_be_written_only_means_checking_again(tmp_path):
    (tmp_path / "cache").write_text("a file in the folder's place")
    assert all(build(Own(Plain("a"))).kernel.calls for _ in range(2))


@pytest.mark.parametrize("value", ["a,b", "a b", " b, a ,unknown"])
def test_kernels_can_be_disabled_by_name(monkeypatch, value):
    monkeypatch.setenv("MIXEDQ_DISABLE_KERNELS", value)
    layer = build(Own(Plain("a", crash), Plain("b", crash), Plain("ab")))
    assert layer.kernel.name == "ab" and layer.choice.refusals == dict.fromkeys("ab", "named in MIXEDQ_DISABLE_KERNELS")


def test_transforms_that_a_kernel_does_not_fuse_run_around_it():
    weight = random_weight(W8A8.with_transform(smooth=True, kronecker=True, output_rotation=True), 32, 64, bias=True)
    layer, x = build(Own(Plain("a")), weight), random_inputs(3, 64, torch.float32)
    assert layer.kernel.name == "a" and relative_error(layer(x, weight.bias), weight.linear(x)) < 1e-6


def test_faulty_experts_are_caught_too():
    kernels = {"gate": Reference(), "up": Reference(), "down": Plain("down", lambda y, bias: y * 1.1)}
    layer, group = build_experts(Own(Plain("a"), moe=[ExpertLoop("bad", kernels)]))
    assert layer.kernel.name == "loop" and "off by" in layer.choice.refusals["bad"]
    x, routing = random_inputs(5, 32, torch.float32), random_routing(5, 3, 2)
    assert relative_error(layer(x, *routing), mix(x, *routing, lambda e, rows: group[e].forward(rows, Gating()))) < 1e-6


def test_torch_compile_traces_whole_graphs_for_any_number_of_tokens():
    backend, graphs = Own(Plain("a")), []
    linear, (experts, _) = build(backend, random_weight(W8A8, 32, 64)), build_experts(backend)

    def model(x, ids, weights):
        return experts(linear(x).relu(), ids, weights)

    compiled = torch.compile(
        model, fullgraph=True, dynamic=True, backend=lambda graph, _: graphs.append(graph) or graph
    )
    for tokens in (5, 7, 40):
        inputs = random_inputs(tokens, 64, torch.float32), *random_routing(tokens, 3, 2)
        assert torch.equal(compiled(*inputs), model(*inputs))
    assert len(graphs) == 1 and "mixedq.linear" in graphs[0].code and "mixedq.experts" in graphs[0].code


def test_the_operator_agrees_with_its_shape_only_twin():
    layer = build(Own(Plain("a")))
    arguments = (
        random_inputs(6, 64, torch.float32).view(2, 3, 64),
        None,
        list(layer.tensors.values()),
        layer.key,
        100,
        False,
    )
    torch.library.opcheck(torch.ops.mixedq.linear, arguments, test_utils=("test_schema", "test_faketensor"))


def test_inputs_are_checked():
    layer = build(Own(Plain("a")))
    assert layer(torch.zeros(0, 64)).shape == (0, 100)
    for x in (torch.zeros(2, 63), torch.zeros(2, 64, dtype=torch.int32), torch.zeros(2, 64, device="meta")):
        with pytest.raises(ValueError, match=r"takes floats \[\.\.\., 64\] on cpu"):
            layer(x)


def test_a_reload_keeps_the_addresses_that_graphs_hold():
    backend, second = Own(Plain("a")), random_weight(W8A8, 100, 64, seed=1)
    layer, x = build(backend), random_inputs(2, 64, torch.float32)
    before = [tensor.data_ptr() for tensor in layer.tensors.values()]
    backend.process(layer, second)
    assert before == [tensor.data_ptr() for tensor in layer.tensors.values()] and torch.equal(
        layer(x), second.linear(x)
    )


@pytest.mark.parametrize("target", ["tpu", "cuda:sm12", "ascend:z9"])
def test_unknown_targets_are_named(target):
    with pytest.raises(MixedQError, match=target):
        backend_for_target(target)


def test_a_missing_device_is_named():
    with pytest.raises(MixedQError, match="'cuda:99' cannot be used"):
        backend_for("cuda:99")


@pytest.mark.parametrize("name", registry())
def test_random_layers_keep_the_size_of_their_input(name):
    weight, x = random_weight(linear_scheme(name), 64, 200), random_inputs(16, 200, torch.float32)
    assert 0.5 < weight.linear(x).std() < 2 and relative_error(weight.linear(x), weight.linear(x, True)) < 0.2
