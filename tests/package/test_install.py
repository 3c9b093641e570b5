"""Installs the package as a user would, into a temporary folder, and runs it from outside the checkout."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from contextlib import closing
from http.client import HTTPConnection
from urllib.parse import urlsplit

import pytest

from tests.support.manual import PAGES, commands
from tests.support.processes import ROOT, USE_A_MODEL, run_python
from tests.support.shell import shrunk, subcommand, write_inputs

SOURCES = ["fla", "pyproject.toml", "README.md", "LICENSE"]


def call(*command, cwd=None, env=None):
    result = subprocess.run([str(part) for part in command], cwd=cwd, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def pip(*arguments, python=sys.executable):
    offline = ["--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir", "--disable-pip-version-check"]
    call(python, "-m", "pip", *arguments, *offline)


def install(requirement, site):
    pip("install", "--no-compile", "--target", site, requirement)


def run_installed(code, site, **options):
    """As if `site` were site-packages: first on the path."""
    start = f"import site; site.addsitedir({str(site)!r})\n"
    return run_python(start + code, cwd=site.parent, path=site, **options)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A copy, so that building leaves nothing in the checkout and sees work that is not committed."""
    folder = tmp_path_factory.mktemp("source")
    for name in SOURCES:
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
        else:
            shutil.copy(ROOT / name, folder)
    return folder


@pytest.fixture(scope="module")
def wheel(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    call(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, source)  # by way of the sdist
    return next(folder.glob("fla_zoo-*.whl"))


def assert_works(site):
    facts = "import fla, importlib.metadata as m; print(fla.__file__, m.version('fla-zoo') == fla.__version__)"
    lines = run_installed(facts + USE_A_MODEL, site).splitlines()
    assert lines == [f"{site / 'fla' / '__init__.py'} True", "GatedDeltaNetForCausalLM"]
    command = str(site / "bin" / "fla")
    script = f"import runpy, sys; sys.argv[1:] = ['--help']; runpy.run_path({command!r}, None, '__main__')"
    assert "doctor" in run_installed(script, site)


def test_the_wheel_holds_the_whole_package_and_nothing_else(wheel, source):
    files = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    package = {file.relative_to(source).as_posix() for file in (source / "fla").rglob("*") if file.is_file()}
    assert files == package


def test_the_wheel_runs_outside_the_checkout(wheel, tmp_path):
    install(wheel, tmp_path / "site")
    assert_works(tmp_path / "site")


@pytest.fixture(scope="module")
def git_url(source, tmp_path_factory):
    repository = tmp_path_factory.mktemp("git") / "repository"
    shutil.copytree(source, repository, ignore=shutil.ignore_patterns("*.egg-info"))
    shutil.copy(ROOT / ".gitignore", repository)
    settings = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], [*settings, "commit", "--no-verify", "-m", "Test"]):
        call("git", *command, cwd=repository)
    return f"git+{repository.as_uri()}"


def test_a_git_url_runs_outside_the_checkout(git_url, tmp_path):
    install(git_url, tmp_path / "site")
    assert_works(tmp_path / "site")


def fresh_environment(requirement, folder):
    """Returns the `bin` of a new environment with our package, which borrows this one's torch and the like."""
    call(sys.executable, "-m", "venv", "--without-pip", folder)
    # A path in a .pth file does not run that folder's own .pth files, so an editable install of ours stays hidden.
    (site,) = folder.glob("lib/*/site-packages")
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    pip("install", "--no-compile", "--ignore-installed", requirement, python=folder / "bin" / "python")
    return folder / "bin"


