"""A plug-in algorithm either takes effect or is rejected. It never silently runs as FedAvg."""

import importlib
import re
import textwrap

import pytest
import torch
from safetensors.torch import load_file

from fedseg import FedsegError
from fedseg.algorithms import Batch, LocalRound, ServerState, Update
from fedseg.algorithms.fedprox import FedProx
from fedseg.algorithms.plugin_validation import HOOKS
from fedseg.config import load_experiment
from fedseg.federation.store import MemoryTensorStore
from fedseg.support import plugins
from fedseg.support.tables import read_table
from tests.helpers import ROOT, TINY, has_same_weights

HEADER = "import random, numpy, pydantic, torch\nfrom fedseg.algorithms import Algorithm\n\nclass Mine(Algorithm):\n"
ONE_ROUND = "training.rounds=1"


@pytest.fixture
def write_plugin(tmp_path):
    def write_plugin(body, suffix=""):
        (tmp_path / "mine.py").write_text(HEADER + textwrap.indent(textwrap.dedent(body), "    ") + "\n" + suffix)
        return f"algorithm.name={tmp_path / 'mine.py'}:Mine"

    return write_plugin


@pytest.mark.parametrize(
    ("body", "expected_message"),
    [
        ("def weight(self, updates): ...", "Did you mean `weights`"),
        ("def weight(self, updates): return self.layer.weight", "Did you mean `weights`"),
        ("personal: bool = True", "the name of a hook"),
        ("def _step(self, delta, state): ...", "Did you mean `step`"),
        ("def aggregate_fit(self, results): ...", "aggregate_fit is not a hook"),
        ("@staticmethod\ndef adjust_gradient(local): ...", "Did you mean `adjust_gradients`"),
    ],
)
@pytest.mark.filterwarnings("ignore:Field name")
def test_uncalled_method_is_rejected(write_plugin, body, expected_message):
    with pytest.raises(FedsegError, match=expected_message):
        load_experiment(TINY, [write_plugin(body)])


def test_helper_method_is_accepted_but_a_hook_outside_the_class_is_rejected(write_plugin):
    load_experiment(
        TINY, [write_plugin("def half(self): return 0.5\ndef weights(self, us): return [self.half() for _ in us]")]
    )
    with pytest.raises(FedsegError, match="`step` is defined outside"):
        load_experiment(TINY, [write_plugin("pass", suffix="def step(self, delta, state): ...")])


@pytest.mark.parametrize(
    ("body", "expected_message"),
    [
        ("def finish(self, local): return {'delta': local.parameters}", "use `outgoing`"),
        ("def adjust_gradients(self, local): return local.gradients()", "in place"),
        ("def step(self, delta, state): pass", "`step` must return"),
        ("def batch(self, batch, local): batch.scans.zero_()", "`batch` must return"),
        ("def train(self, local): pass", "take_steps"),
        ("def private(self, network): return {'heads'}", "`private` returned 'heads'"),
        ("def broadcast(self, state): return {'sizes': [1, 2]}", "contains a list"),
    ],
)
def test_hook_with_an_invalid_result_stops_the_run(write_plugin, train, body, expected_message):
    with pytest.raises(FedsegError, match=expected_message):
        train("run", write_plugin(body), ONE_ROUND)


@pytest.mark.parametrize(
    "body",
    [
        "def batch(self, batch, local): return batch._replace(scans=batch.scans + local.rng.normal())",
        "def loss(self, batch, local): return local.forward(batch.scans).features.square().mean()",
        "def train(self, local): local.take_steps(); local.take_steps('again')",
        "def outgoing(self, delta, local): return {name: tensor.neg_() for name, tensor in delta.items()}",
    ],
)
def test_hook_changes_the_weights(write_plugin, train, finished_run, body):
    assert not has_same_weights(train("run", write_plugin(body)).model(), finished_run.model())


