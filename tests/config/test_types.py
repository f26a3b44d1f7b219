"""Editors and mypy see the settings, and their types follow the options."""

import os
import re
from pathlib import Path
from typing import get_args, get_type_hints

import pytest

import decodekit as dk
from decodekit.config.options import OPTIONS, Keywords

SCRIPT = """
import decodekit as dk
from decodekit_widgets import explore

m = dk.FunctionModel(lambda ids: [0.0], 1)
trace = dk.generate(m, "a", top_k=5, top_p=None, preset="vllm", logit_bias={0: 1}, stop_strings=".")
p: float = trace.settings.top_p
dk.sweep(m, ["a"], {}, seed=1, temperature=1, eos_token_id=[1, 2])
dk.generate(m, "a", top_k="many")  # wrong
x: str = dk.Settings().top_p  # wrong
dk.Settings().top_q  # wrong
dk.Settings(top_q=1)  # wrong
dk.Settings().replace(seed="1")  # wrong
dk.generate_batch(m, ["a"], do_sample="yes")  # wrong
dk.stream(m, "a", early_stopping="always")  # wrong
dk.astream(m, "a", num_beams=1.5)  # wrong
dk.distribution([0.0], min_p="low")  # wrong
dk.score(m, "a", "b", temperature="hot")  # wrong
dk.sweep(m, ["a"], {}, top_p=[0.5])  # wrong
dk.record_ctranslate2(m, m, "a", top_k="many")  # wrong
trace.rerun(top_k="many")  # wrong
explore(m, top_k="many")  # wrong
explore(m).set(top_k="many")  # wrong
"""


def test_every_option_has_a_keyword_of_its_type():
    hints = get_type_hints(Keywords)
    assert set(hints) == {*OPTIONS, "preset"}
    samples = {bool: False, int: 2, float: 0.5}
    for name, option in OPTIONS.items():
        kinds = get_args(hints[name])
        assert type(None) in kinds
        if type(option.default) in samples:
            assert kinds[0] is type(option.default), name
        if kinds[0] in samples and len(kinds) == 2:
            value = samples[kinds[0]] if name != "dry_base" else 1.5
            assert type(getattr(dk.Settings(**{name: value}), name)) is kinds[0], name


@pytest.mark.slow
def test_mypy_flags_wrong_settings_in_a_users_script(tmp_path, monkeypatch):
    api, root = pytest.importorskip("mypy.api"), Path(__file__).parents[2]
    monkeypatch.setenv("MYPYPATH", f"{root}{os.pathsep}{root / 'widgets'}")
    (tmp_path / "script.py").write_text(SCRIPT)
    # Only decodekit's own types matter, and reading torch's would take a minute.
    flags = ["--no-site-packages", "--ignore-missing-imports", "--follow-imports=silent"]
    report, _, _ = api.run(
        [*flags, f"--cache-dir={tmp_path}", "--config-file=", str(tmp_path / "script.py")]
    )
    flagged = {int(line) for line in re.findall(r"script.py:(\d+): error", report)}
    assert flagged == {n for n, line in enumerate(SCRIPT.split("\n"), 1) if "# wrong" in line}
