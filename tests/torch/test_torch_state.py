"""State dicts, copies and pickles of converted modules."""

import copy
import io
import threading

import numpy as np
import pytest
import torch
import torchrec
from helpers import W
from torch import nn
from torch_models import (
    IDS,
    OFFSETS,
    Model,
    assert_same,
    bag_collection,
    fbgemm_module,
    loss_of,
    make_features,
    opened,
    saved,
    shared_model,
    tied_model,
)

import pyembed as pe
from pyembed.torch import Embedding, convert

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("format", [None, "int4"])
def test_state_dicts_round_trip(format):
    source, target, stored = convert(Model(), format), convert(Model(), format), io.BytesIO()
    torch.save(source.state_dict(), stored)
    stored.seek(0)
    target.load_state_dict(torch.load(stored))
    assert torch.equal(target(IDS, OFFSETS), source(IDS, OFFSETS))
    assert torch.equal(copy.deepcopy(target)(IDS, OFFSETS), source(IDS, OFFSETS))


def test_a_state_dict_of_another_format_is_refused():
    with pytest.raises(RuntimeError, match="row_format"):
        Embedding(pe.quantize(W, "fp16")).load_state_dict(
            Embedding(pe.quantize(W, "bf16")).state_dict()
        )


def test_loading_a_state_dict_spares_a_mapped_file(tmp_path):
    pe.save(tmp_path / "t", {"w": pe.quantize(W, "int8")})
    table = pe.load(tmp_path / "t", mmap=True)["w"]
    module = Embedding(table)
    module.load_state_dict(Embedding(pe.quantize(-W, "int8")).state_dict())
    assert (module(torch.tensor(1))[0], table.dequantize()[1, 0]) == (-10, 10)


def test_torch_may_write_to_a_table_over_a_read_only_file(tmp_path):
    pe.save(tmp_path / "t", {"w": pe.quantize(W, "int8")})
    np.save(tmp_path / "w.npy", W)
    mapped = np.load(tmp_path / "w.npy", mmap_mode="r")
    for table in pe.load(tmp_path / "t", mmap=True)["w"], mapped:
        module = Embedding(table)
        next(iter(module.state_dict().values())).zero_()
        assert not module(torch.tensor(1)).any()
    assert (pe.load(tmp_path / "t")["w"].dequantize()[1, 0], mapped[1, 0]) == (10, 10)


def test_loading_spares_the_callers_array_and_tensor():
    for weight in W.copy(), torch.tensor(W):
        module = Embedding(weight)
        module.load_state_dict({"weight": torch.zeros(4, 8)})
        assert (module(torch.tensor(1))[0], weight[1, 0]) == (0, 10)


@pytest.mark.parametrize("keys", [["0.weight", "1.weight"], ["0.weight"], ["1.weight"]])
def test_a_tie_survives_loading(keys):
    source, model = tied_model(), convert(tied_model())
    model(IDS)
    model.load_state_dict({key: source.state_dict()[key] for key in keys}, strict=False)
    assert model[0].weight is model[1].weight
    assert_same(model(IDS), source(IDS))


@pytest.mark.parametrize("same_parameter", [True, False])
@pytest.mark.parametrize("assign", [False, True])
def test_shared_rows_stay_one_copy(same_parameter, assign):
    source, model = (convert(shared_model(same_parameter), "int8") for _ in range(2))
    model[1](IDS[None])
    state = {key: value for key, value in source.state_dict().items() if key.startswith("0.")}
    model.load_state_dict(state, strict=False, assign=assign)
    assert_same(model[1](IDS[None]), source[1](IDS[None]))
    for each in copy.deepcopy(model), opened(saved(model)), model.half().share_memory():
        each.load_state_dict(copy.deepcopy(source.state_dict()), assign=assign)
        assert each[0].packed.data_ptr() == each[1].packed.data_ptr()


@pytest.mark.parametrize("format", [None, "int8"])
def test_a_model_on_meta_gives_shapes_and_can_be_filled(format):
    source = convert(Model(), format)
    model = copy.deepcopy(source).to("meta")
    assert model(IDS.to("meta"), OFFSETS.to("meta")).shape == (3, 16)
    model.to_empty(device="cpu").load_state_dict(source.state_dict())
    assert_same(model(IDS, OFFSETS), source(IDS, OFFSETS))
    model.to("meta").load_state_dict(source.state_dict(), assign=True)
    assert_same(model(IDS, OFFSETS), source(IDS, OFFSETS))


def test_loading_in_and_out_of_inference_mode():
    source = convert(shared_model(), "int4")
    with torch.inference_mode():
        made_inside = convert(shared_model(), "int4")
    made_outside = convert(shared_model(), "int4")
    with torch.inference_mode():
        made_outside.load_state_dict(source.state_dict())
    made_inside.load_state_dict(source.state_dict())
    for model in made_inside, made_outside:
        assert_same(model[0](IDS), source[0](IDS))
        assert model[0].packed is model[1].packed


@pytest.mark.parametrize("format", [None, "int8"])
def test_readers_see_old_or_new_rows_during_a_load(format):
    """A Parameter is loaded in place, as in torch, so it gets the same state every time."""
    modules = [convert(nn.Embedding(20_000, 64), format) for _ in range(2 if format else 1)]
    states, ids = [copy.deepcopy(m.state_dict()) for m in modules], torch.arange(0, 20_000, 7)
    expected, module = [each(ids) for each in modules], modules[0]
    loader = threading.Thread(target=lambda: [module.load_state_dict(s) for s in states * 60])
    loader.start()
    seen = []
    while loader.is_alive() or not seen:
        rows = module(ids)
        seen.append(any(torch.equal(rows, each) for each in expected))
    assert all(seen)


