"""The command line. A command's parameters are named as the API's keywords are, and passed on as they come."""

import sys
from collections.abc import Callable
from typing import Annotated, Any, NoReturn

import typer

from stanch import api
from stanch import cli_options as opt
from stanch.errors import CannotProtect, InputError, describe_internal_error
from stanch.formats.text import TextStyle, headlines, render_text, verdict
from stanch.formats.wording import counted
from stanch.options import make_options
from stanch.report import ExitStatus, Report
from stanch.terminal import printable, say, show_progress, wants_colour, write_standard_output

app = typer.Typer(
    pretty_exceptions_enable=False, rich_markup_mode=None, context_settings={"help_option_names": ["--help", "-h"]}
)


@app.callback(invoke_without_command=True)
def stanch(
    context: typer.Context, version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False
) -> None:
    """Finds and removes side-channel leaks in prebuilt x86-64 crypto libraries."""
    if version:
        from importlib import metadata

        write_standard_output(f"stanch {metadata.version('stanch')}\n".encode())
        raise typer.Exit
    if context.invoked_subcommand is None:
        typer.echo(context.get_help())
        raise typer.Exit(ExitStatus.BAD_INPUT)


@app.command()
def scan(
    path: opt.Paths,
    spectre: opt.Spectre = "sct",
    timing: opt.Timing = None,
    cache: opt.Cache = None,
    policy: opt.Policy = None,
    function: opt.Function = None,
    isolate: opt.Isolate = "off",
    jobs: opt.Jobs = None,
    scheduler: opt.Scheduler = None,
    format: opt.Format = None,
    output: opt.Output = "-",
    all: opt.All = False,
    debug_dir: opt.DebugDir = None,
) -> ExitStatus:
    """Report leaks. Changes nothing."""
    return _unless_errors(_review(api.scan, locals()))


@app.command()
def harden(
    lib: opt.Lib,
    out: opt.Out,
    spectre: opt.Spectre = "sct",
    timing: opt.Timing = None,
    cache: opt.Cache = None,
    policy: opt.Policy = None,
    function: opt.Function = None,
    isolate: opt.Isolate = "off",
    jobs: opt.Jobs = None,
    spectre_repair: opt.SpectreRepair = "auto",
    without_pku: opt.WithoutPku = "abort",
    allow_partial: opt.AllowPartial = False,
    report: opt.ReportFile = None,
) -> ExitStatus:
    """Write a drop-in replacement for LIB. Exits 1, and writes nothing, if a site cannot be protected."""
    try:
        result = api.harden(**locals(), progress=show_progress)
    except CannotProtect as error:
        _summarise(error.report)
        say(str(error))
        return ExitStatus.LEAKS
    _summarise(result)
    say(f"wrote {out}" if result.passed else f"wrote {out}, which is only partly protected")
    return ExitStatus.OK


@app.command()
def check(
    path: opt.Paths,
    baseline: opt.Baseline = None,
    update_baseline: opt.UpdateBaseline = False,
    spectre: opt.Spectre = "sct",
    timing: opt.Timing = None,
    cache: opt.Cache = None,
    policy: opt.Policy = None,
    function: opt.Function = None,
    isolate: opt.Isolate = "off",
    jobs: opt.Jobs = None,
    scheduler: opt.Scheduler = None,
    format: opt.Format = None,
    output: opt.Output = "-",
    all: opt.All = False,
    debug_dir: opt.DebugDir = None,
) -> ExitStatus:
    """The CI gate. Exits 0 if nothing is open or unknown, 1 for an open finding, 3 for unknown code."""
    report = _review(api.check, locals())
    if output != "-":
        for line in headlines(report):
            say(line)
    if update_baseline and not report.errors:
        say(f"wrote {baseline}")
    return report.exit_status


@app.command()
def confirm(
    lib: opt.Lib,
    spectre: opt.Spectre = "sct",
    timing: opt.Timing = None,
    cache: opt.Cache = None,
    policy: opt.Policy = None,
    function: opt.Function = None,
    jobs: opt.Jobs = None,
    format: opt.Format = None,
    output: opt.Output = "-",
    all: opt.All = False,
    debug_dir: opt.DebugDir = None,
) -> ExitStatus:
    """Run findings under emulation. Shows two inputs that tell secrets apart."""
    return _unless_errors(_review(api.confirm, locals()))


policy_app = typer.Typer(rich_markup_mode=None)
app.add_typer(policy_app, name="policy", help="Work with policy files.")


@policy_app.command()
def init(lib: opt.Lib, jobs: opt.Jobs = None) -> ExitStatus:
    """Print a starting policy: each export's arguments, and a guess at its secrets."""
    from stanch.policy.draft import draft_policy

    write_standard_output(draft_policy(lib, make_options(jobs=jobs).jobs).encode())
    return ExitStatus.OK


@app.command()
def ir(
    lib: opt.Lib,
    function: Annotated[str, typer.Argument(metavar="FUNCTION", help="Its name, or an address in it.")],
    show: opt.Show = None,
    cache: opt.Cache = None,
    policy: opt.Policy = None,
    jobs: opt.Jobs = None,
) -> ExitStatus:
    """Print one function's SSA form."""
    from stanch.inspection import format_function

    listing = format_function(lib, function, make_options(policy=policy, jobs=jobs, cache=cache), show)
    write_standard_output("".join(f"{printable(line)}\n" for line in listing.rstrip().split("\n")).encode())
    return ExitStatus.OK


def _review(command: Callable[..., Report], arguments: dict[str, Any]) -> Report:
    report = command(**arguments, progress=show_progress)
    _warn(report)
    if arguments["output"] != "-" or arguments["format"] not in (None, "text"):
        for each in report.skipped:
            say(f"skipped {each.path}: {each.reason}")
        if report.stale:
            say(f"{counted(len(report.stale), 'stale baseline line')}, which --update-baseline removes")
    for error in report.errors:
        say(f"{error.path}: {error.reason}")
    if arguments["output"] != "-" and not report.errors:
        say(f"{verdict(report)}; the report is in {arguments['output']}")
    return report


def _unless_errors(report: Report) -> ExitStatus:
    return report.exit_status if report.errors else ExitStatus.OK


def _summarise(report: Report) -> None:
    _warn(report)
    write_standard_output(render_text(report, TextStyle(wants_colour(sys.stdout))).encode())


def _warn(report: Report) -> None:
    for warning in (*(f"{file.path}: {each}" for file in report.files for each in file.warnings), *report.warnings):
        say(f"warning: {warning}")


def main() -> NoReturn:
    try:
        status = app(prog_name="stanch", standalone_mode=False)
    except typer.TyperException as error:
        say(" ".join(error.format_message().split()).replace("Value error, ", ""))
        status = ExitStatus.BAD_INPUT
    except InputError as error:
        say(str(error))
        status = ExitStatus.BAD_INPUT
    except KeyboardInterrupt:
        status = ExitStatus.INTERRUPTED
    except Exception as error:
        say(describe_internal_error(error))
        status = ExitStatus.INTERNAL_ERROR
    if status == ExitStatus.INTERRUPTED:
        say("interrupted")
    sys.exit(status)
