"""A coordinator and its sites in one process, with the real protocol but without Flower."""

import json
from unittest.mock import patch

import pytest

import fedseg
from fedseg.commands.serve import run_coordinator
from fedseg.config import load_experiment
from fedseg.data.cohort.loading import load_cohort
from fedseg.deployment.protocol import SerializedMessage
from fedseg.deployment.registry import FederationDirectory, read_site_config
from fedseg.deployment.site import Site
from fedseg.runs.directory import RunDirectory
from tests.helpers import MINIMAL

TRAINING = ["11", "13", "14"]
UNSEEN = ["1", "2"]
OPT_OUTS = {"privacy.secure_aggregation": False, "privacy.mean_scores": False, "privacy.coarse_fingerprint": False}


class FakeConnection:
    """A SiteConnection that calls the sites directly, in reverse order, and records the traffic.

    With `opts_out`, the coordinator and all sites disable the privacy defaults, so a run equals a plain simulation.
    `intercept(site, request, reply)` returns the reply that the coordinator receives, or None to drop it.
    """

    def __init__(self, directory, data, training=TRAINING, unseen=UNSEEN, experiment=MINIMAL, opts_out=True):
        self.opts_out = opts_out
        self.experiment = experiment
        self.directory = FederationDirectory(directory)
        self.data = data
        self.trusted_plugins = ()
        self.site_settings = {}
        self.pinned_fingerprints = {}
        self.intercept = lambda site, request, reply: reply
        self.offline_sites = set()
        self.request_log = []
        """(site, kind, round) for each of `sent_messages`."""
        self.sent_messages = []
        self.reply_texts = []
        self.federate(training, unseen)

    @property
    def run_directory(self):
        return RunDirectory(self.directory.path.parent / "deployed")

    def federate(self, training, unseen):
        fedseg.federate(self.directory.path, "localhost:8443", training, unseen)

    def create_site(self, name):
        kit = self.directory.get_kit_directory(name)
        settings = {"runtime.threads": 1, "runtime.device": "cpu"} | (OPT_OUTS if self.opts_out else {})
        settings |= self.site_settings.get(name, {})
        key = (kit / "site.key").read_bytes()
        fingerprints = self.pinned_fingerprints.get(name, ())
        return Site(read_site_config(kit), key, self.data, kit / "runs", settings, self.trusted_plugins, fingerprints)

    def send_request(self, site, site_request, files=None):
        """Send the dict `site_request` to a new instance of `site`, and return the parsed reply."""
        message = SerializedMessage(json.dumps(site_request), files or {})
        return json.loads(self.create_site(site).handle_request(message).text)

    def get_site_output(self, site):
        return self.directory.get_kit_directory(site) / "runs"

    def drop_replies(self, site, kind):
        """Drop every reply of `site` to a request of `kind`."""
        self.intercept = lambda name, request, reply: None if (name, request["kind"]) == (site, kind) else reply

    def list_idle_sites(self):
        return [site.name for site in self.directory.read_registry().sites if site.name not in self.offline_sites]

    def exchange(self, messages, timeout, resend=True):
        for name, message in reversed(messages.items()):
            request = json.loads(message.text)["request"]
            self.request_log.append((name, request["kind"], request.get("round")))
            self.sent_messages.append(message)
            if name in self.offline_sites:
                continue
            # Each message gets a new Site, as after a restart.
            if reply := self.intercept(name, request, self.create_site(name).handle_request(message)):
                self.reply_texts.append(reply.text)
                yield name, reply

    def run(self, *overrides):
        opt_out = ["privacy.secure_aggregation=false"] if self.opts_out else []
        experiment = load_experiment(self.experiment, [*opt_out, *overrides])
        with cache_cohorts():
            return run_coordinator(experiment, self.directory.read_registry(), self.run_directory.path, lambda: self)


def cache_cohorts():
    """Return a context in which a restarted site does not scan its data directory again."""
    cohorts = {}

    def load_cached_cohort(*arguments, **keywords):
        key = repr((arguments, keywords))
        if key not in cohorts:
            cohorts[key] = load_cohort(*arguments, **keywords)
        return cohorts[key]

    return patch("fedseg.deployment.site.load_cohort", load_cached_cohort)


def run_until_interrupted(connection, *settings, at=("train", 2)):
    """Run until the first reply to a request with the (kind, round) `at`."""
    original_intercept = connection.intercept

    def interrupt_run(site, request, reply):
        if (request["kind"], request.get("round")) == at:
            raise KeyboardInterrupt
        return original_intercept(site, request, reply)

    with patch.object(connection, "intercept", interrupt_run), pytest.raises(KeyboardInterrupt):
        connection.run(*settings)
