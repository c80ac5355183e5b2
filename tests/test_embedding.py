"""The exchange inside other people's models, and all that they do to them between exchanges."""

import io
import re

import oracle
import pytest
import safetensors.torch
import torch
from cases import DEVICES, flattened, needs_gpu, small_models
from torch import nn
from torch.nn.utils import parametrize, prune

import dcl_fast as dcl

devices = pytest.mark.parametrize("device", DEVICES)
backends = pytest.mark.parametrize("backend", ["native", "torch"])


def assert_next_exchange_is_right(communicator, models):
    before, sizes = flattened(models)
    communicator.exchange()
    oracle.assert_exchanged(before, flattened(models)[0], sizes, communicator.beta)


def test_parameters_keep_their_own_storage():
    models = small_models(2)
    places = [(p, p.data_ptr()) for model in models for p in model.parameters()]
    dcl.Communicator(models).exchange()
    assert all(p.data_ptr() == at and p.untyped_storage().nbytes() == p.nbytes for p, at in places)
    state = models[0].state_dict()
    assert safetensors.torch.load(safetensors.torch.save(state)).keys() == state.keys()


def reloaded(model):
    torch.save(model.state_dict(), file := io.BytesIO())
    model.load_state_dict(torch.load(io.BytesIO(file.getvalue())), assign=True)


CHANGES = {
    "double": lambda m: m.double(),
    "bfloat16": lambda m: m.bfloat16(),
    "channels last": lambda m: m.to(memory_format=torch.channels_last),
    "load with assign": reloaded,
    "new data": lambda m: setattr(m[4].weight, "data", torch.randn_like(m[4].weight)),
    "shrunk in place": lambda m: setattr(m[4].weight, "data", m[4].weight.data[:2]),
    "new parameter": lambda m: setattr(m[4], "bias", nn.Parameter(torch.randn_like(m[4].bias))),
    "new head": lambda m: m.__setitem__(4, nn.Linear(16, 9).to(m[0].weight.device)),
    "added layer": lambda m: m.append(nn.Linear(5, 2).to(m[0].weight.device)),
    "deleted layer": lambda m: m.__delitem__(0),
    "removed bias": lambda m: setattr(m[4], "bias", None),
    "frozen": lambda m: m[0].requires_grad_(False),
    "pruned": lambda m: prune.l1_unstructured(m[4], "weight", 0.5),
    "parametrised": lambda m: parametrize.register_parametrization(m[4], "weight", nn.Tanh()),
    "from a vector": lambda m: nn.utils.vector_to_parameters(
        torch.randn_like(nn.utils.parameters_to_vector(m.parameters())), m.parameters()
    ),
    "swapped": lambda m: torch.utils.swap_tensors(
        m[4].bias, nn.Parameter(torch.randn_like(m[4].bias))
    ),
}


@devices
@backends
@pytest.mark.parametrize("change", CHANGES)
def test_the_next_exchange_acts_on_the_live_parameters(device, backend, change):
    models = small_models(3, device)
    communicator = dcl.Communicator(models, backend=backend)
    communicator.exchange()
    old = [p.detach() for model in models for p in model.parameters()]
    for model in models:
        CHANGES[change](model)
    live = {p.data_ptr() for model in models for p in model.parameters() if p.requires_grad}
    stale = [(tensor, tensor.clone()) for tensor in old if tensor.data_ptr() not in live]
    assert_next_exchange_is_right(communicator, models)
    assert all(torch.equal(*pair) for pair in stale)


def test_a_member_replaced_in_its_list_or_transposed_in_place():
    models = [nn.Linear(4, 4) for _ in range(2)]
    communicator = dcl.Communicator(models)
    models[1] = nn.Linear(4, 4)
    assert_next_exchange_is_right(communicator, models)
    models[1].weight.data = models[1].weight.data.T  # same address and shape
    assert_next_exchange_is_right(communicator, models)


@devices
def test_moved_to_another_device_and_a_flattened_rnn(device):
    models = [nn.LSTM(3, 4) for _ in range(2)]
    communicator = dcl.Communicator(models)
    for model in models:
        model.to(device).flatten_parameters()
    assert_next_exchange_is_right(communicator, models)


@devices
@backends
def test_values_pair_by_index_not_by_address(device, backend):
    models = small_models(3, device)
    models[1].to(memory_format=torch.channels_last)
    models[2][4].weight = nn.Parameter(torch.randn(16, 5, device=device).T)
    wide = torch.randn(10, device=device)
    gaps = wide[1::2].clone()
    models[0][4].bias = nn.Parameter(wide[::2])
    before, sizes = flattened(models)
    found = dcl.consensus(models, backend=backend)
    oracle.assert_consensus(before, torch.cat([v.flatten() for v in found.values()]), sizes)
    assert_next_exchange_is_right(dcl.Communicator(models, backend=backend), models)
    assert torch.equal(wide[1::2], gaps)


