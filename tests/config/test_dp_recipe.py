import pytest

from fedseg import FedsegError
from fedseg.algorithms import Algorithm
from fedseg.config import dump_experiment, load_experiment
from fedseg.support.files import list_bundled_experiments

EPSILON = "privacy.epsilon=8"


class DataLoggingAlgorithm(Algorithm):
    def loss(self, batch, local):
        local.log("brightness", batch.scans.mean())
        return super().loss(batch, local)


@pytest.mark.parametrize("preset", list_bundled_experiments())
def test_epsilon_applies_the_dp_recipe_to_every_preset(preset, tmp_path):
    experiment = load_experiment(preset, [EPSILON])
    assert experiment.network.norm != "batch"
    assert max(experiment.network.widths) <= 32
    assert not experiment.training.batch_dice
    assert experiment.training.rounds * experiment.training.steps < 1000
    (tmp_path / "config.toml").write_text(dump_experiment(experiment))
    assert load_experiment(tmp_path / "config.toml") == experiment


def test_preset_algorithm_is_kept_unless_it_conflicts_with_dp():
    assert load_experiment("fets2021-khan", [EPSILON]).algorithm.name == "simagg"
    assert load_experiment("fets2021-machler", [EPSILON]).algorithm.name == "fedavg"


def test_explicit_settings_override_the_recipe(tmp_path):
    (tmp_path / "custom.toml").write_text('extends = "fets-federated"\ntraining.rounds = 7\nnetwork.norm = "group"')
    experiment = load_experiment(tmp_path / "custom.toml", [EPSILON, "network.transformer_levels=[5]"])
    assert experiment.training.rounds == 7
    assert experiment.network.norm == "group"
    assert len(experiment.network.widths) == 6


@pytest.mark.parametrize("preset", ["quick", "fets-federated"])
@pytest.mark.parametrize(
    ("conflict", "message"),
    [
        ("network.norm=batch", "network.norm=batch"),
        ("training.batch_dice=true", "training.batch_dice"),
        ("training.local_work=adaptive_epochs", "training.local_work"),
        ("training.personal_steps=5", "training.personal_steps"),
        ("algorithm.name=fedcostwavg", "fedcostwavg: it weights clients by their training losses"),
        ("algorithm.name=fedpidavg", "fedpidavg"),
        ("algorithm.name=flower:QFedAvg algorithm.client_learning_rate=0.1", "QFedAvg: it weights"),
        ("algorithm.name=ditto", "ditto: it overrides `train`"),
        ("algorithm.name=moon", "moon: it overrides `train` and `loss`"),
        (f"algorithm.name={__file__}:DataLoggingAlgorithm", "DataLoggingAlgorithm: it overrides `loss`"),
    ],
)
def test_conflicting_override_is_rejected(preset, conflict, message):
    conflict = conflict.split()
    load_experiment(preset, conflict)
    with pytest.raises(FedsegError, match=f"privacy.epsilon is incompatible with .*{message}"):
        load_experiment(preset, [EPSILON, *conflict])


def test_conflicting_setting_in_a_file_is_rejected(tmp_path):
    (tmp_path / "custom.toml").write_text('extends = "quick"\nnetwork.norm = "batch"')
    with pytest.raises(FedsegError, match=r"network\.norm=batch"):
        load_experiment(tmp_path / "custom.toml", [EPSILON])
