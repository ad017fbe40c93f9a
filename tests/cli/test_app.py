"""The parsing of command lines. Release 0.1.0 gives the same values and exit codes for these cases."""

import os
import shlex
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import pytest

from headrace.cli.app import COMMANDS, UsageError, parse
from headrace.cli.main import main

OVERRIDES = ("a=[1, 2]", 'b={"c": "d,e"}', "f=g=h i", "[1,2]", '{"a": 1}', "none", "", "a=[1, 2]")
VALID = [
    ("run j", {"job": "j", "store": None, "overrides": (), "workers": None, "direct": False}),
    ("run --direct --store s j --json", {"job": "j", "store": "s", "direct": True, "as_json": True}),
    ("run --store=s --workers=2 --set=a=b j", {"store": "s", "workers": 2, "overrides": ("a=b",)}),
    ("run j " + " ".join(f"--set {shlex.quote(value)}" for value in OVERRIDES), {"overrides": OVERRIDES}),
    ("run j --set [1,2]", {"overrides": ("[1,2]",)}),
    ("run j --set '-a b' '--set=-c d'", {"overrides": ("-a b", "-c d")}),
    ("run j --workers 1 --workers 2 --store a --store b", {"workers": 2, "store": "b"}),
    ("run j --direct --direct --json --json", {"direct": True, "as_json": True}),
    ("run j --store none", {"store": "none"}),
    ("run j --store '' --store=-s", {"store": "-s"}),
    ("run help", {"job": "help"}),
    ("run @file", {"job": "@file"}),
    ("run 'a b.yaml'", {"job": "a b.yaml"}),
    ("run --direct -- -j.yaml", {"job": "-j.yaml", "direct": True}),
    ("generate j p", {"job_or_model": "j", "prompt": "p", "seed": 0, "temperature": None}),
    ("generate j --json p", {"prompt": "p"}),
    ("generate j help", {"prompt": "help"}),
    ("generate j ''", {"prompt": ""}),
    ("generate j null --model None", {"prompt": "null", "model": "None"}),
    ("generate j '{\"a\": [1]}'", {"prompt": '{"a": [1]}'}),
    ("generate j -", {"prompt": "-"}),
    ("generate j -5", {"prompt": "-5"}),
    ("generate j -- --help", {"prompt": "--help"}),
    ("generate j -- -h", {"prompt": "-h"}),
    ("generate j -- '- a b'", {"prompt": "- a b"}),
    ("generate j '- a b' --json", {"prompt": "- a b", "as_json": True}),
    ("generate j '--json is a flag'", {"prompt": "--json is a flag", "as_json": False}),
    ("generate j '--a=b means what?'", {"prompt": "--a=b means what?"}),
    ("generate j p --seed -1", {"seed": 2**63 - 1}),
    ("generate j p --temperature .5 --max-tokens 7", {"temperature": 0.5, "max_tokens": 7}),
    ("generate j p --temperature 0", {"temperature": 0}),
    *(
        (f"generate j p {flag} f", {"attachment": Path("f")})
        for flag in ("--with", "--accompaniment", "--image")
    ),
    *((f"generate j p {flag}f", {"out": Path("f")}) for flag in ("-o ", "-o", "-o=", "--out ", "--output=")),
    ("generate j p -o a --output b", {"out": Path("b")}),
    ("generate j p '-oa b'", {"out": Path("a b")}),
    ("init a", {"paths": ("a",), "out": Path("job.yaml"), "as_json": False}),
    (
        "init -o f help '' '- b' none [c] --json",
        {"paths": ("help", "", "- b", "none", "[c]"), "out": Path("f")},
    ),
    ("init --chat-template t --kind k -- -a", {"paths": ("-a",), "chat_template": "t", "kind": "k"}),
    ("inspect j", {"limit": 5, "show_all": False}),
    ("inspect j --limit 2 --limit 3 --write w", {"limit": 3, "write": Path("w")}),
    ("inspect j --all", {"show_all": True}),
    ("trace j --step 2 --run r", {"step": 2, "record": None, "run": "r"}),
    ("trace j --record a.csv#3", {"step": None, "record": "a.csv#3"}),
    ("promote j", {"job": "j", "run": None}),
    ("promote j --json r", {"run": "r", "as_json": True}),
    ("promote j 0123", {"run": "0123"}),
    ("serve", {"job_files": (), "port": None}),
    ("serve --port 65535 a b", {"job_files": ("a", "b"), "port": 65535}),
    ("deploy a b --gpu-pool g", {"job_files": ("a", "b"), "cpu_pool": None, "gpu_pool": "g"}),
    ("gc", {"job": None, "keep": 3, "dry_run": False}),
    ("gc --dry-run j --keep 1", {"job": "j", "keep": 1, "dry_run": True}),
    ("join j --node 1", {"node": 1}),
    ("train j --manifest m", {"manifest": "m"}),
    ("evaluate j --model m", {"model": "m"}),
    ("schema --json", {"as_json": True}),
]
INVALID = [
    ("", "A command is required"),
    ("rnu j", "Unknown command 'rnu'"),
    ("help", "Unknown command 'help'"),
    ("__complete", "Unknown command"),
    ("--json run j", "Unknown command '--json'"),
    ("run", "JOB is required"),
    ("run j k", "Too many arguments: 'k'"),
    ("run j '- a b'", "Too many arguments: '- a b'"),
    ("run j '[bold]a[/b] :smile: \x1b[2J'", "'[bold]a[/b] :smile: \\x1b[2J'"),
    ("run j --dir", "Unknown option: --dir"),
    ("run --stor s j", "Unknown option: --stor"),
    ("run j --no-json", "Unknown option: --no-json"),
    ("run j --empty-set", "Unknown option: --empty-set"),
    ("run --job j", "Unknown option: --job"),
    ("run j --version", "Unknown option: --version"),
    ("run j --store", "--store needs a value"),
    ("run j --store --json", "--store needs a value"),
    ("run j --set a=1 b=2", "Too many arguments: 'b=2'"),
    *((f"run j --workers {text}", f"from 1 up, not '{text}'") for text in ("0", "-1", "1.0", "none", "[/b]")),
    ("generate j", "PROMPT is required"),
    ("generate j -x", "Unknown option: -x"),
    ("generate j p --seed 1.5", "expected a whole number, not '1.5'"),
    ("generate j p --temperature -1", "from 0 up, not '-1'"),
    ("generate j p --temperature nan", "from 0 up, not 'nan'"),
    ("init", "PATH is required"),
    ("init a --direct", "Unknown option: --direct"),
    ("inspect j --limit 2 --all", "--limit or --all, not both"),
    ("trace j", "exactly one of --step and --record"),
    ("trace j --step 1 --record r", "exactly one of --step and --record"),
    ("promote j r s", "Too many arguments: 's'"),
    ("serve --port 65536", "there is no port 65536"),
    ("deploy", "JOB is required"),
    ("join j", "--node is required"),
    ("plugins j", "Too many arguments: 'j'"),
]