FAULTS = {
    "meta": lambda state: state | {"packed": state["packed"].to("meta")},
    "format on meta": lambda state: state | {"row_format": state["row_format"].to("meta")},
    "only another format": lambda _: {"row_format": Embedding(pe.quantize(W, "int4")).row_format},
    "no format": lambda state: {"packed": state["packed"]},
    "fewer rows": lambda state: state | {"packed": state["packed"][:2]},
    "floats": lambda state: state | {"packed": state["packed"].float()},
    "sparse": lambda state: state | {"packed": state["packed"].to_sparse()},
    "no tensor": lambda state: state | {"packed": state["packed"].numpy()},
    "format is a list": lambda state: state | {"row_format": state["row_format"].tolist()},
}


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_failed_load_changes_nothing(fault, assign):
    module = Embedding(pe.quantize(W, "int8"))
    before = copy.deepcopy(module.state_dict())
    state = FAULTS[fault](dict(Embedding(pe.quantize(-W, "int8")).state_dict()))
    with pytest.raises(RuntimeError, match="loading state_dict"):
        module.load_state_dict(state, strict=False, assign=assign)
    torch.testing.assert_close(module.state_dict(), before)
    assert module(torch.tensor(1))[0] == 10


@pytest.mark.parametrize("format", [None, "int8"])
def test_a_collection_loads_all_of_its_tables_or_none(format):
    source, module = (convert(bag_collection(), format) for _ in range(2))
    features = make_features()
    before, state = module(features), source.state_dict()
    last = f"embedding_bags.t2.{'packed' if format else 'weight'}"
    with pytest.raises(RuntimeError, match=f"cannot load {last}: .* meta"):
        module.load_state_dict(state | {last: state[last].to("meta")})
    assert_same(module(features), before)
    module.load_state_dict(state)
    assert_same(module(features), source(features))


@pytest.mark.parametrize(
    "trace",
    [lambda m: m, torch.fx.symbolic_trace, torch.compile(backend="aot_eager", fullgraph=True)],
    ids=["eager", "fx", "compile"],
)
def test_a_module_follows_a_live_table(trace):
    live = pe.LiveTable(pe.quantize(W, "int8"))
    module = Embedding(live)
    traced = trace(module.share_memory())
    assert traced(torch.tensor([1, 2]))[:, 0].tolist() == [10, 100]
    live.append(np.full((100_000, 8), 7.0))
    live.update(1, np.full(8, 5.0))
    ids = torch.tensor([1, 100_003])
    assert traced(ids)[:, 0].tolist() == [5, 7]
    assert module.table is live and module.num_embeddings == 100_004

    copied, state = opened(saved(module)), module.state_dict()
    live.update(1, np.full(8, 6.0))
    assert (copied(ids)[:, 0].tolist(), copied.num_embeddings) == ([5, 7], 100_004)
    module.load_state_dict(state)
    assert (traced(ids)[0, 0], live.dequantize()[1, 0]) == (5, 5)
    live.update(1, np.full(8, 4.0))
    assert traced(ids)[0, 0] == 4


def test_a_live_table_grows_in_a_load_but_cannot_shrink():
    small, large = (Embedding(pe.LiveTable(rows)) for rows in (-W[:2], W))
    with pytest.raises(RuntimeError, match="cannot shrink"):
        large.load_state_dict(small.state_dict())
    small.load_state_dict(large.state_dict())
    assert np.array_equal(small.table.dequantize(), W)


@pytest.mark.parametrize(
    "build", [lambda: convert(Model(), "int8"), lambda: convert(fbgemm_module("sum", "array"))]
)
def test_torch_does_not_take_packed_rows_for_numbers(build):
    model = build()
    before, expected = copy.deepcopy(model.state_dict()), model(IDS, OFFSETS)
    assert all(each.is_floating_point() and each.numel() == 1 for each in model.buffers())
    averaged = torch.optim.swa_utils.AveragedModel(model, use_buffers=True)
    for _ in range(3):
        averaged.update_parameters(model)
    torch.testing.assert_close(averaged.module.state_dict(), before)
    assert_same(
        model.type(torch.float16)(IDS, OFFSETS).float(), expected.float(), atol=0.02, rtol=0
    )


@pytest.mark.parametrize("trace", [lambda module: module, torchrec.fx.symbolic_trace])
@pytest.mark.parametrize("format", [None, "int8"])
def test_a_load_may_swap_tensors(trace, format):
    for build, inputs in (Model, (IDS, OFFSETS)), (bag_collection, (make_features(),)):
        model, source = convert(build(), format), convert(build(), format)
        loss = loss_of(trace(model)(*inputs))
        if loss.requires_grad:
            loss.backward()
        del loss
        torch.__future__.set_swap_module_params_on_conversion(True)
        try:
            model.load_state_dict(source.state_dict())
        finally:
            torch.__future__.set_swap_module_params_on_conversion(False)
        assert_same(model(*inputs), source(*inputs))


def test_a_module_follows_a_slice_of_a_live_table():
    live = pe.LiveTable(W)
    module, ids = Embedding(live[1:3]), torch.tensor([1])
    live.update(2, np.full(8, 5.0))
    copied, state = opened(saved(module)), module.state_dict()
    live.update(2, np.full(8, 6.0))
    assert (module(ids)[0, 0], copied(ids)[0, 0], list(module.parameters())) == (6, 5, [])
    with pytest.raises(RuntimeError, match="slice of a LiveTable"):
        module.load_state_dict(state)
