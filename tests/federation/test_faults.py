"""Client failures and run-directory errors, in one process. tests/runs covers killed processes."""

import errno
import shutil
import time

import pytest
import torch

import fedseg
from fedseg import FedsegError
from fedseg.federation.client import Client
from fedseg.federation.round import Round
from fedseg.federation.store import MemoryTensorStore
from fedseg.models.model_file import load_model
from fedseg.runs.checkpoint_manager import CheckpointManager
from fedseg.runs.directory import Checkpoint, RunDirectory, find_model_path
from tests.helpers import get_scan_path, has_same_weights, rewrite_nifti

WEIGHT_KEY = "delta/encoder.0.0.0.weight"
THREE_ROUNDS = "training.rounds=3"


def build_tampering_fault(modify_update):
    def apply_fault(store, request):
        update = store.get(request.update_entry)
        modify_update(update)
        store.put(request.update_entry, update)

    return apply_fault


def build_raising_fault(error):
    def apply_fault(store, request):
        raise error

    return apply_fault


FAULTS = {
    "NaN": build_tampering_fault(lambda update: update[WEIGHT_KEY].view(-1)[3:4].fill_(torch.nan)),
    "name, shape or dtype": build_tampering_fault(lambda update: update.update({WEIGHT_KEY: update[WEIGHT_KEY][:1]})),
    "differ from the global model's": build_tampering_fault(lambda update: update.pop(WEIGHT_KEY)),
    "missing or corrupt": lambda store, request: store.delete_entry(request.update_entry),
    "ValueError: broken": build_raising_fault(ValueError("broken")),
    "no progress for 1 s": lambda store, request: time.sleep(30),
}


@pytest.fixture
def inject_fault(monkeypatch):
    def inject_fault(apply_fault, max_count=99, round_number=2):
        original_train, count = Client._train, iter(range(999))

        def train(client, request, heartbeat):
            reply = original_train(client, request, heartbeat)
            if (request.client, request.round) == ("13", round_number) and next(count) < max_count:
                apply_fault(client._store, request)
            return reply

        monkeypatch.setattr(Client, "_train", train)

    return inject_fault


@pytest.mark.parametrize("expected_message", FAULTS)
def test_client_failure_stops_the_run_and_names_the_client(
    expected_message, train, inject_fault, tmp_path, finished_run
):
    inject_fault(FAULTS[expected_message])
    with pytest.raises(FedsegError, match=f"Client 13 failed in round 2: .*{expected_message}"):
        train("run", *["runtime.timeout=1.0"] * ("progress" in expected_message))
    run = RunDirectory(tmp_path / "run")
    assert (run.read_record().status, len(run.read_rounds()), run.model().exists()) == ("failed", 1, False)


def test_client_is_retried_after_one_failure(train, inject_fault, finished_run):
    inject_fault(FAULTS["NaN"], max_count=1)
    assert has_same_weights(train("run").model(), finished_run.model())


def test_report_lists_the_rounds_that_clients_missed_under_a_quorum(train, inject_fault, tmp_path):
    inject_fault(FAULTS["NaN"])
    run = train("run", "runtime.quorum=0.6", "training.rounds=3")
    assert [list(record.missed) for record in run.read_rounds()] == [[], ["13"], []]
    fedseg.report([run.path], tmp_path / "report")
    assert '"run, seed 0",2,13,' in (tmp_path / "report/tables/missed.csv").read_text()


def test_gpu_out_of_memory_error_names_the_settings(train, inject_fault):
    inject_fault(build_raising_fault(torch.OutOfMemoryError()))
    with pytest.raises(FedsegError, match=r"out of memory\. Set runtime\.recompute=true, or lower training\.batch"):
        train("run", "runtime.quorum=0.5")


def test_divergence_stops_the_run(train):
    with pytest.raises(FedsegError, match=r"Lower training\.learning_rate"):
        train("run", "training.learning_rate=1e30")


@pytest.fixture
def stopped_run(train, inject_fault, tmp_path):
    """A run of three rounds that a full disk stopped in the third."""
    inject_fault(build_raising_fault(OSError(errno.ENOSPC, "No space left on device")), max_count=1, round_number=3)
    with pytest.raises(FedsegError, match="No space left"):
        train("run", THREE_ROUNDS, "runtime.checkpoint_share=1.0")
    return RunDirectory(tmp_path / "run")


@pytest.mark.parametrize("name", ["model-0.safetensors", "client-1.safetensors", "manifest.json"])
def test_corrupt_checkpoint_falls_back_to_the_previous_one(name, stopped_run, train, caplog):
    path = Checkpoint(stopped_run.checkpoint_root, 2).directory / name
    path.write_bytes(path.read_bytes()[:-20])
    assert has_same_weights(train("run", THREE_ROUNDS).model(), train("uninterrupted", THREE_ROUNDS).model())
    assert "checkpoint of round 2 is corrupt" in caplog.text
    assert [record.round for record in stopped_run.read_rounds()] == [1, 2, 3]


def test_run_with_only_corrupt_checkpoints_fails_and_keeps_them(stopped_run, train):
    (stopped_run.path / "metrics.jsonl").unlink()
    for path in stopped_run.checkpoint_root.glob("*/model-0.safetensors"):
        path.write_bytes(b"")
    with pytest.raises(FedsegError, match=r"All checkpoints in .* are corrupt"):
        train("run", THREE_ROUNDS)
    assert Checkpoint(stopped_run.checkpoint_root, 1).get_tensor_path("client-0").exists()