# One interpreter for all commands, since importing torch and transformers takes longer than most of the jobs.
RUN_COMMANDS = """
import contextlib, io, json, runpy, shutil, sys
import fla
assert fla.__file__.startswith(sys.prefix), fla.__file__
program, outputs = sys.argv[1], []
for arguments in json.loads(sys.argv[2]):
    if arguments[0] == "linearize":
        shutil.rmtree(arguments[arguments.index("--output") + 1], ignore_errors=True)
    sys.argv, sys.stdin, out, err = [program, *arguments], io.StringIO("Hi\\n"), io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            runpy.run_path(program, None, "__main__")
        except SystemExit as end:
            assert not end.code, (arguments, end.code, err.getvalue())
    outputs.append([out.getvalue(), err.getvalue()])
open("outputs.json", "w").write(json.dumps(outputs))
"""
PRINTS = {
    "chat": r".\n",
    "generate": r".\n",
    "train": r"Held-out loss: \d",
    "convert": "Saved a TransformerForCausalLM",
    "linearize": "Needles found",
    "doctor": "The self-test passed",
    "eval harness": r"\|acc",
    "eval perplexity": r"Perplexity \d",
    "eval needle": r"\d+%",
    "eval compare": r"held-out loss \d",
    "eval synthetic": r"\d% at 4",
}
SHOW_PROGRESS = ("train", "linearize", "eval harness", "eval perplexity", "eval compare", "eval synthetic")


def ask_the_server(program, arguments, folder, environment):
    """Sends the manual's request for curl to `fla serve`."""
    (curl,) = [words for words in commands() if words[0] == "curl"]
    header, body = (curl[curl.index(flag) + 1] for flag in ("-H", "-d"))
    options = {"cwd": folder, "env": environment | {"FLA_API_KEY": "secret"}, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([program, *arguments], **options) as server:
        try:
            (port,) = re.findall(r"http://127\.0\.0\.1:(\d+)/v1", server.stdout.readline())
            with closing(HTTPConnection("127.0.0.1", int(port), timeout=300)) as connection:
                connection.request("POST", urlsplit(curl[1]).path, body, dict([header.split(": ")]))
                return json.load(connection.getresponse())
        finally:
            server.kill()


@pytest.mark.slow
@pytest.mark.parametrize("origin", ["wheel", "git_url"])
def test_each_subcommand_does_a_job_in_a_fresh_environment(origin, request, tmp_path):
    """The jobs are all of the manual's `fla` commands, on tiny stand-ins."""
    programs, work = fresh_environment(request.getfixturevalue(origin), tmp_path / "venv"), tmp_path / "work"
    write_inputs(work)
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    environment |= {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "hub"), "CUDA_VISIBLE_DEVICES": ""}
    lines = list(dict.fromkeys(tuple(words) for words in commands() if words[0] == "fla"))
    assert {subcommand(words) for words in lines} == {*PRINTS, "serve"}
    jobs = [words for words in lines if words[1] != "serve"]
    driver = [programs / "python", "-c", RUN_COMMANDS, programs / "fla", json.dumps([shrunk(words) for words in jobs])]
    call(*driver, cwd=work, env=environment)
    for words, (out, err) in zip(jobs, json.loads((work / "outputs.json").read_text()), strict=True):
        assert re.search(PRINTS[subcommand(words)], out), (words, out)
        assert subcommand(words) not in SHOW_PROGRESS or re.search(r"\d\d:\d\d[<,]", err), (words, err)
    serve = next(words for words in lines if words[1] == "serve")
    assert ask_the_server(programs / "fla", shrunk(serve), work, environment)["usage"]["completion_tokens"] > 0


def write_other_library(site, distribution, files):
    """What pip leaves of another distribution that owns `fla/`: its files over any that were there, and its record."""
    for name in [*files, f"{distribution.replace('-', '_')}-0.6.0.dist-info/METADATA"]:
        (site / name).parent.mkdir(parents=True, exist_ok=True)
        (site / name).write_text("owner = 'other'\n")


OTHERS = {
    "fla-core": ["fla/__init__.py", "fla/ops/__init__.py", "fla/ops/gated_delta_rule/__init__.py"],
    "flash-linear-attention": ["fla/layers/__init__.py", "fla/models/__init__.py"],
}


