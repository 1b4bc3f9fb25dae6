import subprocess
import sys
from importlib.metadata import version

from typer.testing import CliRunner

from tailrace.cli.main import COMMANDS, app

SLOW = {"asyncio", "fastapi", "httpx", "jinja2", "numpy", "pydantic", "rich", "torch", "yaml"}
PROGRAM = """
import sys
from tailrace.cli.main import COMMANDS, app

app(["--help"], "tailrace", standalone_mode=False)
assert "tailrace.cli.flags" not in sys.modules
for name in COMMANDS:
    app([name, "--help"], "tailrace", standalone_mode=False)
print(*sys.modules, file=sys.stderr)
"""


def test_every_command_has_help_that_imports_nothing_slow():
    done = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    for name, summary in COMMANDS.items():
        assert summary in done.stdout and f"Usage: tailrace {name} " in done.stdout
    assert SLOW.intersection(done.stderr.split()) == set()


def test_version():
    assert CliRunner().invoke(app, ["--version"]).stdout == f"tailrace {version('tailrace')}\n"


def test_a_misspelt_command():
    done = CliRunner().invoke(app, ["serv"])
    assert done.exit_code == 2 and "No such command 'serv'" in done.output
