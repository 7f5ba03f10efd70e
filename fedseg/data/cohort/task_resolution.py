"""Resolve the task of a cohort, and the supervision of each case in terms of that task."""

import os
from collections.abc import Sequence
from dataclasses import replace

from fedseg.data.case import Case
from fedseg.data.channel_detection import detect_channels
from fedseg.data.cohort.assignment import (
    AssignedCase,
)
from fedseg.data.cohort.declarations import Declarations
from fedseg.data.descriptors import DatasetDescriptor
from fedseg.data.discovery import DiscoveryResult
from fedseg.data.discovery.task_inference import infer_task
from fedseg.support.logging import format_truncated_list, log
from fedseg.tasks.config import TaskSettings
from fedseg.tasks.supervision import FULL_SUPERVISION, intersect_supervision
from fedseg.tasks.task import Task


def get_descriptor_site_names(discovery: DiscoveryResult, case_ids: Sequence[str]) -> dict[str, str]:
    """Return the directory of each case's descriptor, by case id, if all have one and there are several."""
    descriptors = [discovery.descriptors[case_id] for case_id in case_ids if case_id in discovery.descriptors]
    if len(descriptors) < len(case_ids) or len(set(descriptors)) < 2:
        return {}
    directories = [descriptor.path.parent for descriptor in descriptors]
    common = os.path.commonpath(directories)
    names = ("-".join(directory.relative_to(common).parts) or directory.name for directory in directories)
    return dict(zip(case_ids, names, strict=True))


def resolve_supervision(
    discovery: DiscoveryResult, members: list[AssignedCase], declarations: Declarations
) -> tuple[Task, list[AssignedCase]]:
    """Return the data's task, and the `members` with their label schemes and supervision set.

    The task omits the regions and channels that only the descriptors of unseen sites name.
    """
    task, cases = infer_task(discovery, [member.case for member in members])
    training = {case.supervision for member, case in zip(members, cases, strict=True) if member.split != "unseen"}
    members = [
        replace(
            member,
            case=case,
            is_labeled=not case.supervision.is_unlabeled(task),
            has_declared_labels=declarations.has_label_declaration(case),
        )
        for member, case in zip(members, declarations.apply(cases, task), strict=True)
    ]
    if discovery.model is None and (lacking := intersect_supervision(training, task)) != FULL_SUPERVISION:
        regions, channels = lacking.list_annotated_regions(task), lacking.list_present_channels(task)
        task = TaskSettings(regions=regions or None, channels=channels).apply(task)
    is_excluded = [member.split == "unseen" and not member.is_labeled for member in members]
    if any(is_excluded) and not all(is_excluded):
        log.info("%d test case(s) are declared unlabeled, and are excluded.", sum(is_excluded))
        members = [member for member, excluded in zip(members, is_excluded, strict=True) if not excluded]
    return task, members


def select_task(discovery: DiscoveryResult, members: list[AssignedCase], task: Task) -> tuple[Task, list[AssignedCase]]:
    """Return `task`, a selection of the data's, with its channels detected, and `members` as cases of it."""
    cases = [replace(member.case, supervision=member.case.supervision.without(task)) for member in members]
    members = [replace(member, case=case) for member, case in zip(members, cases, strict=True)]
    labeled_test_members = [member for member in members if member.split == "unseen" and member.is_labeled]
    if case_ids := [member.case.id for member in labeled_test_members if member.case.supervision.is_unlabeled(task)]:
        log.warning(
            "%d test case(s) annotate none of the regions that train (%s), and will have no score: %s",
            len(case_ids),
            format_truncated_list(task.region_names),
            format_truncated_list(case_ids, 3),
        )
    training_cases = [member.case for member in members if member.split != "unseen"]
    return detect_channels(task, training_cases or cases, discovery.undeclared_channels), members


def translate_to_model(
    discovery: DiscoveryResult, members: list[AssignedCase], task: Task, model_task: Task
) -> list[AssignedCase]:
    """Return `members` of `task` as cases of `model_task`, if they are partial or their descriptor has other labels."""

    def translate_case(case: Case) -> Case:
        has_descriptor = case.id in discovery.descriptors or isinstance(discovery.labels_option, DatasetDescriptor)
        lacks_labels = has_descriptor and case.scheme and not case.scheme.supports(model_task)
        return case.translate(task, model_task) if lacks_labels or case.supervision != FULL_SUPERVISION else case

    members = [replace(member, case=translate_case(member.case)) for member in members]
    lacking = intersect_supervision([member.case.supervision for member in members], model_task)
    if lacking.unannotated_regions and not lacking.is_unlabeled(model_task):
        log.warning("No case annotates %s, which is not scored.", format_truncated_list(lacking.unannotated_regions))
    return members
