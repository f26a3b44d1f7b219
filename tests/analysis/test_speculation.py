"""`predict_drafts` refuses bad input first. Its figures are tested with the recorders."""

import pytest
from helpers import toy

import decodekit as dk


def test_bad_input_is_refused_before_the_draft_model_runs():
    trace, draft = dk.generate(toy(), [1], seed=0), toy(salt=1)
    for traces, temperatures, message in [
        ([trace, trace.rerun(temperature=0.5)], None, "differ in temperature"),
        ([trace, trace.rerun(num_beams=2)], None, "greedy or a sampled"),
        ([trace, trace.rerun(preset="vllm")], [3], "temperature"),
        ([trace, "a text"], None, "a Trace"),
    ]:
        with pytest.raises(ValueError, match=message):
            dk.predict_drafts(traces, draft, temperatures=temperatures)
    assert draft.forward_calls == 0
