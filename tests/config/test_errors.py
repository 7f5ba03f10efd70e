"""An unknown key suggests the setting with the same meaning, or none."""

import re

import pytest

from fedseg import FedsegError
from fedseg.algorithms import ALGORITHMS
from fedseg.config import Experiment, flatten_config
from fedseg.config.errors import _ALIASES, _HINTS
from fedseg.config.loading import validate_config

EXPECTED_SUGGESTIONS = {
    "seed": "random_seed training.seed seeds",
    "data.clients": "num_clients data.n_clients federation.num-supernodes",
    "data.dirichlet_alpha": "alpha data.alpha",
    "data.spacing": "pixdim training.spacing",
    "data.validation_share": "val_frac dataset.val_split",
    "task.channels": "modalities data.channel_names",
    "task.normalisation": "task.normalization",
    "network.name": "model model.name architecture netwrk.name",
    "network.norm": "network.normalization model.norm_name",
    "network.outputs": "deep_supervision network.deep_supervision training.enable_deep_supervision",
    "network.widths": "features_per_stage network.channels",
    "training.batch": "batch_size training.batch_size batchSize data.batch-size training.bacth",
    "training.clip_norm": "max_grad_norm trainer.gradient_clip_val",
    "training.epochs": "epochs local_epochs local-epochs training.local_epochs aggregation_epochs",
    "training.learning_rate": "lr LR training.lr initial_lr optimizer.lr learning-rate training.lerning_rate",
    "training.momentum": "momentum optimizer.momentum",
    "training.optimiser": "optimizer training.optimizer optimizer.name training.optimiser.type",
    "training.patch": "patch_size training.patch_size roi_size data.spatial_size",
    "training.rounds": "rounds num_rounds num-server-rounds server.num_rounds training.round max_epochs",
    "training.schedule": "lr_scheduler scheduler.type",
    "training.steps": "num_iterations_per_epoch trainig.steps",
    "training.tumour_share": "oversample_foreground training.oversample_foreground_percent training.tumor_share",
    "training.weight_decay": "weight_decay training.wd",
    "augmentation.mirror": "flip augmentation.flip",
    "algorithm.name": "strategy strategy.name",
    "algorithm.learning_rate": "server_lr algorithm.lr strategy.eta",
    "algorithm.mu": "mu proximal_mu training.mu strategy.proximal_mu",
    "selection.fraction": "fraction_fit fraction-train algorithm.fraction_fit selection.fraction_fit",
    "privacy.epsilon": "epsilon target_epsilon dp.epsilon",
    "evaluation.every": "val_interval training.val_interval",
    "evaluation.mirror": "tta evaluation.tta inference.flip use_mirroring",
    "runtime.precision": "amp training.amp runtime.amp mixed_precision amp.enabled",
    "runtime.workers": "num_workers data.num_workers",
}
KEYS_WITHOUT_EQUIVALENT = (
    "foo dropout network.dropout loss loss.name training.loss warmup_epochs min_lr sw_batch_size overlap pin_memory "
    "shuffle patience scheduler.gamma optimizer.epsilon loss.alpha fraction_evaluate output_dir data.root "
    "label_smoothing accumulate_grad_batches network.act num_samples"
)


def get_error_message(settings):
    with pytest.raises(FedsegError) as raised:
        validate_config(settings, "config.toml")
    return str(raised.value)


def get_suggestion(key):
    message = get_error_message({key: 1})
    assert f"there is no setting {key}. " in message
    match = re.search(r"Did you mean ([\w.]+)", message)
    return match and match[1]


@pytest.mark.parametrize("expected", EXPECTED_SUGGESTIONS)
def test_synonyms_and_typos_suggest_the_equivalent_setting(expected):
    keys = EXPECTED_SUGGESTIONS[expected].split()
    assert {key: get_suggestion(key) for key in keys} == dict.fromkeys(keys, expected)


def test_key_without_an_equivalent_gets_no_suggestion():
    keys = KEYS_WITHOUT_EQUIVALENT.split()
    assert {key: get_suggestion(key) for key in keys} == dict.fromkeys(keys)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"plan.foo": 1}, "The keys of [plan] are target, gpu_gb."),
        ({"foo": 1}, "The top-level keys are name, mode, seed, data, "),
        ({"local_epochs": 1}, "Did you mean training.epochs, with training.local_work=epochs?"),
        ({"mu": 1}, "Did you mean algorithm.mu, with algorithm.name=fedprox or moon?"),
        ({"mu": 1, "algorithm.name": "fedprox"}, "Did you mean algorithm.mu?"),
        ({"lr": 1, "algorithm.name": "missing"}, "Did you mean training.learning_rate?"),
    ],
)
def test_message_lists_valid_keys_or_the_required_companion_setting(settings, expected):
    assert expected in get_error_message(settings)


def test_value_in_place_of_a_table_is_one_error():
    assert get_error_message({"training.rounds": 2, "training": 3}) == (
        "config.toml: training is 3. It must be a table: set one of its keys, such as training.rounds."
    )


def test_aliases_and_hints_refer_to_existing_settings():
    algorithm_keys = {f"algorithm.{field}" for algorithm in ALGORITHMS.values() for field in algorithm.model_fields}
    assert {*_ALIASES, *_HINTS} <= {*flatten_config(Experiment().model_dump()), *algorithm_keys}