def test_interleaved_slices_do_not_count_as_overlapping():
    wholes = torch.randn(2, 4, 6)
    before = wholes.clone()
    dcl.communicate([{"left": w[:, :3], "right": w[:, 3:]} for w in wholes], weighting="uniform")
    torch.testing.assert_close(wholes, before.lerp(before.mean(0), 0.1))


@pytest.mark.parametrize(
    "tie", [lambda w: w, lambda w: nn.Parameter(w.data), lambda w: nn.Parameter(w.data.T)]
)
def test_tied_weights_are_blended_once(tie):
    models = [
        nn.Sequential(nn.Linear(3, 3, bias=False), nn.Linear(3, 3, bias=False)) for _ in range(2)
    ]
    for model in models:
        model[1].weight = tie(model[0].weight)
    found = dcl.consensus(models)
    assert torch.equal(found["1.weight"], tie(nn.Parameter(found["0.weight"])))
    firsts = [model[0] for model in models]
    assert_next_exchange_is_right(dcl.Communicator(models), firsts)


def test_a_module_shared_by_all_is_skipped_and_other_aliasing_is_an_error():
    shared = nn.Linear(3, 3)
    models = [nn.Sequential(shared, nn.Linear(3, 2)) for _ in range(3)]
    before = shared.weight.clone()
    communicator = dcl.Communicator(models)
    assert_next_exchange_is_right(communicator, [model[1] for model in models])
    assert torch.equal(shared.weight, before)
    assert torch.equal(dcl.consensus(models)["0.weight"], before)

    models[2][0] = nn.Linear(3, 3)
    with pytest.raises(
        ValueError, match=r"layer '0\.\w+' of member 0 and layer '0\.\w+' of member 1 overlap"
    ):
        communicator.exchange()
    with pytest.raises(ValueError, match="members 0 and 1 are the same object"):
        dcl.communicate([shared, shared])
    with pytest.raises(ValueError, match="share every layer"):
        dcl.communicate([nn.Sequential(shared), nn.Sequential(shared)])


@pytest.mark.filterwarnings("ignore:.*quantize")
def test_frozen_parameters_buffers_and_integers_are_untouched():
    models = small_models(2)
    for model in models:
        model(torch.randn(2, 3, 4, 4))
        model[0].requires_grad_(False)
        model.codes = nn.Parameter(torch.randint(9, (4,), dtype=torch.int8), requires_grad=False)
        model.tiny = nn.Parameter(torch.randn(4).to(torch.float8_e4m3fn), requires_grad=False)
        model.phase = nn.Parameter(torch.randn(4, dtype=torch.complex64), requires_grad=False)
    fixed = [t for m in models for t in (*m.buffers(), *m.parameters()) if not t.requires_grad]
    before = [oracle.bits(tensor) for tensor in fixed]
    communicator = dcl.Communicator(models)
    assert_next_exchange_is_right(communicator, models)
    assert all(map(torch.equal, map(oracle.bits, fixed), before))

    for model in models:
        model[0].requires_grad_(True)
    assert_next_exchange_is_right(communicator, models)
    assert communicator.layer_names[0] == "0.weight"


def test_a_mapping_exchanges_its_floats_trainable_or_not():
    members = [
        {"w": torch.full((3,), value), "count": torch.tensor([int(value)])} for value in (1.0, 3.0)
    ]
    dcl.communicate(members, 1.0)
    assert [(m["w"].tolist(), m["count"].item()) for m in members] == [
        ([1.5] * 3, 1),
        ([1.5] * 3, 3),
    ]


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_wrapped_and_plain_members_match():
    models = small_models(4)
    wrapped = [
        torch.compile(models[0], backend="eager"),
        nn.DataParallel(models[1]).cpu(),
        models[2],
        torch.jit.script(models[3]),
    ]
    assert_next_exchange_is_right(dcl.Communicator(wrapped), models)


class Opaque(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise NotImplementedError


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (nn.UninitializedParameter, "is lazy"),
        (lambda: torch.ones(2, device="meta"), "is on the meta device"),
        (lambda: torch.ones(2).to_sparse(), "is not a dense tensor"),
        (lambda: torch.ones(2, dtype=torch.complex64), "is torch.complex64"),
        (lambda: torch.ones(2).to(torch.float8_e5m2), "is torch.float8_e5m2"),
        (lambda: torch.Tensor._make_wrapper_subclass(Opaque, (2,)), "is a Opaque"),
        (lambda: torch.ones(2, dtype=torch.complex64).conj().imag, "is a lazily negated view"),
    ],
)
def test_other_kinds_of_tensor_are_refused_by_name_before_any_write(make, message):
    members = [{"fine": torch.full((2,), value), "odd": make()} for value in (1.0, 3.0)]
    with pytest.raises(TypeError, match=f"layer 'odd' of member 0 {message}"):
        dcl.communicate(members)
    assert members[1]["fine"].tolist() == [3, 3]


