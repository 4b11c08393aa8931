import json

from typer.testing import CliRunner

from dsv41_moe.adapter.cli.app import app


def run(*arguments, **variables):
    """An exception that the command lets out, which a user would see as a traceback, is raised."""
    return CliRunner().invoke(app, arguments, env=variables, catch_exceptions=False)


def run_json(*arguments, **variables):
    result = run(*arguments, "--json", **variables)
    answer = json.loads(result.stdout)
    assert result.exit_code == (0 if answer["ok"] else 1)
    return answer


def failures(*arguments, **variables):
    """What each failed check found."""
    answer = run_json(*arguments, **variables)
    failed = {check["name"]: check["detail"] for check in answer["checks"] if not check["ok"]}
    assert answer["ok"] == (not failed)
    return failed