def parsed_values(line):
    """The value of every parameter of the command's function, with the shared flags flattened."""
    bound = parse(shlex.split(line)).bound
    bound.apply_defaults()
    values = dict(bound.arguments)
    return values | asdict(values.pop("flags")) if "flags" in values else values


def imported_modules(*argv):
    program = "import sys\nfrom headrace.cli.main import main\nmain(sys.argv[1:])\nprint(*sys.modules)"
    output = subprocess.check_output([sys.executable, "-c", program, *argv], text=True)
    return set(output.splitlines()[-1].split())


@pytest.mark.parametrize(("line", "expected"), VALID, ids=[line for line, _ in VALID])
def test_a_command_line_gives_these_values(line, expected):
    values = parsed_values(line)
    assert {name: values[name] for name in expected} == expected
    assert parse(shlex.split(line)).function.__name__ == line.split()[0]


@pytest.mark.parametrize(("line", "message"), INVALID, ids=[line for line, _ in INVALID])
def test_a_usage_error_exits_2_with_one_line(line, message, capsys):
    assert main(shlex.split(line)) == 2
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    assert message in err
    with pytest.raises(UsageError):
        parse(shlex.split(line))


@pytest.mark.parametrize("flag", ["-h", "--help"])
@pytest.mark.parametrize("line", ["", *COMMANDS, "run j --direct"])
def test_help_goes_to_standard_output(line, flag, capsys):
    assert main([*line.split(), flag]) == 0
    out, err = capsys.readouterr()
    assert out.startswith(f"Usage: headrace {line.partition(' ')[0]}")
    assert not err


def test_version(capsys):
    assert main(["--version"]) == 0
    assert capsys.readouterr() == ("headrace 0.2.0\n", "")


def test_the_environment_sets_no_flag(monkeypatch):
    for name in ("STORE", "HEADRACE_STORE", "HEADRACE_RUN_STORE"):
        monkeypatch.setenv(name, "elsewhere")
    assert parsed_values("run j")["store"] is None


def test_ctrl_c_exits_130(monkeypatch, capsys):
    def interrupt(group):
        raise KeyboardInterrupt

    monkeypatch.setattr("headrace.plugin.registry.list_installed", interrupt)
    assert main(["plugins"]) == 130
    assert capsys.readouterr().err.startswith("Stopped.")


@pytest.mark.parametrize("line", ["--help", "schema", "plugins"])
def test_a_closed_pipe_exits_0(line):
    reader, writer = os.pipe()
    os.close(reader)
    process = subprocess.run([sys.executable, "-m", "headrace", line], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (process.returncode, process.stderr) == (0, b"")


def test_the_main_help_imports_no_command():
    assert not [name for name in imported_modules("--help") if name.startswith("headrace.cli.commands")]


@pytest.mark.parametrize("command", COMMANDS)
def test_a_commands_help_imports_only_that_command_and_no_engine(command):
    modules = imported_modules(command, "--help")
    commands = {name for name in modules if name.startswith("headrace.cli.commands.")}
    assert commands == {f"headrace.cli.commands.{command}"}
    packages = {name.split(".")[1] for name in modules if name.startswith("headrace.")}
    assert packages <= {"cli", "errors", "strings"}
    assert not modules & {"prefect", "pydantic", "numpy", "rich.markdown"}


def test_pool_workers_do_not_import_the_parser_with_the_console_script():
    program = "import sys, headrace.cli.main; sys.exit('cyclopts' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