@devices
@backends
def test_an_exchange_between_forward_and_backward_raises_autograds_error(device, backend):
    models = small_models(2, device)
    loss = models[1](torch.randn(2, 3, 4, 4, device=device)).sum()
    dcl.communicate(models, backend=backend)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@devices
def test_autocast_sees_the_new_weights(device):
    models, x = [nn.Linear(8, 8).to(device) for _ in range(2)], torch.randn(2, 8, device=device)
    with torch.autocast(device, torch.bfloat16):
        assert not torch.equal(models[0](x), models[1](x))
        dcl.communicate(models, 1.0)
        inside = models[0](x)
    with torch.autocast(device, torch.bfloat16):
        assert torch.equal(inside, models[0](x))


@pytest.mark.parametrize(
    "include",
    [
        "body",
        "body.*",
        ["body.weight", "*y.bias"],
        re.compile("^body"),
        lambda name: "head" not in name,
    ],
)
def test_members_with_different_heads_share_a_backbone(include):
    models = [nn.ModuleDict({"body": nn.Linear(3, 3), "head": nn.Linear(3, n)}) for n in (2, 5)]
    head = models[0].head.weight.clone()
    assert_next_exchange_is_right(
        dcl.Communicator(models, include=include), [m.body for m in models]
    )
    assert torch.equal(models[0].head.weight, head)


def test_a_pattern_that_matches_nothing_is_an_error():
    with pytest.raises(ValueError, match="include='backbone' matches no layer"):
        dcl.Communicator(small_models(2), include=["0", "backbone"])


@devices
@backends
def test_mixed_dtypes(device, backend):
    dtypes = (torch.bfloat16, torch.float32, torch.float64, torch.float16)
    models = [
        nn.Sequential(*(nn.Linear(5, 5).to(device, dtype) for dtype in dtypes)) for _ in range(3)
    ]
    before = [flattened([model[i] for model in models]) for i in range(4)]
    communicator = dcl.Communicator(models, backend=backend)
    communicator.exchange()
    for i, (flat, sizes) in enumerate(before):
        oracle.assert_exchanged(flat, flattened([model[i] for model in models])[0], sizes)
        oracle.assert_alpha(flat, communicator.alpha[2 * i : 2 * i + 2], sizes)
    assert communicator.state_dict()["exchanges"] == 1


@devices
def test_step_inside_a_compiled_function(device):
    def train(compiled):
        torch.manual_seed(0)
        models = [nn.Linear(4, 1).to(device) for _ in range(2)]
        communicator, x = dcl.Communicator(models, every=2), torch.randn(3, 4, device=device)

        def step():
            return communicator.step(), models[0](x).sum() + models[1](x).square().sum()

        step = torch.compile(step, backend="aot_eager") if compiled else step
        return [(due, value.item()) for due, value in (step() for _ in range(12))]

    with torch._dynamo.config.patch(recompile_limit=4, fail_on_recompile_limit_hit=True):
        assert train(compiled=True) == train(compiled=False)


@devices
def test_beside_a_grad_scaler_and_accumulation(device):
    def train(exchange_by_hand):
        torch.manual_seed(0)
        models = [nn.Linear(4, 1).to(device) for _ in range(2)]
        optimizers = [torch.optim.SGD(model.parameters(), 0.1) for model in models]
        scaler, communicator = torch.amp.GradScaler(device), dcl.Communicator(models, every=2)
        for update in range(1, 7):
            for model, optimizer in zip(models, optimizers, strict=True):
                for _ in range(3):
                    scaler.scale(
                        model(torch.randn(8, 4, device=device)).square().mean() / 3
                    ).backward()
                scaler.step(optimizer)
                optimizer.zero_grad()
            scaler.update()
            if not exchange_by_hand:
                communicator.step()
            elif update % 2 == 0:
                for model, row in zip(models, oracle.exchange(*flattened(models)), strict=True):
                    nn.utils.vector_to_parameters(row.float().to(device), model.parameters())
        return flattened(models)[0]

    torch.testing.assert_close(train(False), train(True))


@pytest.mark.gpu
@needs_gpu
def test_members_on_their_own_streams():
    """The ordering that docs/embedding.md gives."""
    models, streams = small_models(3, "cuda"), [torch.cuda.Stream() for _ in range(3)]
    communicator, main = dcl.Communicator(models, every=1), torch.cuda.current_stream()
    expected, sizes = flattened(models)
    for _ in range(3):
        for model, stream in zip(models, streams, strict=True):
            stream.wait_stream(main)
            with torch.cuda.stream(stream), torch.no_grad():
                torch.cuda._sleep(10_000_000)
                torch._foreach_add_(list(model.parameters()), 0.5)
        for stream in streams:
            main.wait_stream(stream)
        communicator.step()
        expected = oracle.exchange(expected + 0.5, sizes)
    torch.testing.assert_close(flattened(models)[0], expected.float())
