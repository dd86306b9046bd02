"""The command's own work, mostly with stand-ins for torch and Transformers, which are slow to import."""

import fcntl
import json
import os
import pty
import signal
import subprocess
import sys
import termios
import tomllib
import venv
from functools import partial
from importlib.metadata import version
from pathlib import Path

import pytest

from layerkeep.integrations.command.startup.sitecustomize import OLDEST

TESTS = Path(__file__).parents[1]
PROTECT = [sys.executable, "-m", "layerkeep", "protect"]
MAKES_A_TRAINER = "from transformers.trainer_callback import CallbackHandler; CallbackHandler()"
NOTES = "import sitecustomize; sitecustomize._run.note({!r}, 'A cause.')"
COUNTS_SIGNALS = """
import signal, sys, time
heard = []
for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
    signal.signal(number, lambda number, _: heard.append(number))
print("ready", flush=True)
for _ in range(3000):
    if heard:
        time.sleep(0.3)
        sys.exit(10 * len(heard) + heard[0])
    time.sleep(0.01)
"""


@pytest.fixture(autouse=True)
def _in_a_folder(empty_folder): ...


@pytest.fixture(scope="module")
def bare_python(tmp_path_factory):
    """Of another environment, in which nothing is installed."""
    venv.create(folder := tmp_path_factory.mktemp("environment"), symlinks=True)
    return str(folder / "bin" / "python")


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)


def stub_libraries(release):
    write("torch.py", "__version__ = '2.100.0+cpu'")
    write("transformers/__init__.py", f"__version__ = {release!r}")
    write("transformers/trainer_callback.py", "class CallbackHandler: pass")


def test_the_command_runs_as_it_would_alone_and_nothing_is_left(tmp_path):
    write("own/sitecustomize.py", "ran = True")
    (tmp_path / "temporary").mkdir()
    program = (
        "import json, sitecustomize, sys; print(json.dumps([sys.argv[1:], input(), sitecustomize.ran, "
        "[each for each in sys.path if 'startup' in each], [*sys.modules]])); sys.exit(7)"
    )
    paths = os.pathsep.join(["own", *filter(None, [os.environ.get("PYTHONPATH")])])
    done = subprocess.run(
        [*PROTECT, sys.executable, "-c", program, "--keep", "a b", "--help", "--", "$HOME"],
        env=os.environ | {"PYTHONPATH": paths, "TMPDIR": str(tmp_path / "temporary")},
        input="typed\n",
        capture_output=True,
        text=True,
    )
    *seen, modules = json.loads(done.stdout)
    assert seen == [["--keep", "a b", "--help", "--", "$HOME"], "typed", True, []]
    assert not {"torch", "transformers", "layerkeep"} & set(modules)
    assert done.returncode == 7
    assert not list((tmp_path / "temporary").iterdir())


@pytest.mark.parametrize(
    ("command", "status", "words"),
    [
        (["true"], 2, "No Python was seen"),
        (["sh", "-c", '"$0" -I -c pass', sys.executable], 2, "-I, -E or -S"),
        ([sys.executable, "-c", "pass"], 2, "no Hugging Face Trainer"),
        ([sys.executable, "-c", NOTES.format("trainer")], 2, "never began"),
        ([sys.executable, "-c", NOTES.format("protected")], 0, ""),
        ([sys.executable, "-c", f"{NOTES.format('protected')}; {NOTES.format('stopped')}"], 2, "A cause."),
        (["sh", "-c", "kill -KILL $$"], 137, "signal 9"),
        (["no-such-trainer"], 2, "Cannot start 'no-such-trainer'"),
    ],
)
def test_it_succeeds_only_if_every_training_was_protected(layerkeep, command, status, words):
    before = dict(os.environ), signal.getsignal(signal.SIGINT)
    done = layerkeep("protect", "--", *command)
    assert (done.status, bool(done.err)) == (status, bool(words))
    assert words in done.err
    assert (dict(os.environ), signal.getsignal(signal.SIGINT)) == before


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--budget", "0", "--"], "--budget must be"),
        (["--budget", "nan", "--"], "--budget must be"),
        (["--keep", "missing.txt", "--"], "missing.txt"),
        (["--keep", "empty.txt", "--"], "no samples"),
        (["--keep", "other.jsonl", "--"], "has the columns"),
        (["--", sys.executable, "-I"], "with -I"),
        (["--", "env", sys.executable, "-u", "-X", "utf8", "-BS"], "with -S"),
        (["--", "env", "PYTHONPATH=src", sys.executable], "replaces PYTHONPATH"),
        (["--", "./isolated"], "with -E"),
    ],
)
def test_a_mistake_is_refused_before_the_command_starts(layerkeep, arguments, words):
    write("empty.txt", "")
    write("other.jsonl", '{"colour": "red"}')
    write("train.py", "open('started', 'w')")
    write("isolated", f"#!{sys.executable} -E\nopen('started', 'w')")
    Path("isolated").chmod(0o755)
    done = layerkeep("protect", *arguments, *[sys.executable] * (arguments[-1] == "--"), "train.py")
    assert done.status == 2 and words in done.err
    assert not Path("started").exists()


