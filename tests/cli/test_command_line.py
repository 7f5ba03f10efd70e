import subprocess
import sys

import pytest
import typer

import fedseg
from fedseg.cli.app import app
from fedseg.support.files import list_bundled_experiments


@pytest.mark.parametrize("name", typer.main.get_command(app).commands)
def test_help_describes_each_argument_once(name, cli):
    page = cli(name, "--help").stdout
    assert "\\[" not in page
    assert page.lower().count("arguments:") <= 1
    group = typer.main.get_command(app)
    for parameter in group.get_command(typer.Context(group), name).params:
        assert " ".join(parameter.help.split()[:3]) in " ".join(page.split())


def test_help_lists_presets_and_studies(cli):
    assert {"quick", "fets-federated"} <= set(cli("run", "--help").stdout.replace(",", " ").split())
    assert list_bundled_experiments(studies=True).keys() <= set(cli("study", "--help").stdout.replace(",", " ").split())


def test_usage_error_exits_with_status_2(cli, tmp_path):
    result = cli("run", "quick", "--data", tmp_path)
    assert (result.exit_code, result.stderr.splitlines()[-1]) == (2, "Error: Missing option '--out'.")


def test_debug_flag_reraises_before_or_after_the_command(cli, tmp_path):
    result = cli("status", tmp_path)
    assert (result.exit_code, type(result.exception)) == (1, SystemExit)
    assert result.stderr.startswith(f"Error: {tmp_path}")
    for arguments in (["--debug", "status"], ["status", "--debug"]):
        assert isinstance(cli(*arguments, tmp_path).exception, fedseg.FedsegError)


# Simulates a library that, like NumPy, converts any exception during its import to an ImportError.
INTERRUPTED_IMPORT = """
import signal, sys

# A shell ignores SIGINT in a background job, which the test may be.
signal.signal(signal.SIGINT, signal.default_int_handler)

class Finder:
    def find_spec(self, name, *_):
        if name == "{module}":
            try:
                signal.raise_signal(signal.{signal})
            except BaseException:
                raise ImportError from None

sys.meta_path.insert(0, Finder())
from fedseg.cli import main
main()
"""


@pytest.mark.parametrize(("module", "signal"), [("typer", "SIGINT"), ("numpy", "SIGTERM")])
def test_signal_during_an_import_exits_without_a_traceback(module, signal, cohort):
    script = INTERRUPTED_IMPORT.format(module=module, signal=signal)
    result = subprocess.run([sys.executable, "-c", script, "check", cohort], capture_output=True, text=True)
    assert (result.returncode, result.stderr.splitlines()[-1:]) == (130, ["Stopped."])
    assert "Traceback" not in result.stderr


def test_single_string_is_one_site(tmp_path):
    assert list(fedseg.federate(tmp_path, "127.0.0.1:8443", "north", unseen="south")) == ["north", "south"]


def test_single_string_is_one_missing_channel(finished_run):
    with pytest.raises(fedseg.FedsegError, match="modality_dropout"):
        fedseg.Inference(without="flair").load_ensemble(finished_run.path)


def test_user_without_a_home_directory_only_needs_data_cache(train, tmp_path, monkeypatch):
    def raise_key_error(user):
        raise KeyError(user)

    monkeypatch.setattr("pwd.getpwuid", raise_key_error)
    monkeypatch.delenv("HOME", raising=False)
    monkeypatch.delenv("XDG_CACHE_HOME")
    with pytest.raises(fedseg.FedsegError, match=r"no home directory .* data\.cache"):
        train("run")
    assert train("run", f"data.cache={tmp_path / 'cache'}").read_record().status == "finished"
