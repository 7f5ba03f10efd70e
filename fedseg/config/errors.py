"""Error messages for invalid settings, with a suggestion for each unknown key."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from difflib import SequenceMatcher
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from fedseg.algorithms import ALGORITHMS, resolve_algorithm_class
from fedseg.errors import FedsegError

# The names of these settings in nnU-Net, MONAI, Flower, NVFlare, Opacus and PyTorch.
_ALIASES = {
    "name": "experiment_name run_name",
    "seed": "random_seed random_state manual_seed",
    "data.clients": "num_clients n_clients sites num_sites num_partitions num_supernodes",
    "data.deal": "partitioner iid non_iid",
    "data.dirichlet_alpha": "alpha concentration",
    "data.unseen_institutions": "test holdout unseen test_institutions test_sites",
    "data.validation_share": "val val_split val_frac val_fraction val_ratio validation_split validation_fraction",
    "data.folds": "k kfold k_folds n_folds num_folds n_splits cv cross_validation",
    "data.spacing": "resolution voxel_size pixdim target_spacing",
    "data.cache": "cache_dir",
    "task.channels": "modality modalities channel_names in_channels",
    "task.regions": "classes num_classes out_channels",
    "task.normalisation": "normalization normalization_schemes intensity_normalization",
    "plan.gpu_gb": "gpu_memory gpu_memory_target vram",
    "network.name": "model net arch architecture model_name network_class_name",
    "network.widths": "features filters channels features_per_stage init_filters base_num_features feature_size",
    "network.strides": "pool_op_kernel_sizes",
    "network.kernels": "kernel_size conv_kernel_sizes",
    "network.norm": "normalization norm_name norm_op batch_norm instance_norm",
    "network.convolution_bias": "bias conv_bias",
    "network.outputs": "deep_supervision enable_deep_supervision deep_supr_num",
    "network.transformer_width": "hidden_size embed_dim d_model",
    "network.transformer_layers": "layers num_layers",
    "network.transformer_heads": "heads num_heads nhead",
    "training.rounds": "num_rounds n_rounds num_server_rounds global_rounds max_epochs num_epochs n_epochs",
    "training.steps": "local_steps iters iterations num_steps steps_per_epoch num_iterations_per_epoch",
    "training.epochs": "local_epochs aggregation_epochs epochs_per_round",
    "training.patch": "patch_size roi roi_size crop crop_size spatial_size img_size",
    "training.batch": "bs batch_size train_batch_size",
    "training.tumour_share": "oversample_foreground oversample_foreground_percent foreground_oversampling "
    "foreground_fraction pos_neg_ratio",
    "training.optimiser": "optimizer optim opt",
    "training.learning_rate": "lr base_lr initial_lr init_lr client_lr local_lr eta_l",
    "training.schedule": "scheduler lr_schedule lr_scheduler lr_decay",
    "training.momentum": "betas",
    "training.weight_decay": "wd l2",
    "training.clip_norm": "clip grad_clip clip_grad_norm max_norm max_grad_norm gradient_clip_val clipping_norm",
    "training.region_weights": "class_weights ce_weight",
    "training.compression": "quantization",
    "training.initial_model": "pretrained pretrained_weights checkpoint ckpt_path weights init initial_parameters",
    "augmentation.rotation": "rotate",
    "augmentation.degrees": "rotate_range",
    "augmentation.scaling": "zoom",
    "augmentation.scales": "scale_range",
    "augmentation.mirror": "flip mirroring",
    "augmentation.noise": "gaussian_noise",
    "augmentation.blur": "gaussian_blur gaussian_smooth",
    "algorithm.name": "strategy algo aggregator aggregation",
    "algorithm.learning_rate": "lr server_lr server_learning_rate eta",
    "algorithm.momentum": "server_momentum",
    "algorithm.mu": "proximal_mu fedproxloss_mu",
    "selection.fraction": "fraction_fit fraction_train participation client_fraction clients_per_round",
    "privacy.secure_aggregation": "secagg secagg_plus",
    "privacy.epsilon": "target_epsilon dp differential_privacy noise_multiplier",
    "privacy.delta": "target_delta",
    "privacy.sampling_rate": "sample_rate",
    "evaluation.every": "val_interval val_every eval_every interval check_val_every_n_epoch",
    "evaluation.keep_best": "save_best",
    "evaluation.mirror": "flip tta disable_tta use_mirroring test_time_augmentation",
    "evaluation.island_share": "keep_largest_connected_component remove_small_objects postprocessing",
    "runtime.workers": "num_workers jobs n_jobs",
    "runtime.threads": "num_threads num_cpus",
    "runtime.device": "gpu gpus num_gpus cuda accelerator",
    "runtime.precision": "amp use_amp autocast mixed_precision dtype fp16 bf16",
    "runtime.compile": "torch_compile",
    "runtime.recompute": "activation_checkpointing gradient_checkpointing use_checkpoint",
    "runtime.checkpoint_share": "save_every checkpoint_interval",
    "runtime.deadline": "round_timeout",
    "runtime.quorum": "min_clients min_fit_clients min_train_nodes accept_failures",
}
_SECTION_ALIASES = {
    "data": "dataset",
    "network": "model net",
    "training": "train trainer optimizer optim",
    "augmentation": "aug transforms",
    "algorithm": "strategy algo server",
    "privacy": "dp",
    "evaluation": "eval val validation inference",
}
# Outside their own table these names mean something else, as in scheduler.gamma or optimizer.epsilon.
_CONTEXT_DEPENDENT_NAMES = ("name", "method", "target", "alpha", "beta", "gamma", "delta", "epsilon", "weights")
# What else a user must set for a suggestion to have the intended effect.
_HINTS = {
    "data.dirichlet_alpha": "with data.deal=dirichlet",
    "network.outputs": "where 1 disables deep supervision",
    "training.epochs": "with training.local_work=epochs",
    "selection.fraction": "with selection.method=fraction",
}


def format_setting_errors(error: ValidationError, settings: Mapping[str, Any], schema_keys: Sequence[str]) -> list[str]:
    """Return one message for each invalid entry of `settings`. Both `settings` and `schema_keys` use dotted keys."""
    errors_by_key = defaultdict(list)
    for details in error.errors():
        errors_by_key[_get_setting_key(details, settings)].append(details)
    messages = []
    for key, errors in errors_by_key.items():
        # A union fails once for each member. The member that has the value's type gives the useful message.
        details = min(errors, key=lambda details: details["type"].endswith("_type"))
        if details["type"] != "extra_forbidden":
            messages.append(_format_invalid_value(key, details, settings, schema_keys))
        elif key not in schema_keys:  # a valid key is rejected only if its table is not a table, which is reported
            full_key = next((other for other in settings if other.startswith(f"{key}.")), key)
            messages.append(f"there is no setting {full_key}. {_format_suggestion(full_key, settings, schema_keys)}")
    return messages


def _get_setting_key(details: ErrorDetails, settings: Mapping[str, Any]) -> str:
    """Return the dotted key in an error's location, without the list index or union member that pydantic appends."""
    names = [part for part in details["loc"] if isinstance(part, str)]
    prefixes = (".".join(names[:length]) for length in range(len(names), 0, -1))
    return next((key for key in prefixes if key in settings), ".".join(names))