def test_resume_with_changed_settings_or_data_reports_the_difference(stopped_run, train, writable_cohort):
    with pytest.raises(FedsegError, match=r"training\.rounds was 3 and is now 4"):
        train("run", "training.rounds=4")
    rewrite_nifti(get_scan_path(writable_cohort, "FeTS21_Test_110", "t1"), lambda voxels, affine: (voxels * 2, affine))
    shutil.rmtree(writable_cohort / "FeTS21_Test_020")
    with pytest.raises(FedsegError, match="FeTS21_Test_020 is missing; the files of FeTS21_Test_110 have changed"):
        train("run", THREE_ROUNDS, data=writable_cohort)


def test_finished_run_is_unchanged_by_a_rerun_with_moved_data(train, writable_cohort):
    run = train("run")
    before = {path: path.read_bytes() for path in run.path.rglob("*") if path.is_file()}
    train("run", data=writable_cohort)
    assert {path: path.read_bytes() for path in run.path.rglob("*") if path.is_file()} == before


def test_saved_config_reproduces_the_run(finished_run, cohort, tmp_path, without_reports):
    rerun = fedseg.run(finished_run.config_path, cohort, tmp_path / "again")
    assert rerun.config_path.read_text() == finished_run.config_path.read_text()
    assert rerun.model().read_bytes() == finished_run.model().read_bytes()


def test_run_directory_is_locked_against_a_second_process(stopped_run, train):
    with stopped_run.acquire_lock(), pytest.raises(FedsegError, match="Another process"):
        train("run", THREE_ROUNDS)


@pytest.mark.parametrize("name", ["thesis.tex", "run.json"])
def test_non_run_directory_is_never_modified(name, train, tmp_path):
    (tmp_path / "existing").mkdir()
    (tmp_path / "existing" / name).write_text("{}")
    with pytest.raises(FedsegError, match="not a fedseg run"):
        train("existing")
    assert [path.name for path in (tmp_path / "existing").iterdir()] == [name]


def test_insufficient_disk_space_is_rejected_before_training(train, monkeypatch, tmp_path):
    usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(FedsegError, match="GiB more for its checkpoints"):
        train("run")


def test_only_two_checkpoints_are_kept(train, monkeypatch):
    counts, commit = [], Checkpoint.commit
    monkeypatch.setattr(
        Checkpoint, "commit", lambda self, *args: commit(self, *args) or counts.append(len(list(self.root.iterdir())))
    )
    train("run", "training.rounds=4", "runtime.checkpoint_share=1.0")
    assert counts == [1, 2, 2, 2]
    counts.clear()
    train("rare-checkpoints", "training.rounds=4", "runtime.checkpoint_share=1e-6")
    assert len(counts) == 1  # after the last round


def test_unfinished_run_provides_its_latest_model(stopped_run):
    assert load_model(find_model_path(stopped_run.path)).metadata.unfinished == "round 2 of 3"


@pytest.mark.parametrize("settings", [(), ("algorithm.name=scaffold",), ("algorithm.name=fedcostwavg",)])
def test_updates_are_deleted_on_arrival_unless_the_weights_depend_on_losses(settings, train, monkeypatch):
    update_counts, put = [], MemoryTensorStore.put

    def put_and_count(store, name, tensors):
        put(store, name, tensors)
        update_counts.append(sum(name.startswith("update-") for name in store.list_entries()))

    monkeypatch.setattr(MemoryTensorStore, "put", put_and_count)
    train("run", *settings)
    assert max(update_counts) == (3 if "algorithm.name=fedcostwavg" in settings else 1)


def test_state_that_spills_to_disk_gives_the_same_weights(train, finished_run, monkeypatch):
    monkeypatch.setattr("fedseg.runs.resources._STATE_MEMORY_FRACTION", 0)
    monkeypatch.setattr(MemoryTensorStore, "put", None)
    assert has_same_weights(train("run").model(), finished_run.model())


def test_best_model_is_rolled_back_with_the_checkpoint(train, monkeypatch):
    """Round 3 is the best until the kill. When it is repeated nondeterministically, as on a GPU, it is not."""
    settings = ("training.rounds=4", "evaluation.every=1", "evaluation.keep_best=true")
    settings += ("runtime.checkpoint_share=1.0",)
    dice = {1: 0.5, 2: 0.4, 3: 0.9}
    monkeypatch.setattr(Round, "_validate_if_due", lambda self: (dice[self.training_state.round], {}))
    save = CheckpointManager.save
    with monkeypatch.context() as patch:
        patch.setattr(CheckpointManager, "save", lambda self, state, *_: state.round == 1 and save(self, state))
        with pytest.raises(KeyError):
            train("run", *settings)
    dice = {2: 0.4, 3: 0.3, 4: 0.2}
    assert load_model(train("run", *settings).best_model_path).metadata.unfinished == "round 1 of 4"


def test_interrupt_during_the_last_checkpoint_loses_no_round(train, monkeypatch, tmp_path):
    commit, interrupts = Checkpoint.commit, [KeyboardInterrupt]

    def commit_with_interrupt(checkpoint, state, progress):
        if state.round == 2 and interrupts:
            raise interrupts.pop()
        commit(checkpoint, state, progress)

    monkeypatch.setattr(Checkpoint, "commit", commit_with_interrupt)
    with pytest.raises(KeyboardInterrupt):
        train("run", "runtime.checkpoint_share=1e-6")
    assert Checkpoint(tmp_path / "run" / "checkpoints", 2).is_valid()
