"""The manual of a release."""

import re


def manual(checkout):
    """The text of each page, by file name."""
    return {page.name: page.read_text() for page in [checkout / "README.md", *sorted(checkout.glob("docs/*.md"))]}


def copy_samples(checkout, folder):
    """Writes each page that has runnable samples, without its prose."""
    folder.mkdir()
    for name, text in manual(checkout).items():
        if samples := re.findall(r"^```python\n.*?^```\n", text, re.MULTILINE | re.DOTALL):
            (folder / name).write_text("\n".join(samples))