def test_numbers_in_state_and_broadcast_persist_and_are_logged(write_plugin, train):
    body = """
    def broadcast(self, state):
        state.memory["count"] = state.memory.get("count", 0) + 1
        return {"count": state.memory["count"], "more": {"rate": 0.1}}

    def finish(self, local):
        local.memory["sum"] = local.memory.get("sum", 0) + local.received["count"]
        local.log("sum", local.memory["sum"] + local.received["more"]["rate"])
        return {}

    def step(self, delta, state):
        state.log("count", state.memory["count"])
        return delta
    """
    logged = [record.scalars for record in train("run", write_plugin(body)).read_rounds()]
    assert logged == [pytest.approx({"sum": 1.1, "count": 1}), pytest.approx({"sum": 3.1, "count": 2})]


def test_server_randomness_is_reproducible_and_preserves_the_global_generator(write_plugin, train):
    noisy = write_plugin("""
    def step(self, delta, state):
        scale = 1e-3 * (random.random() + numpy.random.rand() + state.rng.random())
        return {name: change + scale * torch.randn_like(change) for name, change in delta.items()}
    """)
    first = train("first", noisy, ONE_ROUND)
    torch.rand(3)
    before = torch.get_rng_state()
    assert has_same_weights(first.model(), train("second", noisy, ONE_ROUND).model())
    assert torch.equal(torch.get_rng_state(), before)


def test_private_tensors_are_not_sent_and_the_personalized_model_is_saved_and_scored(write_plugin, train, monkeypatch):
    sent, put = [], MemoryTensorStore.put

    def put_and_record(store, name, tensors):
        sent.extend([tensors["delta/heads.0.weight"].any()] if name.startswith("update-") else [])
        put(store, name, tensors)

    monkeypatch.setattr(MemoryTensorStore, "put", put_and_record)
    run = train("run", write_plugin("def private(self, network): return {'heads.0.weight'}"))
    assert sent == [False] * 6
    global_weights, personal = load_file(run.model()), load_file(run.get_personal_model_path("13"))
    assert [name for name in global_weights if not torch.equal(global_weights[name], personal[name])] == [
        "heads.0.weight"
    ]
    scored = {(row["model"], row["client"]) for row in read_table(run.cases) if row["split"] == "validation"}
    assert scored == {("federated", "13"), ("federated", "14"), ("personal-13", "13"), ("personal-14", "14")}


def test_documented_example_runs_and_every_hook_and_field_is_documented(train, tmp_path):
    page = (ROOT / "docs" / "custom-algorithms.md").read_text()
    (tmp_path / "distilled.py").write_text(page.split("```python\n")[1].split("```")[0])
    run = train("run", f"algorithm.name={tmp_path / 'distilled.py'}:Distilled", ONE_ROUND)
    assert run.read_rounds()[0].scalars["disagreement"] > 0
    members = {name for cls in (LocalRound, Update, ServerState) for name in (*vars(cls), *cls.__annotations__)}
    names = {name for name in (*HOOKS, *Batch._fields, *members) if not name.startswith("_")} - {"logged_scalars"}
    assert [name for name in names if not re.search(f"`{name}[`(]", page)] == []


def test_algorithm_instance_can_be_passed_from_python(write_plugin, tmp_path, monkeypatch):
    assert load_experiment(TINY, {"algorithm": FedProx(mu=0.5)}).algorithm == FedProx(mu=0.5)
    write_plugin("factor: float = 1.0\ndef step(self, delta, state): return {}")
    monkeypatch.syspath_prepend(tmp_path)
    loaded = load_experiment(TINY, {"algorithm": importlib.import_module("mine").Mine(factor=2)}).algorithm
    assert (type(loaded).__name__, loaded.factor, loaded.step({"w": 1}, None)) == ("Mine", 2, {})

    class Local(FedProx): ...

    with pytest.raises(FedsegError, match="a separate file"):
        load_experiment(TINY, {"algorithm": Local()})


