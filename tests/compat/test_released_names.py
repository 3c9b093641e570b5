"""The first promise: a program written against a release keeps working. New parameters go last, with a default."""

import json
import re
import sys
from pkgutil import resolve_name
from types import ModuleType

import pytest

from tests.compat.freeze import released
from tests.compat.freeze.names import parameters_of
from tests.compat.freeze.scripts import arguments_of
from tests.support.processes import ROOT
from tests.support.tiny_models import OLD_CACHE_KEYWORD

pytestmark = OLD_CACHE_KEYWORD

# These defaults are now sized from the device. They bound speed and memory, and change no result.
RESIZED = {
    "fla.serving.engine.Engine": {"max_running=64": "max_running=None", "prefill_chunk=2048": "prefill_chunk=None"}
}


def split_parameters(words):
    """The positional parameters in order, those that can be passed by keyword, and the stars that take the rest."""
    end = next((i for i, word in enumerate(words) if word.startswith("*")), len(words))
    start = words.index("/") + 1 if "/" in words else 0
    positional = [word.partition("=")[::2] for word in words[:end] if word != "/"]
    by_keyword = dict(word.partition("=")[::2] for word in words[start:] if not word.startswith("*"))
    return positional, by_keyword, {"*" * word.count("*") for word in words if re.match(r"\*+\w", word)}


def broken_calls(old_words, new_words):
    """Each way in which a call that fitted the old parameters fails, or means something else, with the new ones."""
    (old_order, old, old_stars), (new_order, new, new_stars) = map(split_parameters, (old_words, new_words))
    for index, (name, _) in enumerate(old_order):
        if index >= len(new_order) or new_order[index][0] != name:
            yield f"`{name}` is no longer positional parameter {index}"
            break
    if "*" in old_stars and len(new_order) > len(old_order):
        yield "a new positional parameter takes from `*args`"
    yield from (f"`{name}` cannot be passed by keyword" for name in old.keys() - new.keys())
    old, new = dict(old_order) | old, dict(new_order) | new
    for name, default in new.items():
        if name not in old and not default:
            yield f"the new `{name}` has no default"
        elif old.get(name) and old[name] != default:
            yield f"the default of `{name}` was {old[name]}, and is {default or 'gone'}"
    yield from (f"the parameter with {stars} is gone" for stars in old_stars - new_stars)


def imported(path):
    """What `from module import name` gives, where a function may share its path with a module."""
    module, _, name = path.rpartition(".")
    value = resolve_name(path)
    return getattr(resolve_name(module), name) if module and isinstance(value, ModuleType) else value


def broken_promises(path, table):
    entry, value = table[path], imported(path)
    if "same_as" in entry and value is not imported(entry["same_as"]):
        yield f"is no longer {entry['same_as']}"
    if "alias_of" in entry:
        for module, _, name in (other.rpartition(".") for other in table):
            original = resolve_name(f"{module}.{name}") if module == entry["alias_of"] else None
            if original and not isinstance(original, ModuleType) and getattr(sys.modules[path], name) is not original:
                yield f"has another `{name}` than {module}"
    if "parameters" in entry:
        released_words = [RESIZED.get(path, {}).get(word, word) for word in entry["parameters"]]
        yield from broken_calls(released_words, parameters_of(value))
    yield from (f"lacks the key {key!r}" for key in entry.get("keys", ()) if key not in value)
    yield from (f"is no {base}" for base in entry.get("bases", ()) if not issubclass(value, resolve_name(base)))
    for name, parameters in entry.get("members", {}).items():
        if not hasattr(value, name):
            yield f"lacks `{name}`"
        elif parameters is not None:
            yield from (f"{name}: {fault}" for fault in broken_calls(parameters, parameters_of(getattr(value, name))))


@pytest.mark.parametrize("file", released("names.json"), ids=lambda file: file.parent.name)
def test_every_released_name_imports_and_takes_its_parameters(file):
    table, faults = json.loads(file.read_text()), []
    for path in table:
        try:
            faults += [f"{path}: {fault}" for fault in broken_promises(path, table)]
        except (ImportError, AttributeError) as error:
            faults.append(f"{path}: {error}")
    assert not faults, "\n".join(faults)


@pytest.mark.parametrize(
    "new, is_broken",
    [
        ("q k=1 * w=2 **rest", False),
        ("q=0 k=1 w=2 added=3 **others", False),
        ("k q=1 * w=2 **rest", True),
        ("q added=0 k=1 * w=2 **rest", True),
        ("q * k=1 w=2 **rest", True),
        ("q / k=1 * w=2 **rest", True),
        ("q k=5 * w=2 **rest", True),
        ("q k * w=2 **rest", True),
        ("q k=1 **rest", True),
        ("q k=1 * w=2 added **rest", True),
        ("q k=1 * w=2", True),
    ],
)
def test_which_changes_of_parameters_count_as_broken(new, is_broken):
    assert any(broken_calls(["q", "k=1", "*", "w=2", "**rest"], new.split())) == is_broken


@pytest.mark.parametrize("file", released("scripts.json"), ids=lambda file: file.parent.name)
def test_every_released_script_takes_its_arguments(file):
    table = json.loads(file.read_text())
    for script in sorted({key.split()[0] for key in table}):
        old = {key.split()[1]: entry for key, entry in table.items() if key.split()[0] == script}
        new = arguments_of(ROOT, script)
        assert old.keys() <= new.keys(), script
        assert not [flag for flag in new.keys() - old.keys() if new[flag]["required"]], script
        for flag, before in old.items():
            now = new[flag]
            assert (now["nargs"], now["default"]) == (before["nargs"], before["default"]), (script, flag)
            assert now["required"] <= before["required"], (script, flag)
            assert not now["choices"] or set(before["choices"] or [None]) <= set(now["choices"]), (script, flag)


@pytest.mark.parametrize("file", released("samples/*.md"), ids=lambda file: f"{file.parents[1].name}-{file.stem}")
def test_the_samples_of_the_released_manual_run(file, tmp_path, monkeypatch):
    name = f"released_{file.parents[1].name}_{file.stem}".replace("-", "_").replace(".", "_")
    source = re.sub(r"^```.*", "", file.read_text(), flags=re.MULTILINE)
    # The present manual registers a model type of this name too.
    (tmp_path / f"{name}.py").write_text(source.replace('model_type = "fade"', f'model_type = "{name}"'))
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    resolve_name(name)
