"""A string that a user passes may be a file's name, or what the file would hold."""

import re

# A line break, or how JSON, YAML, a Modelfile or a stream of events starts.
_CONTENT = re.compile(r"[\r\n]|^\ufeff?\s*($|[{\[]|data:|\w+: |(?i:PARAMETER|FROM) )")


def is_content(text: str) -> bool:
    return bool(_CONTENT.search(text))