def test_edited_plugin_cannot_resume_and_has_another_code_digest(write_plugin, train, tmp_path):
    (tmp_path / "factor.py").write_text("FACTOR = 1.0")
    body = "def step(self, delta, state): return {name: FACTOR * change for name, change in delta.items()}"
    setting = write_plugin(body, suffix="from factor import FACTOR")
    first = train("first", setting, ONE_ROUND)
    (tmp_path / "factor.py").write_text("FACTOR = 0.25")
    with pytest.raises(FedsegError, match="has been edited since"):
        train("first", setting, ONE_ROUND)
    second = train("second", setting, ONE_ROUND)
    assert not has_same_weights(first.model(), second.model())
    assert first.read_record().code != second.read_record().code
    assert (first.code_directory / "algorithm" / "factor.py").read_text() == "FACTOR = 1.0"


@pytest.mark.parametrize(
    ("body", "suffix"),
    [
        ("def half(self): ...\n@torch.no_grad()\ndef step(self, delta, state): self.half()", ""),
        ("def half(self): ...", "class Helper:\n    def use(self, algorithm): algorithm.half()"),
        ("@property\ndef label(self): ...", ""),
        ("@pydantic.field_serializer('name')\ndef shown(self, name): return name", ""),
    ],
)
def test_indirectly_used_method_is_not_reported_as_a_misspelled_hook(write_plugin, body, suffix):
    assert type(load_experiment(TINY, [write_plugin(body, suffix)]).algorithm).__name__ == "Mine"


def test_weights_hook_that_catches_exceptions_still_receives_losses_and_tensors(write_plugin, train):
    body = """
    def finish(self, local):
        return {"seen": 7}

    def weights(self, updates):
        try:
            return [numpy.mean(update.losses) * (update.read()["seen"] - 7) for update in updates]
        except Exception:
            return super().weights(updates)

    def step(self, delta, state):
        state.log("moved", any(change.any() for change in delta.values()))
        state.log("cosine", float("nan"))
        return delta
    """
    assert [record.scalars for record in train("run", write_plugin(body), ONE_ROUND).read_rounds()] == [{"moved": 0}]


def test_plugin_source_files_exclude_fedseg(write_plugin, tmp_path):
    (tmp_path / "fedseg").symlink_to(ROOT / "fedseg")
    reference = write_plugin("pass").partition("=")[2]
    assert plugins.list_source_files(reference) == [tmp_path / "mine.py"]


def test_plugin_source_files_include_imports_from_its_package(tmp_path):
    package = tmp_path / "own_lab"
    (package / "rules").mkdir(parents=True)
    sources = {
        "rules/mine.py": "from ..near import A\nfrom own_lab.far import B\nSUM = A + B",
        "near.py": "A = 1",
        "far.py": "B = 2",
    }
    for name, source in (sources | {"__init__.py": "", "rules/__init__.py": ""}).items():
        (package / name).write_text(source)
    reference = plugins.resolve_plugin_path("own_lab.rules.mine:SUM", tmp_path)
    assert plugins.load_plugin(reference) == 3
    assert plugins.list_source_files(reference) == [package / name for name in sources]


def test_editing_a_plugin_does_not_affect_the_loaded_module(tmp_path):
    (tmp_path / "net.py").write_text("WIDTH = 1")
    reference = plugins.resolve_plugin_path("net:WIDTH", tmp_path)
    assert plugins.load_plugin(reference) == 1
    (tmp_path / "net.py").write_text("WIDTH = 2")
    assert plugins.load_plugin(reference) == 1
    assert plugins.load_plugin(plugins.resolve_plugin_path(reference, tmp_path)) == 2


def test_layer_frozen_by_one_client_is_trainable_for_the_next(write_plugin, train):
    body = """
    def train(self, local):
        local.log("frozen", sum(not tensor.requires_grad for tensor in local.parameters.values()))
        local.parameters["heads.0.weight"].requires_grad_(False)
        local.take_steps()
    """
    assert train("run", write_plugin(body), ONE_ROUND).read_rounds()[0].scalars == {"frozen": 0}
