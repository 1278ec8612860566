""".pt2 files as models. The unsafe files here would create an empty marker file if their code ran."""

import json
import pickle
from io import BytesIO
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZipFile

import pytest
import torch
from helpers import Linear, Wrapped, make_cnn
from torch import nn

import askvit
from askvit import InputError
from askvit.classifiers.wrapping import wrap_classifier

MARKER = Path("marker")
MARKER_CODE = "__import__('pathlib').Path('marker').touch()"
PROGRAM = "models/model.json"
WEIGHTS_CONFIG = "data/weights/model_weights_config.json"


class MarkerPickle:
    def __reduce__(self):
        return Path.touch, (MARKER,)


class ManyOperators(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(12, 2)
        self.register_buffer("offset", torch.rand(12), persistent=False)

    def forward(self, x):
        with torch.no_grad():
            positions = torch.arange(12, device=x.device) * torch.tensor(0.1)
        tokens = (x + positions + self.offset).view(x.shape[0], -1, 12).transpose(0, 1)
        first, second = self.attention(tokens, tokens, tokens)[0].chunk(2)
        logits = (first - second).max(0).values[:, [0, 2, 3]].clamp(-torch.inf, 5)
        return {"features": first.mean(0), "logits": logits}


def save_program(module, example, path="model.pt2", is_dynamic=False):
    dynamic_shapes = ({0: torch.export.Dim.DYNAMIC},) if is_dynamic else None
    torch.export.save(torch.export.export(module, (example.clone(),), dynamic_shapes=dynamic_shapes), path)
    return path


def write_archive(members):
    with ZipFile("model.pt2", "w", ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(f"model/{name}", json.dumps(content) if isinstance(content, dict) else content)
    return "model.pt2"


@pytest.fixture(scope="module")
def model():
    return Linear(classes=3, count=40)


@pytest.fixture(scope="module")
def linear_file(model, tmp_path_factory):
    return save_program(model, model.images[:2], tmp_path_factory.mktemp("pt2") / "model.pt2", is_dynamic=True)


@pytest.fixture
def members(linear_file):
    """The members of `linear_file` by name, with JSON parsed."""
    with ZipFile(linear_file) as archive:
        contents = {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}
    return {name: json.loads(content) if name.endswith(".json") else content for name, content in contents.items()}


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_verdict_equals_the_closed_form(model, linear_file, norm):
    eps = model.get_median_eps(norm)

    result = askvit.evaluate(linear_file, model.data, eps=eps, norm=norm)

    assert result.robust.tolist() == (model.compute_distances(norm) > eps).tolist()
    assert result.reliable


def test_module_of_an_exported_program_is_evaluated(model, linear_file):
    eps = model.get_median_eps("linf")

    result = askvit.evaluate(torch.export.load(linear_file).module(), model.data, eps=eps)

    assert result.robust.tolist() == (model.compute_distances("linf") > eps).tolist()


def test_exported_program_with_a_fixed_batch_size_takes_any_batch(model):
    program = torch.export.export(model, (model.images[:3].clone(),))

    torch.testing.assert_close(askvit.load(program)(model.images), model(model.images))


@pytest.mark.parametrize(("batch_size", "is_dynamic"), [(3, False), (2, True)])
def test_file_gives_the_logits_of_its_module_at_any_batch_size(batch_size, is_dynamic):
    module = ManyOperators().eval()
    images = torch.rand(7, 3, 12, 12)

    loaded_model = askvit.load(save_program(module, images[:batch_size], is_dynamic=is_dynamic))

    torch.testing.assert_close(loaded_model(images), module(images)["logits"])


def test_search_copy_has_batch_norm_fused():
    cnn, (images, _) = make_cnn()

    with wrap_classifier(askvit.load(save_program(cnn, images[:1])), images) as classifier:
        search_module = classifier.optimize_for_attack(images[:4], bf16=False).module

    assert not any(isinstance(layer, nn.BatchNorm2d) for layer in search_module.modules())


def test_single_sigmoid_output_is_read_as_its_logit():
    model = Linear(classes=1)

    loaded_model = askvit.load(save_program(Wrapped(model, after=lambda z: z.sigmoid()[:, 0]), model.images[:2]))

    torch.testing.assert_close(loaded_model(model.images)[:, 1:], model(model.images))


def test_export_in_training_mode_is_rejected():
    module = nn.Sequential(nn.BatchNorm2d(3), nn.Flatten())

    with pytest.raises(InputError, match="training mode"):
        askvit.load(save_program(module, torch.rand(2, 3, 4, 4)))


def add_pickled_sample_inputs(members):
    buffer = BytesIO()
    torch.save((MarkerPickle(),), buffer)
    members["data/sample_inputs/model.pt"] = buffer.getvalue()


def add_guard_code(members):
    members[PROGRAM]["guards_code"] = [f"{MARKER_CODE} is None"]


def add_shape_expression(members):
    image_meta = members[PROGRAM]["graph_module"]["graph"]["tensor_values"]["x"]
    image_meta["sizes"][0]["as_expr"]["expr_str"] = MARKER_CODE


def add_code_in_names(members):
    members[PROGRAM] = json.dumps(members[PROGRAM]).replace('"x"', f'"x={MARKER_CODE}"')


def add_native_library(members):
    members["data/aotinductor/model/model.so"] = b"not a library"


@pytest.mark.parametrize(
    "add_code", [add_pickled_sample_inputs, add_guard_code, add_shape_expression, add_code_in_names, add_native_library]
)
def test_code_that_the_graph_does_not_need_is_ignored(model, members, add_code):
    add_code(members)

    logits = askvit.load(write_archive(members))(model.images)

    torch.testing.assert_close(logits, model(model.images))
    assert not MARKER.exists()


@pytest.mark.parametrize("directory", ["weights", "constants"])
def test_pickled_payload_is_rejected(members, directory):
    payload = {"path_name": "opaque_obj_0", "is_param": False, "use_pickle": True, "tensor_meta": None}
    members[f"data/{directory}/model_{directory}_config.json"]["config"]["payload"] = payload
    members[f"data/{directory}/opaque_obj_0"] = pickle.dumps(MarkerPickle())

    with pytest.raises(InputError, match="pickled"):
        askvit.load(write_archive(members))

    assert not MARKER.exists()


@pytest.mark.parametrize(
    "target",
    [
        "torch.save",
        "torch.os.mkdir",
        "_operator.call",
        "torch.ops.aten.save.default",
        "torch.ops.aten.from_file.default",
        "torch.ops.aten._print.default",
        "torch.ops.aten.set_.source_Tensor",
        "torch.ops.aten.add.__class__",
        "torch.ops.higher_order.print",
    ],
)
def test_call_outside_the_allow_list_is_rejected(members, target):
    node = {"target": target, "inputs": [{"name": "", "arg": {"as_string": str(MARKER)}}], "outputs": []}
    members[PROGRAM]["graph_module"]["graph"]["nodes"].insert(0, node)

    with pytest.raises(InputError, match="known to be safe"):
        askvit.load(write_archive(members))


def test_threat_model_that_names_a_python_file_is_not_run(model, members):
    Path("marker.py").write_text(MARKER_CODE)
    askvit_record = {"fit": {"shape": [3, 6, 6]}, "class_names": None, "normalized": False, "sigma": None}
    threat = {"norm": "transform", "eps": 1, "plugin": "marker.py:function"}
    empty_index = "AgAAAAAAAAB7fQ=="  # a safetensors file without tensors
    members["extra/askvit.json"] = askvit_record | {"threat": threat, "warnings": [], "seen": empty_index}

    with pytest.raises(InputError, match="Pass the function"):
        askvit.evaluate(write_archive(members), model.data)

    assert not MARKER.exists()


def test_export_of_version_0_4_2_opens_with_a_warning(members):
    preprocessing = {"shape": [3, 6, 6], "crop_share": 1.0, "interpolation": "bicubic", "processor": None}
    members["extra/askvit.json"] = {"askvit_version": "0.4.2", "fit": preprocessing, "class_names": ["a", "b", "c"]}

    metadata = askvit.load(write_archive(members)).metadata

    assert metadata.class_names == ("a", "b", "c")
    assert "no index of the training images" in metadata.warnings[0]


def test_highly_compressed_member_is_rejected(members):
    members["data/weights/weight_0"] = bytes(2**25)

    with pytest.raises(InputError, match="may expand"):
        askvit.load(write_archive(members))


def test_tensor_that_exceeds_its_storage_is_rejected(members):
    members[WEIGHTS_CONFIG]["config"]["weight"]["tensor_meta"]["storage_offset"] = {"as_int": 1000}

    with pytest.raises(InputError, match="out of bounds"):
        askvit.load(write_archive(members))
