"""The garbage collector counts objects, not bytes, so tensors that only it can free accumulate for many rounds."""

import gc

import pytest
import torch

from fedseg.federation.round import Round

SETTINGS = ["algorithm.name=fednova", "privacy.secure_aggregation=true", "mode=local"]


@pytest.mark.parametrize("setting", SETTINGS)
def test_round_leaves_no_tensor_in_a_reference_cycle(setting, train, monkeypatch):
    run_round = Round.run
    garbage = []

    def run_and_collect(self):
        if self.training_state.round == 1:  # libraries initialize themselves in the first round
            return run_round(self)
        gc.collect()
        gc.set_debug(gc.DEBUG_SAVEALL)
        try:
            record = run_round(self)
            gc.collect()
            garbage.extend(item.shape for item in gc.garbage if type(item) is torch.Tensor)
        finally:
            gc.set_debug(0)
            gc.garbage.clear()
        return record

    monkeypatch.setattr(Round, "run", run_and_collect)
    assert len(train("run", setting, "training.steps=1").read_rounds()) == 2
    assert not garbage