# fla-core on top replaces `fla/__init__.py`, so no code of ours runs.
@pytest.mark.parametrize(
    ("other", "ours_last"), [("fla-core", True), ("flash-linear-attention", True), ("flash-linear-attention", False)]
)
def test_a_mixed_install_is_refused(wheel, tmp_path, other, ours_last):
    site = tmp_path / "site"
    steps = [lambda: write_other_library(site, other, OTHERS[other]), lambda: zipfile.ZipFile(wheel).extractall(site)]
    for step in steps if ours_last else reversed(steps):
        step()
    error = run_installed("import fla", site, fails=True).splitlines()[-1]
    assert error.startswith("ImportError") and other in error and "pip uninstall" in error
    # transformers asks this as it starts, and must not fail for it.
    assert run_installed("from importlib.util import find_spec; print(find_spec('fla').name)", site) == "fla"


def test_the_two_libraries_may_live_in_separate_folders(wheel, tmp_path):
    site, elsewhere = tmp_path / "site", tmp_path / "elsewhere"
    zipfile.ZipFile(wheel).extractall(site)
    write_other_library(elsewhere, "fla-core", OTHERS["fla-core"])
    code = "import sys; sys.path.insert({}, {!r}); import fla; print(hasattr(fla, 'owner'))"
    assert run_installed(code.format(0, str(elsewhere)), site) == "True"
    assert run_installed(code.format(99, str(elsewhere)), site) == "False"


def write_wheel(folder, name, version, requires=(), files=()):
    stem = f"{name.replace('-', '_')}-{version}"
    metadata = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    contents = dict.fromkeys(files, "owner = 'other'\n") | {
        f"{stem}.dist-info/METADATA": "\n".join(metadata + [f"Requires-Dist: {other}" for other in requires]),
        f"{stem}.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    record = f"{stem}.dist-info/RECORD"
    contents[record] = "".join(f"{file},,\n" for file in (*contents, record))
    with zipfile.ZipFile(folder / f"{stem}-py3-none-any.whl", "w") as archive:
        for file, text in contents.items():
            archive.writestr(file, text)


@pytest.mark.parametrize("installer", [pytest.param("pip", marks=pytest.mark.slow), "uv"])
def test_the_recipe_for_a_package_that_requires_upstream(installer, wheel, tmp_path):
    """The manual's commands, with our wheel for the checkout, and stand-ins for axolotl and for all requirements."""
    program = pytest.importorskip("uv").find_uv_bin() if installer == "uv" else None
    python, wheels = tmp_path / "venv" / "bin" / "python", tmp_path / "wheels"
    call(sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv")
    wheels.mkdir()
    write_wheel(wheels, "axolotl", "1.0", [f"{name}==0.4.1" for name in OTHERS], ["axolotl.py"])
    for name, files in OTHERS.items():
        write_wheel(wheels, name, "0.4.1", files=files)
    with zipfile.ZipFile(wheel) as archive:
        metadata = archive.read(next(name for name in archive.namelist() if name.endswith("/METADATA"))).decode()
    for name in re.findall(r"^Requires-Dist: ([\w-]+)[^;\n]*$", metadata, re.MULTILINE):
        write_wheel(wheels, name, "99")

    (recipe,) = re.findall(rf"```sh\n# With {installer}\n(.*?)```", PAGES["drop-in"], re.DOTALL)
    tools = f"""
        pip() {{ '{sys.executable}' -m pip --python '{python}' "$@"; }}
        uv() {{ '{program}' "$@" --python '{python}' --offline --no-config --no-cache --no-index -f '{wheels}'; }}
    """
    script = tools + re.sub(r" \.(?=\s)", f" '{wheel}'", recipe)
    offline = {"PATH": os.environ["PATH"], "PIP_CONFIG_FILE": os.devnull, "PIP_NO_INDEX": "1", "PIP_NO_COMPILE": "0"}
    result = subprocess.run(
        ["sh", "-ec", script],
        cwd=tmp_path,
        env=offline | {"PIP_FIND_LINKS": str(wheels)},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    check = (
        "import axolotl, fla.layers, fla.models, fla.ops; assert 'chunk_kda' in fla.ops.__all__ and fla.layers.__all__"
    )
    call(python, "-I", "-c", check)
