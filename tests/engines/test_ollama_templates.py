"""A Modelfile's TEMPLATE gives the prompt that Ollama would write."""

import pytest

from decodekit.engines.ollama import write_prompt
from decodekit.engines.reading import import_settings

CHAT = [("system", "S"), ("user", "U1"), ("assistant", "A1"), ("user", "U2")]


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("{{ if .System }}[{{ .System }}]{{ end }}<{{ .Prompt }}>", "[S]<U1>A1<U2>"),
        ("{{ .Prompt }}:{{ .Response }};", "U1:A1;U2:"),
        (
            "{{ range .Messages }}{{ .Role }}={{ .Content }} {{ end }}",
            "system=S user=U1 assistant=A1 user=U2 ",
        ),
        (
            "{{- range $i, $m := .Messages }}\n"
            "{{- $last := eq (len (slice $.Messages $i)) 1 -}}\n"
            '{{- if eq .Role "system" }}{{ continue }}'
            '{{ else if and $last (ne .Role "assistant") }}{{ .Content }}!'
            "{{ else }}{{ $m.Content }},{{ end }}{{ end }} {{/* a comment */}}",
            "U1,A1,U2! ",
        ),
    ],
)
def test_both_kinds_of_template_are_written_out(template, expected):
    assert write_prompt(template, CHAT) == expected


def test_messages_in_a_row_from_one_role_are_joined():
    assert write_prompt("<{{ .Prompt }}>", [("user", "a"), ("user", "b")]) == "<a\n\nb>"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ .Prompt", "does not close"),
        ("{{ if .System }}", "has no {{ end }}"),
        ("{{ end }}", "outside any block"),
        ("{{ currentDate }}", "it uses currentDate"),
        ("{{ range $.Messages }}" * 12 + "{{ end }}" * 12, "number of steps"),
        ("x" * 70_000, "length of the template"),
    ],
    ids=lambda value: value[:20],
)
def test_a_template_that_cannot_be_run_is_refused_with_the_reason(template, message):
    with pytest.raises(ValueError, match=message):
        write_prompt(template, CHAT)


def test_read_settings_says_that_a_system_message_changes_the_text():
    found = import_settings("FROM x\nSYSTEM Be brief.\nPARAMETER top_k 7\n")
    assert "changes the text" in found.left_out["SYSTEM"]
    assert found.settings.top_k == 7