def _format_invalid_value(
    key: str, details: ErrorDetails, settings: Mapping[str, Any], schema_keys: Sequence[str]
) -> str:
    if details["type"] == "value_error":
        return f"{f'in [{key}], ' if key else ''}{details['ctx']['error']}."
    prefix = f"{key} is {settings.get(key, details['input'])!r}."
    if details["type"] == "model_type" and (keys := [other for other in schema_keys if other.startswith(f"{key}.")]):
        return f"{prefix} It must be a table: set one of its keys, such as {keys[0]}."
    if details["type"] == "missing" and key in settings:
        return f"{prefix} It has too few values."
    return f"{prefix} {details['msg']}."


def _format_suggestion(key: str, settings: Mapping[str, Any], schema_keys: Sequence[str]) -> str:
    """Return a sentence that names the setting meant by the unknown `key`, or else lists the valid names."""
    valid_keys = list(schema_keys)
    with suppress(ValueError, FedsegError):  # an invalid algorithm.name has its own message
        algorithm = resolve_algorithm_class(str(settings.get("algorithm.name", "fedavg")))
        valid_keys += [f"algorithm.{field}" for field in algorithm.model_fields]
    algorithms_by_key = defaultdict(list)
    for name, algorithm in ALGORITHMS.items():
        for field in algorithm.model_fields:
            algorithms_by_key[f"algorithm.{field}"].append(name)

    if suggestion := _suggest_key(key, [*valid_keys, *algorithms_by_key]):
        hint = _HINTS.get(suggestion)
        if suggestion not in valid_keys:
            hint = f"with algorithm.name={' or '.join(algorithms_by_key[suggestion])}"
        return f"Did you mean {suggestion}, {hint}?" if hint else f"Did you mean {suggestion}?"
    section = key.partition(".")[0]
    if names := [other.partition(".")[2] for other in valid_keys if other.startswith(f"{section}.")]:
        return f"The keys of [{section}] are {', '.join(dict.fromkeys(names))}."
    return f"The top-level keys are {', '.join(dict.fromkeys(other.partition('.')[0] for other in valid_keys))}."


def _suggest_key(key: str, valid_keys: Sequence[str]) -> str | None:
    """Return the valid key whose name or alias is the last part of `key`, allowing for a typo, or None.

    If several match, prefer the one in the table that `key` names.
    """
    *tables, name = map(_normalize_name, key.split("."))

    def is_in_named_table(valid_key: str) -> bool:
        section = valid_key.rpartition(".")[0]
        section_names = [section, *_SECTION_ALIASES.get(section, "").split()]
        return any(_is_typo(table, section_name) for table in tables for section_name in section_names)

    def list_names(valid_key: str) -> list[str]:
        return list(map(_normalize_name, [valid_key.rpartition(".")[2], *_ALIASES.get(valid_key, "").split()]))

    if tables and name in ("name", "type", "enabled") and (suggestion := _suggest_key(tables[-1], valid_keys)):
        return suggestion  # optimizer.name stands for optimizer
    if tables and name in _CONTEXT_DEPENDENT_NAMES:
        valid_keys = list(filter(is_in_named_table, valid_keys))
    matches = [other for other in valid_keys if name in list_names(other)] or [
        other for other in valid_keys if any(_is_typo(name, other_name) for other_name in list_names(other))
    ]
    return max(matches, key=is_in_named_table, default=None)


def _normalize_name(name: str) -> str:
    return re.sub(r"[-_ ]", "", name.lower())


def _is_typo(name: str, expected: str) -> bool:
    """Return whether `name` equals `expected` up to one wrong, missing or extra letter, or transposed letters."""
    matched_count = sum(block.size for block in SequenceMatcher(None, name, expected).get_matching_blocks())
    length = max(len(name), len(expected))
    # A short name is one letter away from too many others.
    min_length = 5 if len(name) == len(expected) else 4
    return name == expected or (length >= min_length and matched_count >= length - 1)