def test_the_options_reach_the_command(layerkeep):
    check = "import sitecustomize as s; assert s._run.options == {'budget': 0.25, 'everywhere': False}; "
    command = sys.executable, "-c", check + NOTES.format("protected")
    assert layerkeep("protect", "--budget", "0.25", "--no-everywhere", "--", *command).status == 0


def test_it_refuses_to_run_inside_itself():
    done = subprocess.run([*PROTECT, *PROTECT, "touch", "started"], capture_output=True, text=True)
    assert done.returncode == 2 and "already runs under" in done.stderr
    assert not Path("started").exists()


def test_another_environment_is_lent_layerkeep_and_nothing_else(layerkeep, bare_python, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    program = "import importlib.util as u, layerkeep; assert not u.find_spec('typer'); "
    program += f"import importlib.metadata as m; assert m.version('layerkeep') == {version('layerkeep')!r}; "
    assert layerkeep("protect", bare_python, "-c", program + NOTES.format("protected")).status == 0


@pytest.mark.parametrize(("release", "words"), [("5.1.0", "from 'torch'"), ("4.57.1", "transformers 4.57.1")])
def test_an_environment_that_cannot_protect_does_not_train(layerkeep, bare_python, release, words):
    stub_libraries(release)
    write("train.py", f"try:\n    {MAKES_A_TRAINER}; open('trained', 'w')\nexcept Exception:\n    pass")
    done = layerkeep("protect", bare_python, "train.py")
    assert done.status == 2 and not Path("trained").exists()
    assert all(each in done.err for each in (words, bare_python, "Install layerkeep there"))


def test_the_oldest_versions_are_those_of_the_package():
    project = tomllib.loads((TESTS.parent / "pyproject.toml").read_text())["project"]
    required = [f"Python{project['requires-python']}", *project["dependencies"]]
    required += project["optional-dependencies"]["hf"]
    assert all(f"{name}>={a}.{b}".removesuffix(".0") in required for name, (a, b) in OLDEST.items())


def started(program, **options):
    command = [*PROTECT, "--", sys.executable, "-c", program]
    # Tests that run in the background ignore SIGINT, and would pass that on.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        process = subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True, **options)
    finally:
        signal.signal(signal.SIGINT, before)
    assert process.stdout.readline() == b"ready\n"
    return process


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_reaches_the_command_which_has_time_to_clean_up(number):
    with started(COUNTS_SIGNALS) as process:
        process.send_signal(number)
        assert process.wait(30) == 10 + number


def test_ctrl_c_reaches_the_command_once():
    keyboard, terminal = pty.openpty()
    adopt = partial(fcntl.ioctl, terminal, termios.TIOCSCTTY, 0)
    with started(COUNTS_SIGNALS, preexec_fn=adopt) as process:
        os.write(keyboard, b"\x03")
        assert process.wait(30) == 10 + signal.SIGINT
    os.close(keyboard)
    os.close(terminal)


def test_it_dies_of_the_signal_that_ended_the_command():
    with started("import time; print('ready', flush=True); time.sleep(30)") as process:
        process.terminate()
        assert process.wait(30) == -signal.SIGTERM


SCRIPT = """
import os, sys
sys.path.append({tests!r})
os.chdir("elsewhere")
import tiny_language_models as tiny, transformers

rows = [{{"input_ids": row, "labels": row}} for row in tiny.counting(1)[0]]
arguments = transformers.TrainingArguments("out", max_steps=3, learning_rate=0.1, use_cpu=True, report_to=[])
trainer = transformers.Trainer(tiny.llama(), arguments, train_dataset=rows, processing_class=tiny.tokenizer())
trainer.train()
assert trainer.state.log_history[-1]["drift"] > 0
"""


def test_an_unchanged_script_is_protected_two_processes_down():
    write("keep.txt", "w20 w21 w22\nw30 w31")
    write("elsewhere/train.py", SCRIPT.format(tests=str(TESTS)))
    launcher = ["sh", "-c", '"$0" elsewhere/train.py; exit $?', sys.executable]
    done = subprocess.run([*PROTECT, "--keep", "keep.txt", "--", *launcher], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "the 2 rows given to keep" in done.stderr
    assert Path("elsewhere/out/checkpoint-3/keeper.safetensors").exists()
